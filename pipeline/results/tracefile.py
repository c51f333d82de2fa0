"""Reads and writes `traces.jsonl`, which has one line for each seat of each rollout.

A rollout counts as stored only with all its lines. If a writer is killed part way, readers ignore the incomplete
rollout and the next writer removes it.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import msgspec

from ...configs.errors import UsageError
from ...schemas.trace import TRACE_VERSION, Status, status_of


class _Rollout(msgspec.Struct):
    id: str
    run_uid: str
    revision: int
    seats: int = 1


class _Task(msgspec.Struct):
    key: str
    hash: str
    data: msgspec.Raw = msgspec.Raw(b"{}")


class _Reward(msgspec.Struct):
    score: float
    weight: float = 1.0


class Outline(msgspec.Struct, kw_only=True):
    """The few fields of a trace that identify and grade it. Decoding only these is what makes large runs quick."""

    version: int
    rollout: _Rollout
    task: _Task
    ok: bool
    stop_condition: str | None = None
    reward: float | None = None
    rewards: dict[str, _Reward] = {}

    @property
    def status(self) -> Status:
        return status_of(self.ok, self.stop_condition)

    @property
    def full_marks(self) -> float:
        """The reward when every function scores 1 and no penalty applies."""
        return sum(max(reward.weight, 0) for reward in self.rewards.values())


OutlineT = TypeVar("OutlineT", bound=Outline)


class Result(NamedTuple):
    revision: int
    status: Status
    reward: float | None
    full_marks: float
    task_key: str
    task_hash: str
    start: int
    size: int


def _scan_lines(
    file: BinaryIO, uid: str, shape: type[OutlineT], first_line: int = 1
) -> Iterator[tuple[OutlineT | None, bytes]]:
    """Yield each line with its outline, which is None for a blank line.

    A last line that is incomplete, because its writer was killed, is skipped.
    """
    decoder = msgspec.json.Decoder(shape)
    for number, line in enumerate(file, first_line):
        try:
            outline = decoder.decode(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            if not line.endswith(b"\n"):
                return
            raise UsageError(
                f"{file.name}, line {number} is not a trace ({error}); fix it, or delete it to run that rollout again"
            ) from None
        if outline and outline.version > TRACE_VERSION:
            raise UsageError(f"{file.name}, line {number} has trace version {outline.version}; upgrade rollstream")
        if outline and outline.rollout.run_uid != uid:
            raise UsageError(f"{file.name}, line {number} is from another run than config.json; remove it")
        yield outline, line


def scan(
    file: BinaryIO, uid: str, shape: type[OutlineT], first_line: int = 1
) -> Iterator[tuple[OutlineT | None, bytes]]:
    """Yield each rollout's lines, with its primary seat's outline. A last rollout that lacks a seat is skipped."""
    lines = _scan_lines(file, uid, shape, first_line)
    for outline, text in lines:
        for _ in range(outline.rollout.seats - 1 if outline else 0):
            if not (following := next(lines, None)):
                return
            if not outline or not following[0] or following[0].rollout.id != outline.rollout.id:
                rollout = outline and outline.rollout.id
                raise UsageError(f"{file.name} lacks a seat of rollout {rollout}; restore it, or delete all its lines")
            text += following[1]
        yield outline, text


def _repeated(path: Path, rollout: str) -> UsageError:
    return UsageError(f"{path} has rollout {rollout} twice, which rollstream never writes; remove one of the lines")


def read_traces(path: Path, uid: str, shape: type[OutlineT]) -> Iterator[tuple[OutlineT, bytes]]:
    """Yield the outline and the lines of each rollout in the file. This is safe while a sink writes."""
    if not path.exists():
        return
    seen: set[str] = set()
    with path.open("rb") as file:
        for outline, line in scan(file, uid, shape):
            if outline:
                if outline.rollout.id in seen:
                    raise _repeated(path, outline.rollout.id)
                seen.add(outline.rollout.id)
                yield outline, line


def sync_folder(path: Path) -> None:
    """Sync a folder to disk, so that a file that was just created or renamed in it survives a crash."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class TraceFile:
    """An index of the file, and the only code that changes it. Call its methods with the folder's lock held."""

    def __init__(self, path: Path, uid: str) -> None:
        self.path = path
        self.results: dict[str, Result] = {}
        self._uid = uid
        self._file: BinaryIO | None = None
        self._size = self._lines = 0

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.results, self._size, self._lines = None, {}, 0, 0

    def catch_up(self) -> BinaryIO:
        """Index what other processes have written, remove an incomplete last rollout, and return the open file."""
        if self._file and not (self._is_current(self._file)):
            self.close()
        if not self._file:
            self._file = self.path.open("a+b", buffering=0)
            sync_folder(self.path.parent)
        if os.fstat(self._file.fileno()).st_size > self._size:
            try:
                self._index_rest(self._file)
            except BaseException:
                self.close()
                raise
        return self._file

    def reaches(self, last_written: str) -> bool:
        """Return whether the file has the result "ROLLOUT REVISION", a later revision of it, or a scored one."""
        rollout, _, revision = last_written.partition(" ")
        return not rollout or not self._lacks(rollout, int(revision))

    def _lacks(self, rollout: str, revision: int) -> bool:
        """Return whether that revision still needs writing. A scored result is final, so it is never replaced."""
        stored = self.results.get(rollout)
        return not stored or (stored.status != "scored" and stored.revision < revision)

    def line(self, rollout: str) -> bytes:
        result = self.results[rollout]
        return os.pread(self.catch_up().fileno(), result.size, result.start)

    def write(self, traces: Sequence[tuple[Outline, bytes]]) -> None:
        """Store the traces that the file lacks, replacing lower revisions.

        On return they are all on disk. After an OSError the file is unchanged.
        """
        file = self.catch_up()
        missing: dict[str, tuple[Outline, bytes]] = {}
        for outline, line in sorted(traces, key=lambda trace: trace[0].rollout.revision):
            if self._lacks(outline.rollout.id, outline.rollout.revision):
                missing[outline.rollout.id] = (outline, line + b"\n")
        if missing.keys() & self.results.keys():
            self._rewrite_with(missing)
            return
        try:
            _write_all(file, b"".join(line for _, line in missing.values()))
        except OSError:
            file.truncate(self._size)
            raise
        for outline, line in missing.values():
            self._index(outline, line)

    def _is_current(self, file: BinaryIO) -> bool:
        held = os.fstat(file.fileno())
        return self.path.exists() and os.path.samestat(held, self.path.stat()) and held.st_size >= self._size

    def _index_rest(self, file: BinaryIO) -> None:
        line = b"\n"
        with self.path.open("rb") as reader:
            reader.seek(self._size)
            for outline, line in scan(reader, self._uid, Outline, self._lines + 1):
                self._index(outline, line if line.endswith(b"\n") else line + b"\n")
        if line.endswith(b"\n"):
            file.truncate(self._size)
        else:
            _write_all(file, b"\n")

    def _index(self, outline: Outline | None, line: bytes) -> None:
        if outline:
            rollout, task = outline.rollout, outline.task
            if rollout.id in self.results:
                raise _repeated(self.path, rollout.id)
            self.results[rollout.id] = Result(
                rollout.revision, outline.status, outline.reward, outline.full_marks, task.key, task.hash,
                self._size, len(line),
            )  # fmt: skip
        self._size += len(line)
        self._lines += line.count(b"\n")

    def _rewrite_with(self, missing: dict[str, tuple[Outline, bytes]]) -> None:
        """Rewrite the file with these results and swap it in atomically, so that no reader sees a rollout twice."""
        source, draft = self.catch_up().fileno(), self.path.with_name(f".{self.path.name}.draft")
        try:
            with draft.open("wb") as file:
                for rollout, result in self.results.items():
                    if rollout not in missing:
                        file.write(os.pread(source, result.size, result.start))
                _write_all(file, b"".join(line for _, line in missing.values()))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self.catch_up()


def _write_all(file: BinaryIO, data: bytes) -> None:
    # Sync even if there is no data, because a writer that died may have left lines that are not yet on disk.
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]
    file.flush()
    os.fsync(file.fileno())
