"""Indexes a run's stored traces, and is the only code that changes them. segments.py describes their parts."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from ...schemas.trace import Status
from ..files.base import Changed, File, Files
from ..files.local import LocalFiles, sync_folder
from .lines import Outline, scan
from .segments import TRACES, Parts, find_parts, number_of, repeated, replaces, scan_segments, segment_name, version_of

Traces = Sequence[tuple[Outline, bytes]]


class Result(NamedTuple):
    revision: int
    status: Status
    reward: float | None
    full_marks: float
    task_key: str
    task_hash: str
    segment: File | None
    """The segment that has it, or None for `traces.jsonl`."""
    start: int
    size: int


def open_traces(files: Files, uid: str) -> "TraceFile":
    return LocalTraceFile(files, uid) if isinstance(files, LocalFiles) else TraceFile(files, uid)


class TraceFile:
    """It stores each batch as a segment. Call its methods within `Files.writing`.

    A segment is created only if its number is free, so a writer that has fallen behind must first read what the others
    have stored.
    """

    def __init__(self, files: Files, uid: str) -> None:
        self.results: dict[str, Result] = {}
        """In the order in which they were stored."""
        self.rewinds = 0
        """The most that any of the results has seen of a trainer's rewinds."""
        self._files, self.uid, self._where = files, uid, f"{files}/{TRACES}"
        self._parts: Parts | None = None
        self._size = self._lines = 0

    def close(self) -> None:
        self.results, self._parts, self._size, self._lines = {}, None, 0, 0

    @property
    def last_written(self) -> str:
        """The last result as "ROLLOUT REVISION", or "" if there is none."""
        last = next(reversed(self.results), None)
        return f"{last} {self.results[last].revision}" if last else ""

    def reaches(self, last_written: str) -> bool:
        """Return whether the index has the result "ROLLOUT REVISION", a later revision of it, or a scored one."""
        rollout, _, revision = last_written.partition(" ")
        return not rollout or not replaces(int(revision), self.results.get(rollout))

    def catch_up(self) -> Parts:
        """Index what other processes have written."""
        parts = find_parts(self._files, self.uid, self._parts)
        if self._parts and self._parts.version != parts.version:
            self.close()
        try:
            if parts.file and parts.is_ours and parts.file.size > self._size:
                self._index_file(parts.file)
        except BaseException:
            self.close()
            raise
        # Indexing a segment twice does no harm, so a store that fails here does not cost the whole index.
        self._parts = parts._replace(segments=self._parts.segments if self._parts else [])
        new = parts.segments[len(self._parts.segments) :]
        for segment, start, outline, lines in scan_segments(self._files, self.uid, new, Outline):
            self._index(outline, segment, start, len(lines))
        self._parts = parts
        return parts

    def read(self, rollouts: Sequence[str]) -> dict[str, bytes]:
        """Return the lines of those of the rollouts that are stored."""
        found = {rollout: self.results[rollout] for rollout in rollouts if rollout in self.results}
        return dict(self._read(found))

    def write(self, traces: Traces) -> None:
        """Store the traces that are new, or that replace an error. On return they are all durable.

        Raises Changed if another writer has come first. These traces may then be outdated, and are not stored.
        """
        parts = self._parts or self.catch_up()
        if missing := self._missing(traces):
            self._add_segment(parts, missing)

    def fence(self) -> None:
        """Make any write fail that was begun before now, by taking the next number. Raises Changed."""
        self._add_segment(self.catch_up(), [])

    def merge(self) -> None:
        """Rewrite `traces.jsonl` to hold each rollout's result, if there are segments, and delete those."""
        parts = self.catch_up()
        if parts.is_ours and not parts.segments:
            return
        merged = number_of(parts.segments[-1]) if parts.segments else 0
        labels, lines = {"uid": self.uid, "merged": str(merged)}, (it for _, it in self._read(self.results))
        try:
            was_checked = self._files.write(TRACES, lines, parts.file, labels)
        finally:
            self.close()
        # If the write was not checked, a stale sink could still replace the file with an older one, which needs them.
        if was_checked:
            segments = self._files.files_in(f"segments/{self.uid}")
            self._files.delete([it.name for it in segments if number_of(it) <= merged])

    def _missing(self, traces: Traces) -> Traces:
        missing: dict[str, tuple[Outline, bytes]] = {}
        for outline, lines in sorted(traces, key=lambda trace: trace[0].revision):
            earlier = missing[outline.rollout.id][0] if outline.rollout.id in missing else None
            if replaces(outline.revision, earlier or self.results.get(outline.rollout.id)):
                missing[outline.rollout.id] = (outline, lines + b"\n")
        return list(missing.values())

    def _add_segment(self, parts: Parts, traces: Traces) -> None:
        name = segment_name(self.uid, 1 + (number_of(parts.segments[-1]) if parts.segments else parts.merged))
        segment = self._files.create(name, b"".join(lines for _, lines in traces))
        # After a merge the numbers of the deleted segments are free again, but readers pass over them.
        if version_of(file := self._files.find(TRACES)) != parts.version:
            if file and file.labels.get("uid") == self.uid and number_of(segment) <= int(file.labels["merged"]):
                self._files.delete([name])
            raise Changed(f"another rollstream has just written {self._where}")
        parts.segments.append(segment)
        start = 0
        for outline, lines in traces:
            self._index(outline, segment, start, len(lines))
            start += len(lines)

    def _index_file(self, file: File) -> bytes:
        """Index the rest of `traces.jsonl`, and return the last rollout's lines."""
        lines = b"\n"
        with self._files.open(file) as content:
            content.seek(self._size)
            for outline, lines in scan(content, self._where, self.uid, Outline, self._lines + 1):
                self._index_next(outline, lines if lines.endswith(b"\n") else lines + b"\n")
        return lines

    def _index_next(self, outline: Outline | None, lines: bytes) -> None:
        if outline:
            if outline.rollout.id in self.results:
                raise repeated(self._where, outline.rollout.id)
            self._index(outline, None, self._size, len(lines))
        self._size += len(lines)
        self._lines += lines.count(b"\n")

    def _index(self, outline: Outline, segment: File | None, start: int, size: int) -> None:
        rollout, task = outline.rollout.id, outline.task
        self.rewinds = max(self.rewinds, outline.rollout.rewinds or 0)
        if replaces(outline.revision, self.results.get(rollout)):
            self.results.pop(rollout, None)
            grade = outline.revision, outline.status, outline.reward, outline.full_marks
            self.results[rollout] = Result(*grade, task.key, task.hash, segment, start, size)

    def _read(self, results: dict[str, Result]) -> Iterator[tuple[str, bytes]]:
        by_part: dict[File | None, list[str]] = {}
        for rollout, result in results.items():
            by_part.setdefault(result.segment, []).append(rollout)

        def lines_in(content: BinaryIO, rollouts: list[str]) -> Iterator[tuple[str, bytes]]:
            for rollout in rollouts:
                content.seek(results[rollout].start)
                yield rollout, content.read(results[rollout].size).removesuffix(b"\n") + b"\n"

        if (in_file := by_part.pop(None, None)) and self._parts and self._parts.file:
            with self._files.open(self._parts.file) as content:
                yield from lines_in(content, in_file)
        for segment, content in self._files.read_each(filter(None, by_part)):
            yield from lines_in(content, by_part[segment])


class LocalTraceFile(TraceFile):
    """It appends new results to `traces.jsonl`, so that any program can follow that file."""

    def __init__(self, files: LocalFiles, uid: str) -> None:
        super().__init__(files, uid)
        self._path = files.path / TRACES
        self._file: BinaryIO | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        super().close()

    def catch_up(self) -> Parts:
        """It also removes an incomplete last rollout."""
        self._open()
        return super().catch_up()

    def write(self, traces: Traces) -> None:
        """After an OSError, `traces.jsonl` is unchanged."""
        parts, missing = self.catch_up(), self._missing(traces)
        new = [trace for trace in missing if trace[0].rollout.id not in self.results]
        if replacing := [trace for trace in missing if trace[0].rollout.id in self.results]:
            self._add_segment(parts, replacing)
        self._append(b"".join(lines for _, lines in new))
        for outline, lines in new:
            self._index_next(outline, lines)

    def fence(self) -> None:
        """A write here is never under way while the caller has the lock."""

    def _open(self) -> BinaryIO:
        """Return the open file. If it has been replaced or shortened, forget the index and open it anew."""
        if self._file and not self._is_current(self._file):
            self.close()
        if not self._file:
            self._file = self._path.open("a+b", buffering=0)
            sync_folder(self._path.parent)
        return self._file

    def _is_current(self, file: BinaryIO) -> bool:
        held = os.fstat(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(held, self._path.stat()) and held.st_size >= self._size
        return False

    def _index_file(self, file: File) -> bytes:
        assert self._file
        if (lines := super()._index_file(file)).endswith(b"\n"):
            self._file.truncate(self._size)
        else:
            self._append(b"\n")
        return lines

    def _append(self, data: bytes) -> None:
        assert self._file
        size = os.fstat(self._file.fileno()).st_size
        try:
            _write_all(self._file, data)
        except OSError:
            self._file.truncate(size)
            raise


def _write_all(file: BinaryIO, data: bytes) -> None:
    # Sync even if there is no data, because a writer that died may have left lines that are not yet on disk.
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]
    os.fsync(file.fileno())
