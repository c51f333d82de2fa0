"""One attempt at a task, from empty boxes to a trace for each seat."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable

from pydantic import ValidationError

from ...configs.env import PRIMARY
from ...configs.errors import describe, suggest
from ...configs.taskset import TasksetConfig
from ...schemas.encoding import map_text
from ...schemas.job import Job, Remedy, RunSpec
from ...schemas.task import Task, TaskInfo, WireTaskData
from ...schemas.trace import WireTrace
from ...schemas.versions import first_version
from ..failures import Failure, FlowError, LimitExceeded, NotInstalled, as_error
from ..gateway.endpoints.pool import Origin
from ..gateway.journal import Journal
from ..gateway.server import Gateway
from ..host.process import uninterrupted
from ..recording import Events, SeatEvents
from ..redaction import Redactor, head
from ..runtimes.base import Runtime
from ..runtimes.borrowed import Borrowed
from .access import Access
from .agent import BaseAgent
from .box_plan import plan_box
from .flow_loading import find_flow, is_built_in
from .seat import BudgetSpent, Seat
from .start_limiter import StartLimiter

OVERFLOW_CHARACTERS = 10_000
"""After a size limit is exceeded, each text is cut to this length, to keep the trace small in Redis and on disk."""


class Rollout:
    """One attempt at a task. It owns the seats, and cleans up all of them when the attempt ends.

    A flow is called as `await flow(rollout, **args)`. It reads `rollout.task`, starts seats with `open`, and gives them
    turns with `Seat.turn`. It must open the primary seat, "agent". After the flow returns, the rollout finishes every
    seat.
    """

    def __init__(
        self,
        spec: RunSpec,
        job: Job,
        task: Task,
        gateway: Gateway,
        events: Events,
        redactor: Redactor,
        turnstile: StartLimiter | None = None,  # This name is in the released API, so it cannot change.
        journal: Journal | None = None,
    ) -> None:
        self.task = task.info.data
        """The task's `prompt`, `followups` and columns."""
        self.traces = [spec.new_trace(job, task)]
        """One trace for each seat, with the primary seat's first."""
        self.remedy: Remedy | None = None
        """What to do about the attempt's failure (see `Failure.remedy`), or None if it has not failed."""
        self.worker: str | None = None
        """The name to record as the traces' `rollout.worker`."""
        self.lines: list[bytes] = []
        """Each trace's JSON, as it was when `run` ended."""
        self._spec, self._job, self._task = spec.for_task(task), job, task
        self._gateway, self._events, self._redactor = gateway, events, redactor
        self._start_limiter, self._journal = turnstile, journal
        self._seats: dict[str, Seat] = {}
        self._own_agent: BaseAgent | None = None
        self._lent: Runtime | None = None
        self._overflowed = False
        self._primary_access: Access | None = None

    @property
    def first_version(self) -> int | None:
        """The policy version that answered the primary seat's first call, once that is known."""
        route = self._primary_access and self._primary_access.route
        return first_version(route.calls, self._task.policy_version) if route else None

    async def run(self, agent: BaseAgent | None = None, lent: Runtime | None = None) -> None:
        """Run the flow, finish the seats, clean up, and leave the results in `traces`.

        A failure is recorded in the traces, not raised. A cancellation is raised again after the clean-up. If given,
        `agent` replaces the primary seat's configured agent, and `lent` is a running box for that seat to borrow.
        """
        self._own_agent, self._lent, self.traces[0].timing.start = agent, lent, time.time()
        try:
            await self._run_flow()
            if PRIMARY not in self._seats:
                raise FlowError(f"the flow never opened the seat {PRIMARY!r}, so there is no work to judge")
            for seat in self._seats.values():
                if seat.failure:
                    raise seat.failure
            # Finish in reverse order, so that a seat that borrows a box is finished before the box's owner.
            for role in reversed(self._seats):
                await self._seats[role].finish()
            for trace in self.traces:
                trace.is_completed = True
        except Exception as problem:
            self._fail(problem)
        finally:
            await uninterrupted(self._clean_up())

    async def _run_flow(self) -> None:
        config, task = self._spec.config, asyncio.current_task()
        try:
            await find_flow(self._spec)(self, **config.env.arguments())
        except BudgetSpent as spent:
            [role] = spent.args
            # A spent budget has ended the flow early. The rollout is still judged if the budget was the primary seat's
            # and there is a reward to judge it by. Otherwise it is an error.
            if role != PRIMARY or not (config.rewards or "flow_rewards" in self.traces[0].info):
                budget = self._seats[role].spent
                raise FlowError(
                    f"seat {role} was stopped by {budget} before the flow ended; check `seat.spent` before each turn"
                ) from None
        except asyncio.CancelledError:
            if task and task.cancelling():
                raise
            raise FlowError(
                "the flow awaited an asyncio task that was cancelled; catch CancelledError in the flow"
            ) from None

    async def open(
        self,
        role: str,
        *,
        system_prompt: str | None = None,
        box: Runtime | None = None,
        guests: Iterable[str] = (),
        trainable: bool = True,
    ) -> Seat:
        """Start the agent of the seat `[env.ROLE]`, and return the seat. Each role can be opened once.

        - `system_prompt` replaces the task's system prompt. Only the primary seat gets the task's by default.
        - `box` is another seat's box to borrow. By default the seat gets a new box.
        - `guests` are the roles that will borrow this seat's new box, so that it has what their agents need.
        - `trainable` is stored in the trace as `agent.trainable`. Set it to False for a judge or a simulated user.
        """
        roles, config, task = self._spec.config.env.seats(), self._spec.config, self._task
        if role not in roles:
            raise FlowError(f"the flow opens the seat {role!r}, which is not a role in [env]; {suggest(role, roles)}")
        if role in self._seats:
            raise FlowError(f"the seat {role!r} is already open; open each seat once, and keep what `open` returns")
        agent, trace = self._make_agent(role), self.traces[0]
        if role != PRIMARY:
            # Only the primary seat gets the task's files, setup commands, MCP servers and tests.
            config = config.model_copy(update={"taskset": TasksetConfig(path=config.taskset.path)})
            trace = self._spec.new_trace(self._job, task, role)
            task = Task(info=TaskInfo(data=WireTaskData()))
        if system_prompt is not None:
            data = task.info.data.model_copy(update={"system_prompt": system_prompt})
            task = task.model_copy(update={"info": task.info.model_copy(update={"data": data})})
        trace.agent.trainable = trainable
        needs = sum((self._make_agent(guest).needs() for guest in guests), agent.needs())
        lent = box or (self._lent if role == PRIMARY else None)
        seat_box = (
            Borrowed(lent)
            if lent
            else agent.new_box(plan_box(self._spec, config.taskset, task, needs, role == PRIMARY))
        )
        events = SeatEvents(self._events, role) if len(roles) > 1 else self._events
        origin = Origin(self._spec, self._task.info.key, self.traces[0].timing.start)
        open_journal = self._journal and functools.partial(self._journal.for_seat, role)
        access = Access(config, self._gateway, events, self._redactor, origin, open_journal)
        self._primary_access = access if role == PRIMARY else self._primary_access
        seat = self._seats[role] = Seat(config, task, trace, agent, seat_box, access, events)
        self.traces += [] if role == PRIMARY else [trace]
        await seat.start(self._start_limiter)
        return seat

    def _make_agent(self, role: str) -> BaseAgent:
        try:
            return (role == PRIMARY and self._own_agent) or BaseAgent(self._spec.strict_seats[role])
        except ValidationError as error:
            raise NotInstalled(f"this worker cannot build the agent: {describe(error.errors())}") from None

    def _fail(self, problem: Exception) -> None:
        """Record the failure in every seat's trace, because no seat ran to the end, and set `remedy`."""
        role, failure = next(((role, seat.failure) for role, seat in self._seats.items() if seat.failure), (None, None))
        error = as_error(problem := failure or problem, "session")
        error.attempt = self._job.attempt
        error.message = error.message if role in (None, PRIMARY) else f"seat {role}: {error.message}"
        for trace in self.traces:
            trace.errors.append(error)
            trace.stop_condition = "error"
        self._overflowed = isinstance(problem, LimitExceeded)
        # An unexpected exception in a seat or a built-in flow may be temporary, such as a lack of processes or disk
        # space, so retry. An exception in a custom flow's own code would happen again.
        may_be_temporary = failure or is_built_in(self._spec.config.env)
        self.remedy = problem.remedy if isinstance(problem, Failure) else "retry" if may_be_temporary else "stop"

    async def _clean_up(self) -> None:
        for seat in reversed(self._seats.values()):
            await seat.clean_up()
        sanitized = list(map(self._sanitize, self.traces))
        self.traces, self.lines = [trace for trace, _ in sanitized], [line for _, line in sanitized]

    def _sanitize(self, trace: WireTrace) -> tuple[WireTrace, bytes]:
        """Return the trace and its JSON, with secrets redacted, and texts shortened if a size limit was exceeded."""
        trace.rollout.seats, trace.rollout.worker = len(self.traces), self.worker
        for part in (trace.info, *trace.info.get("steps", ())):
            for file in (*part.get("artifacts", {}).values(), *part.get("verify", {}).get("files", {}).values()):
                if "base64" in file:
                    file["base64"] = self._redactor.base64(file["base64"])
        if self._overflowed:
            trace.drop_tokens("it passed a size limit")
            trace = _with_text_changed(trace, lambda text: head(text, OVERFLOW_CHARACTERS))
        if not self._redactor.finds(line := trace.to_json()):
            return trace, line
        trace = _with_text_changed(trace, self._redactor.text)
        return trace, trace.to_json()


def _with_text_changed(trace: WireTrace, change: Callable[[str], str]) -> WireTrace:
    """Return a copy of the trace with `change` applied to each text from the agent, the model or the box."""
    said = trace.model_dump(include={"turns", "root_reply", "tools", "nodes", "calls", "info", "errors"})
    return WireTrace.model_validate(trace.model_dump() | map_text(said, change))
