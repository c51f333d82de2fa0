"""Keeps the files of git commits in the cache, for a `taskset.path` that is a git URL.

Each commit has a folder with its files and `absent.json`. It gets its name only once it is whole, and never changes.
"""

import contextlib
import fcntl
import glob
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ...configs.errors import UsageError, list_names, suggest
from ...configs.git_url import GitUrl
from ...configs.paths import git_cache, is_saved_dataset
from .git_commands import Git, GitFailed, GitStalled

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_START_OF_COMMIT = re.compile(r"[0-9a-f]{7,64}")
# The files get the bytes that were committed, whatever filters and line endings the user or the repository sets.
_NO_CONVERSIONS = "* -text -eol -filter -ident -working-tree-encoding\n"
_MAX_POINTER_BYTES = 1024
_ABSENT = {
    "lfs": "Git LFS files are not fetched; clone the repository, run `git lfs pull`, and give the clone's path",
    "submodule": "submodules are not fetched; clone with --recurse-submodules, and give the clone's path",
    "link": "a link that leaves the repository is not followed; commit the file itself",
}


@dataclass(frozen=True)
class Checkout:
    url: GitUrl
    commit: str
    path: Path
    """What the URL names, in the cache."""
    absent: dict[Path, str]
    """The paths whose content the checkout lacks, each with the reason and the remedy."""


def check_out(url: GitUrl) -> Checkout:
    """Find the URL's commit, and fetch it unless the cache has it. Raises UsageError."""
    repository = _Repository(url)
    try:
        url, commit = repository.resolve()
        folder = repository.folder_of(commit)
        kinds = json.loads((folder / "absent.json").read_bytes())
    except GitFailed as error:
        raise UsageError(f"taskset.path: cannot get {url.public}: {error}; {repository.remedy(error)}") from None
    except (OSError, ValueError) as error:
        raise UsageError(
            f"taskset.path: cannot use the cache in {repository.cache} ({error}); "
            "remove that folder, or set ROLLSTREAM_CACHE to another"
        ) from None
    root = folder / repository.name
    checkout = Checkout(url, folder.name, root / url.path, {root / name: _ABSENT[it] for name, it in kinds.items()})
    _check_path(checkout, root)
    return checkout


def _check_path(checkout: Checkout, root: Path) -> None:
    url, path = checkout.url, checkout.path
    for absent, reason in checkout.absent.items():
        name = str(absent.relative_to(root))
        may_be_a_task = not url.names_files and absent.parent == path and reason != _ABSENT["lfs"]
        if path.is_relative_to(absent) or may_be_a_task or fnmatchcase(name, url.path.replace("**/", "*")):
            raise UsageError(f"taskset.path: {url.public} needs {name}, but {reason}")
    if glob.has_magic(url.path) and not path.exists():
        return
    if not path.exists():
        nearest = next(parent for parent in path.parents if parent.is_dir())
        names = sorted(str(child.relative_to(root)) for child in nearest.iterdir())
        raise UsageError(
            f"taskset.path: commit {checkout.commit[:12]} of {url.repository} has no {url.path!r}; "
            f"{suggest(url.path, names)[:500]} (a revision goes after @, and a folder after #)"
        )
    if is_saved_dataset(path):
        raise UsageError(f"taskset.path: {url.public} is a saved data set; name a split's files, as in SPLIT/*.arrow")
    if path.is_dir() == url.names_files:
        problem = "a folder that is named like a task file" if path.is_dir() else "neither a folder nor a task file"
        raise UsageError(f"taskset.path: {url.public} is {problem}; name a folder of Harbor tasks, or a task file")


class _Repository:
    def __init__(self, url: GitUrl) -> None:
        self._url = url
        address = url.repository.removesuffix("/.git").removesuffix(".git")
        self.name = re.sub(r"[^\w-]+", "-", re.split("[/:]", address)[-1])[:60] or "repository"
        """The name of the folder with a commit's files, and so the id of a task at the repository's root."""
        self.cache = git_cache() / f"{self.name}-{hashlib.sha256(address.encode()).hexdigest()[:16]}"

    def resolve(self) -> tuple[GitUrl, str]:
        """Return the URL with its revision and its path told apart, and the commit's id or the start of that."""
        url = self._url
        parts = url.revision.split("/")
        ends = range(1, len(parts) + 1) if url.is_open_ended else ()
        readings = [
            replace(url, revision="/".join(parts[:end]), path="/".join(parts[end:]), is_open_ended=False)
            for end in ends
        ] or [url]
        start = readings[0].revision.lower()
        if _COMMIT.fullmatch(start) or self._cached(start):
            return readings[0], start
        names = self._references()
        for reading in readings:
            name = reading.revision or "HEAD"
            for known in (name, f"refs/{name}", f"refs/tags/{name}", f"refs/heads/{name}"):
                # An annotated tag has an id of its own, and is listed again with its commit's.
                if commit := names.get(f"{known}^{{}}") or names.get(known):
                    return reading, commit
        if _START_OF_COMMIT.fullmatch(start):
            return readings[0], start
        known = [it.split("/", 2)[2] for it in names if it.startswith(("refs/heads/", "refs/tags/")) and "^" not in it]
        hint = suggest(readings[0].revision, known)[:500] if known else "it is empty"
        wanted = f"branch or tag {readings[0].revision!r}" if url.revision else "default branch, so name one after an @"
        raise UsageError(f"taskset.path: {url.repository} has no {wanted}; {hint}")

    def folder_of(self, commit: str) -> Path:
        if folder := self._cached(commit):
            return folder
        with self._lock():
            if folder := self._cached(commit):
                return folder
            for abandoned in self.cache.glob("draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            # The name is new, because the git of a producer that was killed may still be writing to the old one.
            with tempfile.TemporaryDirectory(prefix="draft-", dir=self.cache, ignore_cleanup_errors=True) as draft:
                log.info("Fetching %s", self._url.public)
                git, objects, entry = Git(self._url), Path(draft, "objects"), Path(draft, "entry")
                commit = self._fetch(git, objects, commit)
                _write_files(git, objects, commit, entry / self.name)
                return self._cached(commit) or entry.rename(self.cache / commit)

    def remedy(self, error: GitFailed) -> str:
        if re.search(r"could not read (User|Pass)|Authentication failed|error: 40[13]", str(error)):
            return (
                "check the name. If it is private, set up a git credential helper, or write https://USER:${TOKEN}@HOST"
            )
        if re.search(r"Host key|Permission denied \(", str(error)):
            return "ssh cannot ask you anything here, so first make `git ls-remote` work for it without a question"
        cached = list_names(it.name for it in self.cache.glob("*") if _COMMIT.fullmatch(it.name))
        return "check the URL and the network" + (f", or give a commit that is cached: {cached}" if cached else "")

    def _cached(self, start: str) -> Path | None:
        found = list(self.cache.glob(f"{start}*")) if _START_OF_COMMIT.fullmatch(start) else []
        return found[0] if len(found) == 1 else None

    def _references(self) -> dict[str, str]:
        listed = Git(self._url).run("ls-remote", "--", self._url.repository).decode(errors="replace")
        pairs = (line.partition("\t") for line in listed.splitlines())
        return {name: commit for commit, _, name in pairs if _COMMIT.fullmatch(commit)}

    def _fetch(self, git: Git, objects: Path, commit: str) -> str:
        """Fetch the commit into a new repository, and return its whole id."""
        hashing = ["--object-format=sha256"] if len(commit) == 64 else []
        git.run("init", "--quiet", "--bare", "--template=", *hashing, folder=objects)
        fetch, has_it = ("fetch", "--progress", "--no-tags", "--no-recurse-submodules"), False
        if _COMMIT.fullmatch(commit):
            try:
                git.run(*fetch, "--depth=1", "--", self._url.repository, commit, folder=objects)
                has_it = True
            except GitStalled:
                raise
            except GitFailed:
                pass  # Some servers give no commit by its id, or none without its history.
        if not has_it:
            everything = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            git.run(*fetch, "--", self._url.repository, *everything, folder=objects)
        try:
            return git.run("rev-parse", "--verify", f"{commit}^{{commit}}", folder=objects).decode().strip()
        except GitFailed:
            raise UsageError(
                f"taskset.path: {self._url.repository} has no branch, tag or commit {commit}; check it, and push it"
            ) from None

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        # A private repository's files are for this user alone.
        git_cache().mkdir(mode=0o700, parents=True, exist_ok=True)
        self.cache.mkdir(exist_ok=True)
        with (self.cache / "lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process that is fetching %s", self._url.repository)
                fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _write_files(git: Git, objects: Path, commit: str, root: Path) -> None:
    """Write the commit's files to `root`, and `absent.json` beside it."""
    root.mkdir(parents=True)
    (objects / "info").mkdir(exist_ok=True)
    (objects / "info/attributes").write_text(_NO_CONVERSIONS)
    git.run(f"--work-tree={root}", "read-tree", "--reset", "-u", commit, folder=objects)
    absent = {}
    for line in git.run("ls-tree", "-r", "-l", "-z", commit, folder=objects).split(b"\0")[:-1]:
        facts, _, name = os.fsdecode(line).partition("\t")
        mode, _, _, size = facts.split()
        if mode == "160000":
            absent[name] = "submodule"
        elif mode == "120000":
            if not Path(os.path.realpath(root / name)).is_relative_to(root):
                absent[name] = "link"
        elif 100 < int(size) < _MAX_POINTER_BYTES and (root / name).read_bytes().startswith(b"version https://git-lfs"):
            absent[name] = "lfs"
    for name in (name for name, kind in absent.items() if kind == "link"):
        # It would make a file of this host into a prompt. This target cannot exist, so any reader of it fails.
        (root / name).unlink()
        (root / name).symlink_to(f"{os.devnull}/outside-the-repository")
    (root.parent / "absent.json").write_text(json.dumps(absent))
