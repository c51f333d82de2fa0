"""Finds and reads the parts that hold a run's traces: `traces.jsonl`, and the segments that are not yet merged into it.

A segment is a numbered file of traces that never changes. An object store cannot append, so there every batch of
results is a segment. A local folder has segments only for the results that replace an error. Of a rollout's results
in several parts, the first counts, unless a later one `replaces` it.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ...configs.errors import UsageError
from ...schemas.trace import Status
from ..files.base import Changed, File, Files
from .lines import Outline, OutlineT, scan

TRACES = "traces.jsonl"
READ_TRIES = 5


class _Graded(Protocol):
    @property
    def revision(self) -> int: ...

    @property
    def status(self) -> Status: ...


def replaces(revision: int, stored: _Graded | None) -> bool:
    """Return whether a result of that revision takes the stored one's place. A scored result is final."""
    return not stored or (stored.status != "scored" and stored.revision < revision)


def segment_name(uid: str, number: int) -> str:
    return f"segments/{uid}/{number:09}.jsonl"


def number_of(segment: File) -> int:
    return int(segment.name.rpartition("/")[2].partition(".")[0])


def repeated(where: str, rollout: str) -> UsageError:
    return UsageError(f"{where} has rollout {rollout} twice, which rollstream never writes; remove one of the lines")


class Parts(NamedTuple):
    file: File | None
    """`traces.jsonl`, if there is one."""
    is_ours: bool
    """False if there is none, or if a stale sink has merged an earlier run of this name into it."""
    merged: int
    """The number of the last segment that the file includes, as far as its labels say."""
    segments: list[File]

    @property
    def version(self) -> object:
        return version_of(self.file)


def version_of(file: File | None) -> object:
    """A merge of empty segments changes only the label."""
    return file and (file.version, file.labels.get("merged"))


def find_parts(files: Files, uid: str, known: Parts | None = None) -> Parts:
    """Return the parts as they are at one moment. With `known`, only the segments after those are looked up."""
    file = files.find(TRACES)
    while True:
        is_ours = bool(file) and file.labels.get("uid", uid) == uid
        parts = Parts(file, is_ours, int(file.labels.get("merged", 0)) if file and is_ours else 0, [])
        earlier = known.segments if known and known.version == parts.version else []
        after = earlier[-1].name if earlier else segment_name(uid, parts.merged)
        parts.segments.extend(earlier + files.files_in(f"segments/{uid}", after))
        # A merge in between would have deleted segments that the file, as it was found, does not include.
        if version_of(file := files.find(TRACES)) == parts.version:
            return parts


def scan_segments(
    files: Files, uid: str, segments: list[File], shape: type[OutlineT]
) -> Iterator[tuple[File, int, OutlineT, bytes]]:
    """Yield each result of the segments, with its segment and its offset there."""
    for segment, content in files.read_each(segments):
        start = 0
        for outline, lines in scan(content, f"{files}/{segment.name}", uid, shape):
            if outline:
                yield segment, start, outline, lines
            start += len(lines)


def read_traces(files: Files, uid: str, shape: type[OutlineT]) -> Iterator[tuple[OutlineT, bytes]]:
    """Yield the outline and the lines of each rollout. This is safe while a sink writes."""
    given: set[str] = set()
    for tries_left in reversed(range(READ_TRIES)):
        try:
            for outline, lines in _read_parts(files, uid, shape):
                if outline.rollout.id not in given:
                    given.add(outline.rollout.id)
                    yield outline, lines
            return
        except Changed:
            if not tries_left:
                raise


class _Latest(NamedTuple):
    revision: int
    status: Status
    place: tuple[str, int]


def _read_parts(files: Files, uid: str, shape: type[OutlineT]) -> Iterator[tuple[OutlineT, bytes]]:
    parts, latest, seen = find_parts(files, uid), dict[str, _Latest](), set[str]()
    for segment, start, outline, _ in scan_segments(files, uid, parts.segments, Outline):
        if replaces(outline.revision, latest.get(outline.rollout.id)):
            latest[outline.rollout.id] = _Latest(outline.revision, outline.status, (segment.name, start))
    if parts.file and parts.is_ours:
        with files.open(parts.file) as content:
            for outline, lines in scan(content, f"{files}/{TRACES}", uid, shape):
                if not outline:
                    continue
                if (rollout := outline.rollout.id) in seen:
                    raise repeated(f"{files}/{TRACES}", rollout)
                seen.add(rollout)
                if rollout not in latest or not replaces(latest[rollout].revision, outline):
                    latest.pop(rollout, None)
                    yield outline, lines
    for segment, start, outline, lines in scan_segments(files, uid, parts.segments, shape):
        if (found := latest.get(outline.rollout.id)) and found.place == (segment.name, start):
            yield outline, lines
