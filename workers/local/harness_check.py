"""Runs an agent through a short rollout against the scripted model, and reports which steps work."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from ...configs.env import PRIMARY
from ...configs.run import RunConfig
from ...schemas.event import EventType
from ...schemas.job import Job, RunSpec
from ...schemas.task import Task, TaskInfo, WireTaskData
from ...schemas.trace import WireTrace
from ..gateway.scripted import STALL
from ..gateway.server import Gateway
from ..harnesses.protocol_check import ProtocolCheck
from ..recording import NoEvents
from ..redaction import Redactor
from ..rollout.rollout import Rollout
from .solo import solo_spec

PROMPTS = ("Use the shell to multiply 1237 by 89.", "Which product did you work out?", f"{STALL}.")
PRODUCT = "110093"
# How long the last turn runs before it is cancelled, so that the agent has a model call in progress.
CANCEL_AFTER_SECONDS = 1
# A `command` agent is launched only for a turn, so checking that it starts needs a turn of up to this long.
TRIAL_TURN_SECONDS = 3
WITHOUT_ACP = ("command", "oracle")


@dataclass(frozen=True)
class Finding:
    step: str
    ok: bool | None
    """Whether the step passed, or None if the agent never reached it."""
    detail: str


class _LastTurn(NoEvents):
    """An event receiver that resolves `started` when the last turn begins."""

    def __init__(self) -> None:
        self.started = asyncio.get_running_loop().create_future()

    def emit(self, kind: EventType, data: Any) -> None:
        if kind == "turn.started" and self.turn == len(PROMPTS) - 1:
            self.started.set_result(None)


@dataclass(frozen=True)
class Departure:
    """One way in which the agent's messages differ from ACP, and how often it occurred."""

    what: str
    count: int


@dataclass(frozen=True)
class ProtocolReport:
    """How the agent's messages compare with the ACP SDK's models. `messages` is 0 if the agent sent no ACP."""

    messages: int
    departures: list[Departure]

    def lines(self) -> list[str]:
        if not self.departures:
            return [f"all {self.messages} of the agent's messages follow ACP"]
        listed = [it.what + (f" ({it.count} times)" if it.count > 1 else "") for it in self.departures]
        return [f"the agent's {self.messages} messages depart from ACP in these ways:", *listed]


class _Trial:
    """The job, redactor and ACP message check of a trial rollout that belongs to no run."""

    def __init__(self, spec: RunSpec, role: str) -> None:
        self.job, self.redactor = Job.first(spec, "check-0"), Redactor()
        # Create the check before the rollout starts, so that the time to import the SDK is not counted against the
        # agent.
        self._check = None if spec.config.env.seats()[role].harness.id in WITHOUT_ACP else ProtocolCheck()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return self._check.watching() if self._check else contextlib.nullcontext()

    def report(self) -> ProtocolReport:
        if not self._check:
            return ProtocolReport(0, [])
        found = [Departure(self.redactor.text(what), count) for what, count in self._check.departures.items()]
        return ProtocolReport(self._check.messages, found)


async def examine(config: RunConfig) -> tuple[WireTrace, list[Finding], ProtocolReport]:
    """Run two turns and cancel a third. Return the trace, a finding for each step, and the protocol report."""
    spec = solo_spec(config)
    task = Task(info=TaskInfo(data=WireTaskData(prompt=PROMPTS[0], followups=list(PROMPTS[1:]))))
    events, trial = _LastTurn(), _Trial(spec, PRIMARY)
    async with Gateway() as gateway:
        rollout = Rollout(spec, trial.job, task, gateway, events, trial.redactor)
        with trial.watching():
            work = asyncio.create_task(rollout.run())
        try:
            await asyncio.wait([work, events.started], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([work], timeout=CANCEL_AFTER_SECONDS)
        finally:
            work.cancel()
            await asyncio.wait([work])
    return rollout.traces[0], _findings(rollout.traces[0]), trial.report()


async def open_and_close(spec: RunSpec, task: Task, role: str) -> tuple[str | None, ProtocolReport]:
    """Boot the seat's box, set up the task, start the agent, then close it all.

    Return the error message, or None on success, and the protocol report.
    """
    trial = _Trial(spec, role)
    async with Gateway() as gateway:
        rollout = _OpenOnlyRollout(spec, trial.job, task, gateway, NoEvents(), trial.redactor)
        rollout.role, rollout.trial = role, trial
        await rollout.run()
    error = rollout.traces[0].errors[-1]
    return None if rollout.opened else f"{error.type}: {error.message}", trial.report()


class _Opened(Exception):
    """Raised once the seat has opened, to end the attempt before anything is verified."""


class _OpenOnlyRollout(Rollout):
    """A rollout that only opens one seat, instead of running the flow."""

    role: str
    trial: _Trial
    opened = False

    @override
    async def _run_flow(self) -> None:
        borrows = self.role == "judge" and self._spec.config.env.id == "agentic-judge"
        box = (await self.open(PRIMARY, guests=[self.role])).box if borrows else None
        with self.trial.watching():
            seat = await self.open(self.role, box=box)
        if seat.trace.agent.config.harness.id == "command":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(seat.turn(self._task.info.data.prompt), TRIAL_TURN_SECONDS)
        self.opened = True
        raise _Opened


def _findings(trace: WireTrace) -> list[Finding]:
    about = " ".join(trace.info.get("agent_info", {}).values()) or "the agent"
    opened = Finding("session", bool(trace.turns), f"{about} opened it in {trace.timing.setup.seconds:.1f} s")
    if not trace.turns:
        opened = Finding("session", False, "it did not open")
    steps = [
        ("model", 0, _model_calls),
        ("tool call", 0, _tool_call),
        ("first turn", 0, _first_turn),
        ("second turn", 1, _second_turn),
        ("cancel", 2, _cancel),
    ]
    return [opened] + [
        Finding(step, *judge(trace)) if turn < len(trace.turns) else Finding(step, None, "not reached")
        for step, turn, judge in steps
    ]


def _model_calls(trace: WireTrace) -> tuple[bool, str]:
    answered = [call for call in trace.calls if not call.error]
    if not answered:
        return False, "no call reached the gateway; the agent must use OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
    return True, f"{len(answered)} calls to {', '.join(sorted({str(call.endpoint) for call in answered}))}"


def _tool_call(trace: WireTrace) -> tuple[bool, str]:
    results = [str(node.message.content) for node in trace.nodes if node.message.role == "tool"]
    names = [call.name for node in trace.nodes for call in node.message.tool_calls or []]
    if any(PRODUCT in result for result in results):
        return True, f"{names[0] if names else 'a tool'} ran a command"
    if results:
        return False, f"the command's output did not come back; the model got {results[0]!r}"
    return False, "the agent offered no tool that takes a `command`, `cmd` or `code`, or ran none"


def _first_turn(trace: WireTrace) -> tuple[bool, str]:
    turn = trace.turns[0]
    return turn.stop_reason == "end_turn" and bool(turn.reply), f"{turn.stop_reason or 'unfinished'}: {turn.reply!r}"


def _second_turn(trace: WireTrace) -> tuple[bool, str]:
    turn = trace.turns[1]
    if turn.stop_reason == "end_turn" and PRODUCT in turn.reply:
        return True, "the model saw the first turn again"
    return False, f"the reply lacks the first turn's result; {turn.stop_reason or 'unfinished'}: {turn.reply!r}"


def _cancel(trace: WireTrace) -> tuple[bool, str]:
    if trace.turns[2].stop_reason not in ("cancelled", None):
        return False, f"the turn ended with {trace.turns[2].stop_reason}, though the model never answered"
    if "unanswered_cancel" in trace.info.get("ignored", {}).get("counts", {}):
        return False, "the agent did not answer, and was ended"
    return not trace.errors, "the agent failed first" if trace.errors else "the agent stopped"
