"""Tells apart the kinds of path that a user may give. It imports no model, so that light commands start quickly."""

import os
import re
from pathlib import Path

from .errors import UsageError

SYSTEM_PATH = re.compile(r"(/usr(/local)?)?/(s?bin|lib\d*|share|etc|proc|sys)/")
INTERPRETER = re.compile(r"python[\d.]*|node")
# One slash is enough, because pathlib turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def is_url(path: str | Path) -> bool:
    return bool(_URL.match(str(path)))


def is_s3_url(path: str | Path) -> bool:
    return str(path).lower().startswith("s3:/")


def refuse_unknown_url(path: str | Path) -> None:
    if is_url(path) and not is_s3_url(path):
        raise UsageError(
            f"results cannot be kept at a {str(path).partition(':')[0]}:// URL; give a path on this machine, or "
            "s3://BUCKET/PATH, with AWS_ENDPOINT_URL for any other store that has S3's API"
        )


def refuse_url(path: str | Path, what: str) -> None:
    """Raise UsageError if the path is a URL, which would otherwise become a local folder named like "s3:"."""
    if is_url(path):
        raise UsageError(f"{what}: {path} is a URL; give a path on this machine, and copy the files with another tool")


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` of the library `datasets` wrote the folder, for one split or for several."""
    is_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_split or (folder / "dataset_dict.json").is_file()


def is_harbor_folder(path: Path) -> bool:
    return path.is_dir() and not is_saved_dataset(path)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollstream")
    return Path(os.environ.get("ROLLSTREAM_CACHE") or default).resolve()


def git_cache() -> Path:
    """Return the folder with the files of the task sets that come from git. No box may see it."""
    return cache_folder() / "git"
