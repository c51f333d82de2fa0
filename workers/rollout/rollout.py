"""One attempt at a task, from empty boxes to a trace for each seat."""

import asyncio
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
from ..failures import Failure, FlowError, LimitExceeded, NotInstalled, as_error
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
"""What is kept of each text after a size limit, so that a flood does not travel on to Redis and the disk."""


class Rollout:
    """It owns the seats. A flow is given it, to read `task` and to `open` them."""

    def __init__(
        self,
        spec: RunSpec,
        job: Job,
        task: Task,
        gateway: Gateway,
        events: Events,
        redactor: Redactor,
        turnstile: StartLimiter | None = None,
    ) -> None:
        self.task = task.info.data
        self.traces = [spec.new_trace(job, task)]
        """The primary seat's comes first."""
        self.remedy: Remedy | None = None
        """Set if the attempt failed."""
        self._spec, self._job, self._task = spec, job, task
        self._gateway, self._events, self._redactor = gateway, events, redactor
        self._start_limiter = turnstile
        self._seats: dict[str, Seat] = {}
        self._own_agent: BaseAgent | None = None
        self._lent: Runtime | None = None
        self._overflowed = False

    async def run(self, agent: BaseAgent | None = None, lent: Runtime | None = None) -> None:
        """Fill in the traces. A failure is recorded there, not raised. A cancellation passes, after the clean-up."""
        self._own_agent, self._lent, self.traces[0].timing.start = agent, lent, time.time()
        try:
            await self._play()
            if PRIMARY not in self._seats:
                raise FlowError(f"the flow never opened the seat {PRIMARY!r}, so there is no work to judge")
            for seat in self._seats.values():
                if seat.failure:
                    raise seat.failure
            # Borrowers go before owners.
            for role in reversed(self._seats):
                await self._seats[role].finish()
            for trace in self.traces:
                trace.is_completed = True
        except Exception as problem:
            self._fail(problem)
        finally:
            await uninterrupted(self._clean_up())

    async def _play(self) -> None:
        config, task = self._spec.config, asyncio.current_task()
        try:
            await find_flow(self._spec)(self, **config.env.arguments())
        except BudgetSpent as spent:
            [role] = spent.args
            # That is the agent's own doing only if the budget was its own, and can be judged only by a reward.
            if role != PRIMARY or not (config.rewards or "flow_rewards" in self.traces[0].info):
                budget = self._seats[role].spent
                raise FlowError(
                    f"seat {role} ran out at {budget} before the flow's end; have it check `spent`"
                ) from None
        except asyncio.CancelledError:
            if task and task.cancelling():
                raise
            raise FlowError("the flow let the cancellation of a task of its own pass") from None

    async def open(
        self,
        role: str,
        *,
        system_prompt: str | None = None,
        box: Runtime | None = None,
        guests: Iterable[str] = (),
        trainable: bool = True,
    ) -> Seat:
        """Start a seat's agent, in a box of its own or in another seat's. `guests` are roles that will borrow it."""
        roles, config, task = self._spec.config.env.seats(), self._spec.config, self._task
        if role not in roles or role in self._seats:
            raise FlowError(f"the flow opens each seat once, by a role of [env]; for {role!r}, {suggest(role, roles)}")
        agent, trace = self._make_agent(role), self.traces[0]
        if role != PRIMARY:
            # The task's files, setup, tools and tests are the primary seat's.
            config = config.model_copy(update={"taskset": TasksetConfig(path=config.taskset.path)})
            trace = self._spec.new_trace(self._job, task, role)
            task = Task(info=TaskInfo(data=WireTaskData()))
        if system_prompt is not None:
            data = task.info.data.model_copy(update={"system_prompt": system_prompt})
            task = task.model_copy(update={"info": task.info.model_copy(update={"data": data})})
        trace.agent.trainable = trainable
        needs = sum((self._make_agent(guest).needs() for guest in guests), agent.needs())
        lent = box or (self._lent if role == PRIMARY else None)
        own = (
            Borrowed(lent)
            if lent
            else agent.new_box(plan_box(self._spec, config.taskset, task, needs, role == PRIMARY))
        )
        events = SeatEvents(self._events, role) if len(roles) > 1 else self._events
        access = Access(config, self._gateway, events, self._redactor)
        seat = self._seats[role] = Seat(config, task, trace, agent, own, access, events)
        self.traces += [] if role == PRIMARY else [trace]
        await seat.start(self._start_limiter)
        return seat

    def _make_agent(self, role: str) -> BaseAgent:
        try:
            return (role == PRIMARY and self._own_agent) or BaseAgent(self._spec.strict_seats[role])
        except ValidationError as error:
            raise NotInstalled(f"this worker cannot build the agent: {describe(error.errors())}") from None

    def _fail(self, problem: Exception) -> None:
        """One seat's failure is every seat's, since none of them was played to the end."""
        role, failure = next(((role, seat.failure) for role, seat in self._seats.items() if seat.failure), (None, None))
        error = as_error(problem := failure or problem, "session")
        error.attempt = self._job.attempt
        error.message = error.message if role in (None, PRIMARY) else f"seat {role}: {error.message}"
        for trace in self.traces:
            trace.errors.append(error)
            trace.stop_condition = "error"
        self._overflowed = isinstance(problem, LimitExceeded)
        # What the system refuses, such as a process or disk space, it may grant next time. A flow's own fault stays.
        passing = failure or is_built_in(self._spec.config.env)
        self.remedy = problem.remedy if isinstance(problem, Failure) else "retry" if passing else "stop"

    async def _clean_up(self) -> None:
        for seat in reversed(self._seats.values()):
            await seat.clean_up()
        self.traces = [self._fit_to_leave(trace) for trace in self.traces]

    def _fit_to_leave(self, trace: WireTrace) -> WireTrace:
        trace.rollout.seats = len(self.traces)
        for artifact in trace.info.get("artifacts", {}).values():
            if "base64" in artifact:
                artifact["base64"] = self._redactor.base64(artifact["base64"])
        if self._overflowed:
            trace.drop_tokens("it passed a size limit")
            trace = _with_text_changed(trace, lambda text: head(text, OVERFLOW_CHARACTERS))
        return _with_text_changed(trace, self._redactor.text) if self._redactor.finds(trace.to_json()) else trace


def _with_text_changed(trace: WireTrace, change: Callable[[str], str]) -> WireTrace:
    """Rewrite all that came from the agent, the model and the box."""
    said = trace.model_dump(include={"turns", "root_reply", "tools", "nodes", "calls", "info", "errors"})
    return WireTrace.model_validate(trace.model_dump() | map_text(said, change))
