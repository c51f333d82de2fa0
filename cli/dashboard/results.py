"""Keeps a summary row for each result of a run, and adds rows as new results arrive."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import attrgetter
from typing import BinaryIO, NamedTuple

import msgspec

from ...configs.errors import UsageError
from ...pipeline.files.base import Changed, File, Files
from ...pipeline.files.local import LocalFiles
from ...pipeline.redis.live import read_results
from ...pipeline.redis.store import Store
from ...pipeline.results.error_causes import Cause, cause_of_rollout
from ...pipeline.results.lines import scan
from ...pipeline.results.notices import NOTICES
from ...pipeline.results.report import NO_VALUE, UNSPENT, Details, spend_of
from ...pipeline.results.segments import TRACES, Parts, find_parts, replaces, scan_segments
from ...pipeline.results.statistics import Tally
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec
from ...schemas.trace import Status
from ..formatting import natural_order

EXCERPT_CHARACTERS = 160
# How many of the last bytes read are kept, to detect that the file has been rewritten.
LAST_READ_BYTES = 256
SLICE_SECONDS = 0.02


class _Turn(msgspec.Struct):
    prompt: str
    reply: str = ""


class _RowFields(Details, kw_only=True):
    """The fields of a trace that a Row needs."""

    turns: list[_Turn] = []


class Place(NamedTuple):
    segment: File | None
    """None stands for `traces.jsonl`."""
    offset: int
    size: int


class Row(msgspec.Struct, gc=False):
    id: str
    task: str
    task_hash: int
    revision: int
    status: Status
    reward: float | None
    full_marks: float
    stop: str
    cause: str
    """The type of the error that the rollout ended with, or "" if there was none."""
    failure: Cause | None
    """What went wrong. A cancelled rollout has no failure."""
    prompt: str
    outcome: str
    """A summary of that error's message, or else the start of the last reply."""
    lacks_answer: bool
    """Whether a reward found no answer in the reply."""
    notices: tuple[str, ...]
    """The words of each of `results.notices.NOTICES` that holds."""
    turns: int
    input_tokens: int
    """They include the cached ones."""
    cached_tokens: int
    output_tokens: int
    """They include those of reasoning."""
    reasoning_tokens: int
    spend: Spend
    seconds: float
    """How long the attempt took, without its scoring."""
    ended: float
    place: Place | str
    """Where the trace is: in the folder, or the ids of its first and last entries in the stream."""

    @property
    def group(self) -> str:
        return self.id.rpartition("-")[0]

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def stopped_early(self) -> bool:
        return self.status == "scored" and self.stop not in UNSPENT


def _row(trace: _RowFields, lines: bytes, place: Place | str) -> Row:
    error = trace.errors[-1] if trace.errors and not trace.ok else None
    cause = cause_of_rollout(lines) if error else None
    spans = [span for phase, span in trace.spans().items() if phase != "scoring"]
    usages = [call.usage for call in trace.calls if call.usage]
    reply = trace.turns[-1].reply if trace.turns else ""
    return Row(
        id=trace.rollout.id,
        task=trace.task.key,
        task_hash=hash(trace.task.hash),
        revision=trace.revision,
        status=trace.status,
        reward=trace.reward,
        full_marks=trace.full_marks,
        stop=trace.stop_condition or NO_VALUE,
        cause=error.type if error else "",
        failure=cause if trace.status == "error" else None,
        prompt=trace.turns[0].prompt[:EXCERPT_CHARACTERS] if trace.turns else "",
        outcome=cause.summary if cause else reply[:EXCERPT_CHARACTERS],
        lacks_answer=bool(trace.unanswered()),
        notices=tuple(NOTICES[kind] for kind in trace.info.notices()) if trace.ok else (),
        turns=len(trace.turns),
        input_tokens=sum(it.prompt_tokens + it.cached_input_tokens for it in usages),
        cached_tokens=sum(it.cached_input_tokens for it in usages),
        output_tokens=sum(it.completion_tokens for it in usages),
        reasoning_tokens=sum(it.reasoning_tokens for it in usages),
        spend=spend_of(trace, lines),
        seconds=sum(span.end - span.start for span in spans),
        ended=max((span.end for span in spans), default=0),
        place=place,
    )


def _next_slice(rows: Iterator[Row]) -> list[Row | Exception]:
    """Return the rows of about SLICE_SECONDS. An error comes last, so that the rows before it are kept."""
    batch, deadline = list[Row | Exception](), time.monotonic() + SLICE_SECONDS
    try:
        while (not batch or time.monotonic() < deadline) and (row := next(rows, None)):
            batch.append(row)
    except (UsageError, OSError) as problem:
        batch.append(problem)
    return batch


class _Totals:
    """What takes a pass over all rows. Each is computed when first needed, and kept until a row is added."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows

    @cached_property
    def tally(self) -> Tally:
        tally = Tally()
        for row in self._rows:
            tally.add(row.task, row.status, row.reward, row.full_marks)
        return tally

    @cached_property
    def tokens(self) -> Counter[str]:
        kinds = ("input", "cached", "output", "reasoning")
        return Counter({kind: sum(map(attrgetter(f"{kind}_tokens"), self._rows)) for kind in kinds})

    @cached_property
    def by_task(self) -> list[Row]:
        # The ids of one task differ in their last number, so the shorter comes first.
        return sorted(self._rows, key=lambda row: (natural_order(row.task), len(row.id), row.id))


class Results:
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self._clear()

    def _clear(self) -> None:
        self.rows: dict[str, Row] = {}
        self.groups: dict[str, dict[str, Row]] = defaultdict(dict)
        self._parts: Parts | None = None
        self._read_to = 0, b""
        """The offset in `traces.jsonl`, and the last bytes before it. They are one value, since a thread sets them."""
        self._segments_read, self._line, self._entry = 0, 1, "0-0"
        self._totals = _Totals(self.rows.values())

    @property
    def tally(self) -> Tally:
        """It is a new object whenever the results have changed."""
        return self._totals.tally

    @property
    def tokens(self) -> Counter[str]:
        """The primary seat's input, cached, output and reasoning tokens, over all results."""
        return self._totals.tokens

    @property
    def seconds(self) -> float:
        """How long the attempts took in all, without their scoring, as `report` counts it."""
        return sum(row.seconds for row in self.rows.values())

    @property
    def by_task(self) -> list[Row]:
        """The rows in the natural order of their tasks, and then of their ids."""
        return self._totals.by_task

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

    def read_lines(self, files: Files, place: Place) -> bytes:
        with contextlib.suppress(Changed):
            if part := place.segment or (self._parts and self._parts.file):
                with files.open(part) as file:
                    if place.segment or self._is_unchanged(file):
                        file.seek(place.offset)
                        return file.read(place.size)
        raise UsageError(f"{files}/{TRACES} has just been rewritten; load this page again.")

    def _is_unchanged(self, file: BinaryIO) -> bool:
        """Return whether the last bytes read are still at the same offset. If not, the file has been rewritten."""
        offset, last_read = self._read_to
        file.seek(offset - len(last_read))
        return file.read(len(last_read)) == last_read

    async def read_folder(self, files: Files) -> None:
        """Read the new results. A thread reads them a slice at a time, and pages show those that have been read."""
        while True:
            with contextlib.suppress(Changed):
                parts = await asyncio.to_thread(find_parts, files, self.spec.uid, self._parts)
                if not await asyncio.to_thread(self._only_adds, files, parts):
                    self._clear()
                self._parts, rows = parts, self._new_rows(files, parts)
                while batch := await asyncio.to_thread(_next_slice, rows):
                    for row in batch:
                        if isinstance(row, Exception):
                            raise row
                        if replaces(row.revision, self.rows.get(row.id)):
                            self._add(row)
                return
            self._clear()

    def _only_adds(self, files: Files, parts: Parts) -> bool:
        if self._parts and self._parts.version != parts.version:
            return False
        # A user's editor may rewrite a local file in place.
        if parts.file and isinstance(files, LocalFiles):
            with files.open(parts.file) as file:
                return self._is_unchanged(file)
        return True

    def _new_rows(self, files: Files, parts: Parts) -> Iterator[Row]:
        offset, last_read = self._read_to
        if parts.file and parts.is_ours and parts.file.size > offset:
            with files.open(parts.file) as file:
                file.seek(offset)
                for trace, lines in scan(file, f"{files}/{TRACES}", self.spec.uid, _RowFields, self._line):
                    place = Place(None, offset, len(lines))
                    self._line += trace.rollout.seats if trace else 1
                    offset, last_read = offset + len(lines), (last_read + lines[-LAST_READ_BYTES:])[-LAST_READ_BYTES:]
                    self._read_to = offset, last_read
                    if trace:
                        yield _row(trace, lines, place)
        new = parts.segments[self._segments_read :]
        for segment, offset, trace, lines in scan_segments(files, self.spec.uid, new, _RowFields):
            yield _row(trace, lines, Place(segment, offset, len(lines)))
        self._segments_read = len(parts.segments)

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
        self._totals = _Totals(self.rows.values())
