"""Finds the files that `taskset.path` stands for."""

import glob
import json
from dataclasses import dataclass
from pathlib import Path

from ....configs.errors import UsageError
from ....configs.git_url import without_secrets
from ....configs.paths import is_s3_url, is_saved_dataset, is_url
from . import hub, s3_files


@dataclass(frozen=True)
class Source:
    files: list[Path]
    revision: str | None = None
    """The commit of the Hugging Face repository that the files come from."""


def find_source(path: str) -> Source:
    if path.startswith(hub.PREFIX):
        snapshot, pattern = hub.download(path)
        return Source(_matching(snapshot, pattern, path), revision=snapshot.name)
    if is_s3_url(path):
        return Source(_matching(*s3_files.download(path), path))
    if is_url(path):
        raise UsageError(
            f"taskset.path: cannot read {without_secrets(path)}; download the file and give its path, "
            "name an object as s3://BUCKET/FILE, "
            "name a git repository as git+URL@REVISION#PATH, "
            f"or name a Hugging Face repository as {hub.PREFIX}datasets/OWNER/NAME/FILE"
        )
    local = Path(path)
    if local.is_file():
        return Source([local])
    if is_saved_dataset(local):
        return Source(_saved_files(local))
    # The folders that exist are taken as they are, even if a name such as "[old]" looks like a glob.
    folder = next(parent for parent in local.parents if parent.is_dir())
    if not glob.has_magic(pattern := str(local.relative_to(folder))):
        raise UsageError(f"taskset.path: {path} is not a file; a relative path starts at the config's folder")
    return Source(_matching(folder, pattern, path))


def _matching(folder: Path, pattern: str, given: str) -> list[Path]:
    # Unlike Path.glob, glob.glob passes over hidden files, such as the "._test.csv" that macOS leaves in an archive.
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    if files := [folder / name for name in sorted(names) if (folder / name).is_file()]:
        return files
    raise UsageError(f"taskset.path: no file matches {given}; check the folder and the pattern")


def _saved_files(folder: Path) -> list[Path]:
    try:
        if (folder / "state.json").is_file():
            return [folder / it["filename"] for it in json.loads((folder / "state.json").read_bytes())["_data_files"]]
        first, *others = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        if not others:
            return _saved_files(folder / first)
        splits = ", ".join([first, *others])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"taskset.path: the saved data set in {folder} is damaged ({error!r}); save it again"
        ) from None
    raise UsageError(f"taskset.path: {folder} has several splits ({splits}); name one, as in {folder / others[-1]}")
