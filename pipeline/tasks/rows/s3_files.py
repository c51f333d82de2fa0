"""Downloads task files from an object store."""

import fnmatch
import glob
import hashlib
import itertools
import secrets
from pathlib import Path

from ....configs.errors import UsageError
from ....configs.paths import cache_folder
from ...files.base import File, Files
from ...files.local import LocalFiles
from ...files.opening import open_files


def download(url: str) -> tuple[Path, str]:
    """Fetch the objects that the URL or its glob names into the cache, unless it has these versions of them.

    Return the folder there, and the glob of the files within it.
    """
    *folders, name = url.rstrip("/").split("/")
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), folders))
    if len(fixed) < 3:
        raise UsageError(f"taskset.path: write {url} as s3://BUCKET/FILE, or with a glob after the bucket")
    source, pattern = open_files("/".join(fixed)), "/".join([*folders[len(fixed) :], name])
    if not (files := _matching(source, pattern)):
        raise UsageError(f"taskset.path: no object matches {url}; name a file or a glob, not a folder")
    versions = repr([str(source), *((file.name, file.version) for file in files)])
    cached = LocalFiles(cache_folder() / "s3" / hashlib.sha256(versions.encode()).hexdigest()[:32])
    cached.prepare()
    for file in files:
        if not cached.find(file.name):
            # Several producers may fetch it at once, so each has a draft of its own.
            draft = str(Path(file.name).with_name(f".{secrets.token_hex(8)}"))
            with source.open(file) as content:
                cached.write(draft, iter(lambda content=content: content.read(2**20), b""), None)
            (cached.path / draft).replace(cached.path / file.name)
    return cached.path, pattern


def _matching(source: Files, pattern: str) -> list[File]:
    if not glob.has_magic(pattern) and (file := source.find(pattern)):
        return [file]
    # Here "*" also matches across folders, so the caller applies the glob again. Listing also tells of a wrong bucket.
    wide = pattern.replace("**/", "*")
    return [file for file in source.files_in("") if fnmatch.fnmatchcase(file.name, wide)]
