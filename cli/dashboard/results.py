"""Keeps a summary row for each result of a run, and adds rows as new results arrive."""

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
from ...pipeline.results.notices import NOTICES
from ...pipeline.results.report import NO_VALUE, UNSPENT, Details, spend_of
from ...pipeline.results.statistics import Tally
from ...pipeline.results.tracefile import scan
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec
from ...schemas.trace import Status

EXCERPT_CHARACTERS = 160
# How many of the last bytes read are kept, to detect that the file has been rewritten.
LAST_READ_BYTES = 256


class _Turn(msgspec.Struct):
    prompt: str
    reply: str = ""


class _RowFields(Details, kw_only=True):
    """The fields of a trace that a Row needs."""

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
    """The type of the error that the rollout ended with, or "" if there was none."""
    prompt: str
    outcome: str
    """A summary of that error's message, or else the start of the last reply."""
    lacks_answer: bool
    """Whether a reward found no answer in the reply."""
    notices: tuple[str, ...]
    """The words of each of `results.notices.NOTICES` that holds."""
    turns: int
    tokens: int
    spend: Spend
    seconds: float
    ended: float
    place: tuple[int, int] | str
    """Where the trace is: its offset and size in the file, or the ids of its first and last entries in the stream."""

    @property
    def group(self) -> str:
        return self.id.rpartition("-")[0]

    @property
    def stopped_early(self) -> bool:
        return self.status == "scored" and self.stop not in UNSPENT


def _summarise_error(message: str) -> str:
    """Return a message's first line and its last, since a traceback or a log is most informative at its end."""
    first, *rest = message.strip().splitlines() or [""]
    return f"{first.partition('; its stderr')[0]}: {rest[-1].strip()}" if rest else first


def _row(trace: _RowFields, lines: bytes, place: tuple[int, int] | str) -> Row:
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
        outcome=(_summarise_error(error.message) if error else reply)[:EXCERPT_CHARACTERS],
        lacks_answer=bool(trace.unanswered()),
        notices=tuple(NOTICES[kind] for kind in trace.info.notices()) if trace.ok else (),
        turns=len(trace.turns),
        tokens=sum(it.prompt_tokens + it.cached_input_tokens + it.completion_tokens for it in usages),
        spend=spend_of(trace, lines),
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
        self._last_read, self._line, self._entry = b"", 1, "0-0"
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
        """Return the rows of each task.

        They cannot be looked up by group: when a program submits the tasks, a task may have many groups, with arbitrary
        names.
        """
        found: dict[str, list[Row]] = {task: [] for task in tasks}
        for row in self.rows.values():
            if row.task in found:
                found[row.task].append(row)
        return found

    def read_lines(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            if not self._is_unchanged(file):
                raise UsageError(f"{path} has just been rewritten; load this page again.")
            return os.pread(file.fileno(), size, offset)

    def _is_unchanged(self, file: BinaryIO) -> bool:
        """Return whether the last bytes read are still at the same offset.

        If not, a retry or a user has rewritten the file.
        """
        return os.pread(file.fileno(), len(self._last_read), self._offset - len(self._last_read)) == self._last_read

    def read_file(self, path: Path, seconds: float) -> bool:
        """Read new results from the file for about `seconds`. Return whether the end of the file was reached."""
        deadline = time.monotonic() + seconds
        with path.open("rb", buffering=2**20) as file:
            if not self._is_unchanged(file):
                self._clear()
            file.seek(self._offset)
            for trace, lines in scan(file, self.spec.uid, _RowFields, self._line):
                if trace:
                    self._add(_row(trace, lines, (self._offset, len(lines))))
                self._offset += len(lines)
                self._line += trace.rollout.seats if trace else 1
                self._last_read = (self._last_read + lines[-LAST_READ_BYTES:])[-LAST_READ_BYTES:]
                if time.monotonic() > deadline:
                    return False
        return True

    async def read_stream(self, store: Store) -> bool:
        """Read the next batch of results from the traces stream. Return whether the end of the stream was reached."""
        results = await read_results(store, self.spec.name, f"({self._entry}")
        for first, last, lines in results:
            self._entry = last
            try:
                trace = msgspec.json.decode(lines[0], type=_RowFields)
            except ValueError as error:
                raise UsageError(f"entry {first} of the traces stream is not a trace ({error})") from None
            if trace.rollout.run_uid == self.spec.uid:
                self._add(_row(trace, b"\n".join(lines), f"{first} {last}"))
        return not results

    def _add(self, row: Row) -> None:
        self.rows[row.id] = self.groups[row.group][row.id] = row
        self._tally = None
