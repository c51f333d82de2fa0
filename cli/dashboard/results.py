"""A row for each result of a run, kept up to date as results come, for those who browse them."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from ...configs.errors import UsageError
from ...pipeline.redis.live import read_results
from ...pipeline.redis.store import Store
from ...pipeline.results.report import NO_VALUE, UNSPENT, Details
from ...pipeline.results.statistics import Tally
from ...pipeline.results.tracefile import scan
from ...schemas.job import RunSpec
from ...schemas.trace import Status

EXCERPT_CHARACTERS = 160
SEAM_BYTES = 256


class _Turn(msgspec.Struct):
    prompt: str
    reply: str = ""


class _Browsed(Details, kw_only=True):
    turns: list[_Turn] = []


class Row(msgspec.Struct, gc=False):
    id: str
    task: str
    task_hash: int
    status: Status
    reward: float | None
    full_marks: float
    stop: str
    cause: str
    """The type of the error that it ended in, if it did."""
    prompt: str
    outcome: str
    """The gist of that error's message, or else the start of the last reply."""
    turns: int
    tokens: int
    seconds: float
    ended: float
    place: tuple[int, int] | str
    """Its offset and size in the file, or the ids of its first and last entry in the stream."""

    @property
    def group(self) -> str:
        return self.id.rpartition("-")[0]

    @property
    def stopped_early(self) -> bool:
        return self.status == "scored" and self.stop not in UNSPENT


def _gist(message: str) -> str:
    """A traceback or a log says most at its end."""
    first, *rest = message.strip().splitlines() or [""]
    return f"{first.partition('; its stderr')[0]}: {rest[-1].strip()}" if rest else first


def _row(trace: _Browsed, place: tuple[int, int] | str) -> Row:
    error = trace.errors[-1] if trace.errors and not trace.ok else None
    spans = [span for phase, span in trace.spans().items() if phase != "scoring"]
    usages = [call.usage for call in trace.calls if call.usage]
    reply = trace.turns[-1].reply if trace.turns else ""
    return Row(
        id=trace.rollout.id,
        task=trace.task.key,
        task_hash=hash(trace.task.hash),
        status=trace.status,
        reward=trace.reward,
        full_marks=trace.full_marks,
        stop=trace.stop_condition or NO_VALUE,
        cause=error.type if error else "",
        prompt=trace.turns[0].prompt[:EXCERPT_CHARACTERS] if trace.turns else "",
        outcome=(_gist(error.message) if error else reply)[:EXCERPT_CHARACTERS],
        turns=len(trace.turns),
        tokens=sum(it.prompt_tokens + it.cached_input_tokens + it.completion_tokens for it in usages),
        seconds=sum(span.end - span.start for span in spans),
        ended=max((span.end for span in spans), default=0),
        place=place,
    )


class Results:
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self._clear()

    def _clear(self) -> None:
        self.rows: dict[str, Row] = {}
        self.groups: dict[str, dict[str, Row]] = defaultdict(dict)
        self._offset = 0
        self._seam, self._line, self._entry = b"", 1, "0-0"
        self._tally: Tally | None = None

    @property
    def tally(self) -> Tally:
        if not self._tally:
            self._tally = Tally()
            for row in self.rows.values():
                self._tally.add(row.task, row.status, row.reward, row.full_marks)
        return self._tally

    @property
    def task_hashes(self) -> dict[str, int]:
        return {row.task: row.task_hash for row in self.rows.values()}

    def of_tasks(self, tasks: Iterable[str]) -> dict[str, list[Row]]:
        """In a run that a program feeds, a task may have many groups, under any names."""
        found: dict[str, list[Row]] = {task: [] for task in tasks}
        for row in self.rows.values():
            if row.task in found:
                found[row.task].append(row)
        return found

    def read_lines(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            if not self._is_as_read(file):
                raise UsageError(f"{path} has just been rewritten; load this page again.")
            return os.pread(file.fileno(), size, offset)

    def _is_as_read(self, file: BinaryIO) -> bool:
        """A retry rewrites the file, and so may a user. Then what we read last is no longer where it was."""
        return os.pread(file.fileno(), len(self._seam), self._offset - len(self._seam)) == self._seam

    def read_file(self, path: Path, seconds: float) -> bool:
        """Go on for about that long. Returns whether it reached the end."""
        deadline = time.monotonic() + seconds
        with path.open("rb", buffering=2**20) as file:
            if not self._is_as_read(file):
                self._clear()
            file.seek(self._offset)
            for trace, lines in scan(file, self.spec.uid, _Browsed, self._line):
                if trace:
                    self._add(_row(trace, (self._offset, len(lines))))
                self._offset += len(lines)
                self._line += trace.rollout.seats if trace else 1
                self._seam = (self._seam + lines[-SEAM_BYTES:])[-SEAM_BYTES:]
                if time.monotonic() > deadline:
                    return False
        return True

    async def read_stream(self, store: Store) -> bool:
        """Take a batch of what Redis still has. Returns whether it reached the end."""
        results = await read_results(store, self.spec.name, f"({self._entry}")
        for first, last, lines in results:
            self._entry = last
            try:
                trace = msgspec.json.decode(lines[0], type=_Browsed)
            except ValueError as error:
                raise UsageError(f"entry {first} of the traces stream is not a trace ({error})") from None
            if trace.rollout.run_uid == self.spec.uid:
                self._add(_row(trace, f"{first} {last}"))
        return not results

    def _add(self, row: Row) -> None:
        self.rows[row.id] = self.groups[row.group][row.id] = row
        self._tally = None
