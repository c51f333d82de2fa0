"""The record of one rollout."""

import uuid
from collections.abc import Sequence
from operator import not_
from typing import Any, Generic, Literal, Self

import msgspec
from pydantic import Field, ValidationError, field_validator, model_validator
from typing_extensions import TypeVar

from ..configs.agent import AgentConfig, WireAgentConfig
from ..configs.base import Omitted
from . import packed_tokens
from .encoding import encode
from .messages import Error, ModelCall, Node, Span, ToolCallReport, Usage
from .record import Record
from .samples import Sample, sample_of
from .task import TaskInfo
from .versions import Versions, span_of, versions_of

TRACE_VERSION = 3
CANCELLED = "cancelled"

AgentConfigT = TypeVar("AgentConfigT", default=AgentConfig)
Status = Literal["scored", "error", "cancelled"]


class MissingAcpMeta(RuntimeError):
    """The agent did not send the metadata that was asked for. This differs from the agent reporting a failure."""


def status_of(ok: bool, stop_condition: str | None) -> Status:
    return "scored" if ok else "cancelled" if stop_condition == CANCELLED else "error"


class RolloutInfo(Record):
    run: str = ""
    run_uid: str = ""
    id: str = ""
    group: str = ""
    group_size: int = 1
    index: int = 0
    attempt: int = 1
    revision: int = 1
    seats: int = 1
    policy_version: int | None = None
    env: Omitted[str] = None
    rewinds: Omitted[int] = None
    """How often a trainer had rewound the run when it submitted the group."""
    worker: Omitted[str] = None
    """The name of the session worker that ran the attempt."""


class RuntimeInfo(Record):
    """The box that the seat ran in: the runtime's resolved config, and the box's id."""

    type: str
    id: Omitted[str] = None
    borrowed: bool = False


class AgentInfo(Record, Generic[AgentConfigT]):
    name: str = "agent"
    trainable: bool = True
    config: AgentConfigT
    runtime: RuntimeInfo | None = None


class Turn(Record):
    prompt: str
    reply: str = ""
    stop_reason: str | None = None
    meta: dict[str, list[int]] = Field(default_factory=dict, exclude_if=not_)
    """For each namespace, the indexes in `info.acp_meta` of this turn's events."""


class Reward(Record):
    score: float
    weight: float = 1.0


class Timing(Record):
    start: float = 0.0
    boot: Span = Field(default_factory=Span)
    setup: Span = Field(default_factory=Span)
    agent: Span = Field(default_factory=Span)
    finalize: Span = Field(default_factory=Span)
    scoring: Span = Field(default_factory=Span)


class Trace(Record, Generic[AgentConfigT]):
    """The record of one seat in one rollout.

    By default the harness and the runtime are validated with their own config types, so their plugins must be
    installed. `WireTrace` needs no plugin.
    """

    version: int = TRACE_VERSION
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    ok: bool = False
    """Whether the work was judged."""
    is_completed: bool = False
    """Whether the agent's work ended in a way that can be judged."""
    is_timeout: bool = False
    stop_condition: str | None = None
    rollout: RolloutInfo = Field(default_factory=RolloutInfo)
    task: TaskInfo
    agent: AgentInfo[AgentConfigT]
    turns: list[Turn] = []
    root_reply: Omitted[str] = None
    """A copy of the last reply, in the field where verifiers looks for it."""
    tools: list[dict[str, Any]] = []
    nodes: list[Node] = []
    calls: list[ModelCall] = []
    reward: float | None = None
    rewards: dict[str, Reward] = {}
    metrics: dict[str, float] = {}
    extra_usage: list[Usage] = []
    """The tokens that judge rewards used."""
    info: dict[str, Any] = {}
    errors: list[Error] = []
    """The errors, oldest first, including those of earlier attempts."""
    timing: Timing = Field(default_factory=Timing)

    @field_validator("version")
    @classmethod
    def _refuse_newer(cls, version: int) -> int:
        if version > TRACE_VERSION:
            raise ValueError(f"trace version {version} is newer than this rollstream reads; upgrade it")
        return version

    @model_validator(mode="after")
    def _unpack_tokens(self) -> Self:
        if self.model_extra and (packed := self.model_extra.pop(packed_tokens.KEY, None)):
            for node, lists in zip(self.nodes, packed_tokens.unpack(packed), strict=True):
                node.token_ids, node.mask, node.logprobs = lists
        return self

    @property
    def status(self) -> Status:
        return status_of(self.ok, self.stop_condition)

    @property
    def runtime(self) -> RuntimeInfo | None:
        return self.agent.runtime

    @property
    def last_reply(self) -> str:
        return self.turns[-1].reply if self.turns else self.root_reply or ""

    @property
    def usage(self) -> Usage:
        """The total usage of the agent's model calls."""
        counted = [call.usage for call in self.calls if call.usage]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in counted),
            completion_tokens=sum(usage.completion_tokens for usage in counted),
            cached_input_tokens=sum(usage.cached_input_tokens or 0 for usage in counted) or None,
            reasoning_tokens=sum(usage.reasoning_tokens or 0 for usage in counted) or None,
        )

    @property
    def cost(self) -> float | None:
        """The dollars that the seat's calls and the judges cost, or None if a price is unknown or there was no call."""
        costs = [call.cost for call in self._priced_calls() if call.cost is not None or call.usage or not call.error]
        costs += [it.get("cost") for it in self.info.get("judges", {}).values() if "cost" in it or "answer" in it]
        return None if not costs or None in costs else sum(filter(None, costs))

    def _priced_calls(self) -> Sequence[ModelCall]:
        return self.calls

    @property
    def tool_calls(self) -> list[ToolCallReport]:
        """The tool calls that the agent reported over ACP, from `info.tool_calls`."""
        return [ToolCallReport.model_validate(report) for report in self.info.get("tool_calls", [])]

    def path(self, node: int | None) -> list[int]:
        """Return the indexes of the nodes from the root to that node."""
        path = []
        while node is not None:
            path.append(node)
            node = self.nodes[node].parent
        return path[::-1]

    def samples(self) -> list[Sample]:
        """Return a training sample for each branch of the conversation that has sampled tokens.

        The list is empty if the seat is not trainable or the rollout was not scored.
        """
        if not self.agent.trainable or not self.ok:
            return []
        calls, submitted = {call.node: call for call in self.calls}, self.rollout.policy_version
        return [
            sample_of([(self.nodes[index], calls.get(index) or ModelCall(node=index)) for index in path], submitted)
            for path in self.sample_paths()
        ]

    def sample_paths(self) -> list[list[int]]:
        """Return, for each branch that has sampled tokens, the indexes of its nodes that have tokens."""
        parents = {node.parent for node in self.nodes}
        branches = (self.path(leaf) for leaf in range(len(self.nodes)) if leaf not in parents)
        paths = ([index for index in branch if self.nodes[index].token_ids] for branch in branches)
        return [path for path in paths if any(any(self.nodes[index].mask) for index in path)]

    @property
    def policy_versions(self) -> Versions | None:
        """The oldest and the newest version that answered a call. With no such call, it is the one given at submit."""
        return versions_of(self.calls, self.rollout.policy_version) or span_of([self.rollout.policy_version])

    def meta(self, namespace: str, turn: int | None = None) -> list[Any]:
        """Return a namespace's events in the order received: all of them, or only those of `turns[turn]`.

        Raises MissingAcpMeta if there are none.
        """
        events = self.info.get("acp_meta", {}).get(namespace, [])
        if turn is not None:
            reached = -len(self.turns) <= turn < len(self.turns)
            events = [events[index] for index in self.turns[turn].meta.get(namespace, [])] if reached else []
        if not events:
            where = "" if turn is None else f" in turn {turn}"
            raise MissingAcpMeta(
                f"the agent sent no {namespace!r} metadata{where}; "
                "if it reports late, raise harness.metadata.grace or set harness.metadata.end_of_turn"
            )
        return list(events)

    def drop_tokens(self, reason: str) -> None:
        """Remove the trace's tokens and, if it had any, mark it as unfit for training."""
        for node in (node for node in self.nodes if node.token_ids):
            node.token_ids, node.mask, node.logprobs, node.experts = [], [], [], None
            self.mark_unfit(reason)

    def mark_unfit(self, reason: str) -> None:
        self.agent.trainable = False
        self.info.setdefault("unfit_for_training", reason)

    def mark_cancelled(self, reason: str) -> None:
        self.stop_condition = CANCELLED
        self.errors.append(Error(type="Cancelled", message=reason, stage="session"))

    def to_json(self) -> bytes:
        """Return the trace as one line of `traces.jsonl`, without the newline."""
        return encode(self.model_dump())


class WireTrace(Trace[WireAgentConfig]):
    """A trace that loads any record, without needing the plugins that it names."""


def to_lines(seats: Sequence[WireTrace], may_pack: bool = False) -> bytes:
    """Serialize one rollout as it is sent and stored: one JSON line for each seat, with the primary seat first."""
    if not may_pack:
        return b"\n".join(trace.to_json() for trace in seats)
    packed_tokens.pack(primary := seats[0].model_dump())
    return b"\n".join([encode(primary), *(trace.to_json() for trace in seats[1:])])


def from_lines(lines: bytes) -> list[WireTrace]:
    return [_from_line(line) for line in lines.strip().split(b"\n")]


def _from_line(line: bytes) -> WireTrace:
    try:
        return WireTrace.model_validate_json(line)
    except ValidationError as error:
        # An earlier release stored rows that are nested more deeply than pydantic's own parser allows.
        if "recursion limit" not in error.errors()[0]["msg"]:
            raise
        return WireTrace.model_validate(msgspec.json.decode(line))
