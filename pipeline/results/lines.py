"""Parses stored traces, which have one line for each seat of each rollout.

A rollout counts as stored only with all its lines. If a writer is killed part way, readers ignore the incomplete
rollout and the next writer removes it.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from ...configs.errors import UsageError
from ...schemas.trace import TRACE_VERSION, Status, status_of


class _Rollout(msgspec.Struct):
    id: str
    run_uid: str
    revision: int
    seats: int = 1
    rewinds: int | None = None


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
    def revision(self) -> int:
        return self.rollout.revision

    @property
    def status(self) -> Status:
        return status_of(self.ok, self.stop_condition)

    @property
    def full_marks(self) -> float:
        """The reward when every function scores 1 and no penalty applies."""
        return sum(max(reward.weight, 0) for reward in self.rewards.values())


OutlineT = TypeVar("OutlineT", bound=Outline)


def _scan_lines(
    file: Iterable[bytes], where: str, uid: str, shape: type[OutlineT], first_line: int = 1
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
                f"{where}, line {number} is not a trace ({error}); fix it, or delete it to run that rollout again"
            ) from None
        if outline and outline.version > TRACE_VERSION:
            raise UsageError(f"{where}, line {number} has trace version {outline.version}; upgrade rollstream")
        if outline and outline.rollout.run_uid != uid:
            raise UsageError(f"{where}, line {number} is from another run than config.json; remove it")
        yield outline, line


def scan(
    file: Iterable[bytes], where: str, uid: str, shape: type[OutlineT], first_line: int = 1
) -> Iterator[tuple[OutlineT | None, bytes]]:
    """Yield each rollout's lines, with its primary seat's outline. A last rollout that lacks a seat is skipped."""
    lines = _scan_lines(file, where, uid, shape, first_line)
    for outline, text in lines:
        for _ in range(outline.rollout.seats - 1 if outline else 0):
            if not (following := next(lines, None)):
                return
            if not outline or not following[0] or following[0].rollout.id != outline.rollout.id:
                rollout = outline and outline.rollout.id
                raise UsageError(f"{where} lacks a seat of rollout {rollout}; restore it, or delete all its lines")
            text += following[1]
        yield outline, text
