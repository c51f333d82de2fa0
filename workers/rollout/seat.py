"""A seat is one agent's part in a rollout. It owns that agent's box, its access to the gateway and its session."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

from ...configs.env import PRIMARY
from ...configs.harness import AcpSessionConfig
from ...configs.presets import PresetConfig
from ...configs.run import WireRunConfig
from ...schemas.messages import Span
from ...schemas.task import Task
from ...schemas.trace import RuntimeInfo, WireTrace
from ..failures import (
    AgentCrashed,
    BoxError,
    Failure,
    FlowError,
    LimitExceeded,
    NoModelCall,
    ProviderUnavailable,
    SetupError,
)
from ..harnesses.base import HarnessSession, SessionContext
from ..harnesses.transcript import Transcript
from ..recording import Events
from ..redaction import head
from ..runtimes.base import Runtime
from ..runtimes.borrowed import Borrowed
from .access import Access
from .agent import BaseAgent
from .harbor import tests as harbor
from .start_limiter import StartLimiter
from .workspace import gather_evidence, set_up

SPENT_BUDGETS = ("max_tokens", "max_turn_requests", "refusal")
"""The ACP stop reasons after which no further turn is given."""


class BudgetSpent(Exception):
    """Ends the flow when it gives a turn to a seat whose budget has run out. The argument is the seat's role."""


@contextlib.contextmanager
def _timed(span: Span) -> Iterator[None]:
    span.start = span.start or time.time()
    try:
        yield
    finally:
        span.end = time.time()


class Seat:
    """One agent in a rollout, with its box and its trace.

    A flow gets a started seat from `Rollout.open`. It calls `turn`, and may call `reward` and `finish`. It can lend
    `box` to another seat. The rollout calls `start` and `clean_up`, and calls `finish` if the flow has not.
    """

    _session: HarnessSession | None = None

    def __init__(
        self,
        config: WireRunConfig,
        task: Task,
        trace: WireTrace,
        agent: BaseAgent,
        box: Runtime,
        access: Access,
        events: Events,
    ) -> None:
        self.trace, self.box = trace, box
        self.spent: str | None = None
        """The budget that has run out, such as "max_turns" or "agent_timeout", or "refusal". None until then."""
        self.failure: Exception | None = None
        """The seat's first exception. It fails the rollout even if the flow catches it, so it never becomes a score."""
        self._taskset, self._task, self._agent, self._access = config.taskset, task, agent, access
        data = task.info.data
        self._transcript = Transcript(events, agent.config.harness.metadata, data.system_prompt, data.earlier_messages)
        self._budget = (task.harbor and task.harbor.agent_seconds) or agent.config.timeout.rollout
        self._finished = False

    @property
    def last_reply(self) -> str:
        """The agent's reply in its latest turn, or "" before the first turn."""
        return self._transcript.turns[-1].reply if self._transcript.turns else ""

    async def start(self, turnstile: StartLimiter | None = None) -> None:
        """Start the box, set up the task and open the agent's session, within `timeout.setup`.

        The timeout excludes preparing the box, such as building its image, and waiting for the StartLimiter. That
        argument is named `turnstile` in the released API, so the name cannot change.
        """
        box, seconds, rollout = self.box, self._agent.config.timeout.setup, self.trace.rollout
        role = "" if self.trace.agent.name == PRIMARY else f"-{self.trace.agent.name}"
        self.trace.timing.start = time.time()
        with self._recording_failure():
            self._agent.check_task(self._task, self._taskset)
            await self._access.open(self._agent, f"{rollout.run_uid}-{rollout.id}{role}")
            try:
                with _timed(self.trace.timing.boot):
                    await box.prepare()
                    deadline = asyncio.get_running_loop().time() + seconds
                    async with asyncio.timeout_at(deadline):
                        await self._boot()
                with _timed(self.trace.timing.setup):
                    async with asyncio.timeout_at(deadline):
                        await set_up(box, self._task, self._taskset)
                        context = await self._context()
                    slot = turnstile.slot() if turnstile else contextlib.nullcontext(0)
                    async with slot as waited, asyncio.timeout_at(deadline + waited):
                        self.trace.timing.setup.start += waited
                        self._session = await self._agent.harness.open_session(context)
            except TimeoutError:
                self._access.raise_if_held()
                problem = f"the setup commands and the agent's start took over {seconds:g} s"
                problem += f" (env.{self.trace.agent.name}.timeout.setup)"
                if isinstance(harness := self._agent.config.harness, AcpSessionConfig) and harness.auth_method:
                    problem = f"{problem}; if {harness.auth_method!r} waits for a person, choose another auth_method"
                elif harness.id == "acp":
                    problem = f'{problem}; if it does not speak ACP, set harness.id = "command"'
                raise SetupError(self._transcript.with_stderr(problem)) from None
            except Failure:
                box.raise_if_lost()
                self._access.raise_tool_failure()
                self._access.raise_if_held()
                raise

    async def turn(self, prompt: str) -> str:
        """Give the agent a prompt, wait until it is done, and return its reply.

        Check `spent` afterwards: once it is set, another turn ends the flow. Raises a Failure if the agent, its model
        or its box fails, or if a seat that is neither primary nor trainable runs out of a budget.
        """
        if self.spent:
            raise BudgetSpent(self.trace.agent.name)
        if not self._session or not isinstance(prompt, str):
            raise FlowError(f"seat {self.trace.agent.name!r}: call turn() with a string, and only before finish()")
        with self._recording_failure(), _timed(self.trace.timing.agent):
            try:
                self.spent = await self._run_turn(self._session, prompt)
            except ProviderUnavailable as failure:
                raise await self._access.explain(failure) from None
            if self.spent and self.trace.agent.name != PRIMARY and not self.trace.agent.trainable:
                raise FlowError(
                    f"its agent was stopped by {self.spent}, which is not the primary agent's fault; raise that budget"
                )
        return self.last_reply

    def reward(self, name: str, score: float, weight: float = 1.0) -> None:
        """Give this seat a named reward, in addition to the config's rewards. It is kept when the trace is rescored."""
        if not math.isfinite(score) or not math.isfinite(weight):
            raise FlowError(f"the flow's reward {name!r} is not a finite number")
        self.trace.info.setdefault("flow_rewards", {})[str(name)] = {"score": float(score), "weight": float(weight)}

    async def finish(self) -> None:
        """End the agent, then run the verify command and collect the artifacts. A second call does nothing.

        The box stays open until the rollout ends, so another seat can still borrow it.
        """
        if self._finished:
            return
        self._finished = True
        with self._recording_failure(), _timed(self.trace.timing.finalize):
            await self._close_session()
            self.box.raise_if_lost()
            self._require_model_call()
            self.trace.info |= await gather_evidence(
                self.box, self._task, self._taskset, self._agent.config.timeout.finalize, self.last_reply
            )
            await self._record_usage()
        self.trace.stop_condition = self.spent or self.trace.stop_condition or "agent_completed"

    async def clean_up(self) -> None:
        """Close the session and the box, even after a failure, and copy the turns and model calls into the trace."""
        with contextlib.suppress(LimitExceeded):
            await self._close_session()
        with self._teardown("the box"):
            await self.box.close()
        trace = self.trace
        trace.turns, trace.nodes = self._transcript.turns, self._transcript.nodes()
        trace.root_reply = trace.last_reply
        self._access.record(trace)
        trace.info |= self._transcript.info(trace.nodes)

    async def _boot(self) -> None:
        box = self.box
        try:
            await box.start()
        except OSError as error:
            raise BoxError(f"the box did not start: {error}") from None
        self.trace.agent.runtime = RuntimeInfo(**box.config.model_dump(), id=box.id, borrowed=isinstance(box, Borrowed))
        if box.image_was_cached is not None:
            self.trace.info["image_cached"] = box.image_was_cached

    async def _context(self) -> SessionContext:
        task = self._task
        return SessionContext(
            self.box,
            await self._access.environment(self.box),
            task.info.data.system_prompt,
            self._transcript,
            self._access.clock,
            images=task.images,
            earlier_messages=task.info.data.earlier_messages,
            mcp_servers=await self._access.mcp_servers(self.box),
            solution=harbor.solution(task.harbor, self._taskset.forward_env or ()),
        )

    async def _run_turn(self, session: HarnessSession, prompt: str) -> str | None:
        """Run one turn in the agent's remaining time. Return the budget that ran out, or None."""
        started, transcript, access, clock = time.time(), self._transcript, self._access, session.context.clock
        try:
            async with clock.running(self._budget - clock.used):
                stop_reason = await session.turn(prompt)
        except TimeoutError:
            if not clock.ran_out:
                raise  # A timeout inside the harness is a failure, not a spent budget.
            access.time_out(self._budget)
            spent = access.spent_budget()
            await self._close_session()
            await access.raise_if_time_went_on_an_outage()
            self.trace.is_timeout = True
            return spent or "agent_timeout"
        except LimitExceeded:
            raise
        except Failure as failure:
            self.box.raise_if_lost()
            access.raise_if_held()
            if isinstance(failure, AgentCrashed):
                transcript.close_turn(None)
                access.correct_reply(transcript.turns[-1])
            # The agent may have failed only because a model call did. If so, return the spent budget or raise the
            # provider's failure, instead of the agent's.
            if spent := access.spent_budget():
                return spent
            raise
        self.box.raise_if_lost()
        access.correct_reply(transcript.turns[-1])
        access.end_turn(started, transcript.turns[-1].reply)
        return access.spent_budget() or (stop_reason if stop_reason in SPENT_BUDGETS else None)

    async def _record_usage(self) -> None:
        if usage := await self.box.usage():
            self.trace.info["box"] = usage

    def _require_model_call(self) -> None:
        """Fail a preset that had a turn and never called the model. Its reply can only be the agent's own notice."""
        harness, route = self._agent.config.harness, self._access.route
        if isinstance(harness, PresetConfig) and self._transcript.turns and route and not route.calls:
            problem = (
                f"{harness.id} made no model call through the gateway; check that no proxy variable or harness setting "
                f"sends its calls elsewhere. Its reply was {head(self.last_reply, 500)!r}"
            )
            raise NoModelCall(self._transcript.with_stderr(problem))

    async def _close_session(self) -> None:
        """End the agent and close its routes through the gateway. It is safe to call again."""
        session, self._session = self._session, None
        try:
            with self._teardown("the session", unless=LimitExceeded):
                if session:
                    await session.close()
        finally:
            self._access.close()

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Store the block's exception in `failure`, unless one is already there, and raise it again."""
        try:
            yield
        except Exception as problem:
            self.failure = self.failure or problem
            raise
        except asyncio.CancelledError:
            self.failure = self.failure or FlowError(
                "the flow cut the seat's work short by cancelling it; set the seat's timeouts instead"
            )
            raise

    @contextlib.contextmanager
    def _teardown(self, what: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Note the block's exception in `info.teardown_errors` instead of raising it, unless its type is `unless`.

        A failed teardown must not discard the agent's work or hide an earlier error.
        """
        try:
            yield
        except unless:
            raise
        except Exception as problem:
            self.trace.info.setdefault("teardown_errors", []).append(f"{what}: {type(problem).__name__}: {problem}")
