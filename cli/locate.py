"""Finds the Redis that has a run: a fleet's, or the private one of a `rollstream run`."""

from pathlib import Path

from ..configs.errors import UsageError
from ..configs.paths import is_s3_url
from ..workers.local.private_link import private_url


def _without_wildcard(folder: Path | str) -> Path | str:
    return type(folder)(str(folder).removesuffix("-*"))


def locate_run(run: str, url: str | None) -> tuple[str, str]:
    """Return the run's name and its Redis URL. `run` is a name or a folder."""
    folder = run if is_s3_url(run) else Path(run) if "/" in run else Path("runs", run)
    if url := url or private_url(folder) or private_url(_without_wildcard(folder)):
        return Path(folder).name, url
    if isinstance(folder, Path) and not folder.exists() and not Path(_without_wildcard(folder)).exists():
        raise UsageError(
            f"the folder {folder} does not exist; give a run's folder, or for a fleet's run, pass --redis URL or set "
            "REDIS_URL"
        )
    raise UsageError(
        f"no `rollstream run` is writing to {folder} with a private Redis. Read a finished run with `rollstream show` "
        "or `rollstream report`; for a fleet's run, pass --redis URL or set REDIS_URL"
    )
