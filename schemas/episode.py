"""The episode: one rollout, with the traces of all its seats."""

from collections.abc import Sequence
from typing import Any, Generic, Self

from pydantic import Field
from typing_extensions import TypeVar

from ..configs.base import Omitted
from ..configs.errors import suggest
from ..configs.registry import DEFAULT_ENV
from .messages import Error
from .record import Record
from .task import TaskInfo
from .trace import Trace, WireTrace

TraceT = TypeVar("TraceT", bound=Trace[Any], default=Trace)


class Reference(Record):
    id: str


class RunReference(Reference):
    type: str = "eval"
    name: Omitted[str] = None


class Episode(Record, Generic[TraceT]):
    """One rollout with the traces of all its seats, in the format of verifiers' episodes.

    As with `Trace`, loading one needs the plugins that it names. `WireEpisode` does not.
    """

    id: str
    env: Reference = Field(default_factory=lambda: Reference(id=DEFAULT_ENV))
    task: TaskInfo
    group: Omitted[Reference] = None
    run: Omitted[RunReference] = None
    ok: bool = False
    is_timeout: bool = False
    errors: list[Error] = []
    traces: list[TraceT] = []
    """One trace for each seat. The primary seat's trace is first."""

    @classmethod
    def of(cls, traces: Sequence[TraceT | dict[str, Any]]) -> Self:
        """Build an episode from the traces of one rollout, in their stored order (the primary seat's first)."""
        read = cls.model_validate({"id": "", "task": {}, "traces": list(traces)}).traces
        primary, rollout = read[0], read[0].rollout
        return cls(
            id=primary.id,
            env=Reference(id=rollout.env or DEFAULT_ENV),
            task=primary.task,
            group=Reference(id=rollout.group),
            run=RunReference(id=rollout.run_uid, name=rollout.run),
            ok=primary.ok,
            is_timeout=primary.is_timeout,
            errors=[] if primary.ok else primary.errors,
            traces=read,
        )

    @property
    def reward(self) -> float | None:
        return self.traces[0].reward if self.traces else None

    def seat(self, name: str) -> TraceT:
        by_name = {trace.agent.name: trace for trace in self.traces}
        if name not in by_name:
            raise KeyError(f"the episode has no seat {name!r}; {suggest(name, by_name)}")
        return by_name[name]


class WireEpisode(Episode[WireTrace]):
    """An episode that loads any record, without needing the plugins that it names."""
