"""Downloads task files from a data set's repository on the Hugging Face Hub."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ....configs.errors import UsageError, list_names
from ....configs.extras import require_extra
from .formats import find_format

PREFIX = "hf://"
_PATH = re.compile(
    r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<files>.*))?"
)
_SHARD = re.compile(r"(?:\d+-of-\d+(?:-[0-9a-f]+)?|(?<!\d)0\d{3,})(?=\.)")
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def download(path: str) -> tuple[Path, str]:
    """Fetch the files that an hf:// path names into the library's cache.

    Return the folder there, whose name is the commit, and the glob of the files within it.
    """
    if not (parts := _PATH.fullmatch(path)) or ".." in path.split("/"):
        raise UsageError(f"taskset.path: write {path} as hf://datasets/OWNER/NAME[@REVISION]/FILE, or with a glob")
    require_extra("huggingface_hub", "parquet", "an hf:// path")
    import huggingface_hub

    where = {"repo_type": "dataset", "revision": parts["revision"] and unquote(parts["revision"])}
    pattern = (parts["files"] or "").strip("/")
    try:
        if not glob.has_magic(pattern) and not find_format(PurePosixPath(pattern)):
            pattern = _only_split(huggingface_hub.list_repo_files(parts["repository"], **where), pattern, path)
        # In the library's patterns, "*" also matches across folders.
        allowed = pattern.replace("**/", "*")
        return Path(huggingface_hub.snapshot_download(parts["repository"], allow_patterns=allowed, **where)), pattern
    except UsageError:
        raise
    except Exception as error:  # The library also lets through the errors of its HTTP client.
        raise UsageError(f"taskset.path: cannot get {path}: {_explain(error)}") from None


def splits_among(names: Iterable[str]) -> list[str]:
    """Return a glob for each set of task files whose names differ only in their shard numbers."""
    files = (path for path in map(PurePosixPath, names) if find_format(path) and path.name not in _NOT_ROWS)
    return sorted({str(path.with_name(_SHARD.sub("*", path.name))) for path in files})


def _only_split(names: list[str], folder: str, given: str) -> str:
    splits = splits_among(name for name in names if PurePosixPath(name).is_relative_to(folder))
    if len(splits) == 1:
        return splits[0]
    problem = "has several sets of task files" if splits else "has no task file"
    known = list_names(splits or splits_among(names))
    remedy = f"after the repository's name, give one of: {known}" if known else "the repository has none in any folder"
    raise UsageError(f"taskset.path: {given} {problem}; {remedy}")


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the data set is gated; accept its terms on its page, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision; give a branch, a tag or a commit after the @"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such data set, or it is private; check its name, and HF_TOKEN"
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {str(cause).strip()[:300]}; check the network, and HF_ENDPOINT if it is set"
