"""A seat is one agent's part in a rollout. It owns that agent's box, its access to the gateway and its session."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ...configs.env import PRIMARY
from ...configs.harness import AcpSessionConfig
from ...configs.presets import PresetConfig
from ...configs.run import WireRunConfig
from ...schemas.messages import Span
from ...schemas.task import Task
from ...schemas.trace import RuntimeInfo, WireTrace
from ..failures import (
    AgentCrashed,
    AgentDidNotStart,
    BoxError,
    Failure,
    FlowError,
    LimitExceeded,
    NoModelCall,
    NotInstalled,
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
from .harbor.trial import Trial
from .soundness import blame_the_box, require_sound_box
from .start_limiter import StartLimiter
from .workspace import collect_artifacts, gather_evidence, set_up

SPENT_BUDGETS = ("max_tokens", "max_turn_requests", "refusal")
"""The ACP stop reasons after which no further turn is given."""
COMPLETED = "agent_completed"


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
        self._trial = Trial(task.harbor, config.taskset, agent, box) if task.harbor else None
        self._start_limiter: StartLimiter | None = None
        self._used_before_step = 0.0
        box.stop_while_unreachable(access.clock)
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
        self.trace.timing.start, self._start_limiter, trial = time.time(), turnstile, self._trial
        async with self._recording_failure():
            self._agent.check_task(self._task, self._taskset)
            await self._access.open(self._agent, f"{rollout.run_uid}-{rollout.id}{role}")
            with self._explaining_setup():
                with _timed(self.trace.timing.boot):
                    await box.prepare()
                    if trial:
                        await trial.prepare()
                    deadline = asyncio.get_running_loop().time() + seconds + box.extra_start_seconds
                    async with asyncio.timeout_at(deadline):
                        await self._boot()
                    deadline = min(deadline, asyncio.get_running_loop().time() + seconds)
                with _timed(self.trace.timing.setup):
                    async with asyncio.timeout_at(deadline):
                        if trial:
                            await trial.set_up()
                        await set_up(box, self._task, self._taskset, trial.network_env if trial else {})
                        if trial:
                            await trial.begin_step()
                    self.trace.timing.setup.start += await self._open_session(deadline)

    async def turn(self, prompt: str) -> str:
        """Give the agent a prompt, wait until it is done, and return its reply.

        Check `spent` afterwards: once it is set, another turn ends the flow. Raises a Failure if the agent, its model
        or its box fails, or if a seat that is neither primary nor trainable runs out of a budget.
        """
        if self.spent:
            raise BudgetSpent(self.trace.agent.name)
        if not self._session or not isinstance(prompt, str):
            raise FlowError(f"seat {self.trace.agent.name!r}: call turn() with a string, and only before finish()")
        async with self._recording_failure():
            try:
                with _timed(self.trace.timing.agent):
                    self.spent = await self._run_turn(self._session, prompt)
            except ProviderUnavailable as failure:
                raise await self._access.explain(failure) from None
            if self.spent and self.trace.agent.name != PRIMARY and not self.trace.agent.trainable:
                raise FlowError(
                    f"its agent was stopped by {self.spent}, which is not the primary agent's fault; raise that budget"
                )
        return self.last_reply

    async def next_step(self) -> str | None:
        """In a Harbor task with steps, run the present step's tests, and return the next step's prompt.

        That step has a new agent in the same box, and its own time. Returns None if there is no step left to run.
        """
        if not (trial := self._trial) or not trial.has_more_steps:
            return None
        async with self._recording_failure():
            await self._end_agent()
            await self._verify_step(trial)
            with self._explaining_setup():
                deadline = asyncio.get_running_loop().time() + self._agent.config.timeout.setup
                async with asyncio.timeout_at(deadline):
                    if not await trial.advance():
                        return None
                self.trace.stop_condition = self.trace.stop_condition or self.spent
                self._used_before_step, self.spent = self._access.clock.used, self._access.start_over()
                if not self.spent:
                    await self._open_session(deadline)
        return trial.step.prompt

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
        async with self._recording_failure():
            with _timed(self.trace.timing.finalize):
                await self._close_session()
                self.trace.info |= await self._gather_evidence()
                if usage := await require_sound_box(self.box, self.trace.info.get("verify")):
                    self.trace.info["box"] = usage
        self.trace.stop_condition = self.spent or self.trace.stop_condition or COMPLETED

    async def clean_up(self) -> None:
        """Close the session and the box, even after a failure, and copy the turns and model calls into the trace."""
        with contextlib.suppress(LimitExceeded):
            await self._close_session()
        with self._teardown("the box"):
            if self._trial:
                await self._trial.close()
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

    async def _open_session(self, deadline: float) -> float:
        """Start the agent. Return the seconds spent waiting for the StartLimiter, which extend the deadline."""
        async with asyncio.timeout_at(deadline):
            context = await self._context()
        slot = self._start_limiter.slot() if self._start_limiter else contextlib.nullcontext(0)
        async with slot as waited, asyncio.timeout_at(deadline + waited):
            self._session = await self._agent.harness.open_session(context)
        return waited

    async def _context(self) -> SessionContext:
        task = self._task
        context = SessionContext(
            self.box,
            await self._access.environment(self.box),
            task.info.data.system_prompt,
            self._transcript,
            self._access.clock,
            images=task.images,
            earlier_messages=task.info.data.earlier_messages,
            mcp_servers=await self._access.mcp_servers(self.box),
            first_turn=len(self._transcript.turns),
        )
        return await self._trial.equip(context) if self._trial else context

    async def _run_turn(self, session: HarnessSession, prompt: str) -> str | None:
        """Run one turn in the agent's remaining time. Return the budget that ran out, or None."""
        started, transcript, access, clock = time.time(), self._transcript, self._access, session.context.clock
        budget = (self._trial and self._trial.step.agent.seconds) or self._agent.config.timeout.rollout
        try:
            async with clock.running(budget - (clock.used - self._used_before_step)):
                stop_reason = await session.turn(prompt)
        except TimeoutError:
            if not clock.ran_out:
                raise  # A timeout inside the harness is a failure, not a spent budget.
            access.time_out(budget)
            spent = access.spent_budget()
            await (self._end_agent() if self._trial and self._trial.has_more_steps else self._close_session())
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

    async def _gather_evidence(self) -> dict[str, Any]:
        if not (trial := self._trial):
            self._require_work_to_judge()
            seconds = self._agent.config.timeout.finalize
            return await gather_evidence(self.box, self._task, self._taskset, seconds, self.last_reply)
        if trial.has_more_steps:
            raise FlowError("the task has more steps; give the seat each prompt that `await seat.next_step()` returns")
        await self._verify_step(trial)
        return trial.info(await collect_artifacts(self.box, self._task, self._taskset))

    async def _verify_step(self, trial: Trial) -> None:
        self._require_work_to_judge()
        await trial.verify(self.last_reply, self.spent or COMPLETED)

    def _require_work_to_judge(self) -> None:
        """Fail if the box has died, or if a preset never called the model, so that its reply is only its own notice."""
        self.box.raise_if_lost()
        harness, route = self._agent.config.harness, self._access.route
        if isinstance(harness, PresetConfig) and self._transcript.turns and route and not route.calls:
            problem = (
                f"{harness.id} made no model call through the gateway; check that no proxy variable or harness setting "
                f"sends its calls elsewhere. Its reply was {head(self.last_reply, 500)!r}"
            )
            raise NoModelCall(self._transcript.with_stderr(problem))

    async def _close_session(self) -> None:
        """End the agent and close its routes through the gateway. It is safe to call again."""
        try:
            await self._end_agent()
        finally:
            self._access.close()

    async def _end_agent(self) -> None:
        session, self._session = self._session, None
        with self._teardown("the session", unless=LimitExceeded):
            if session:
                await session.close()

    @contextlib.contextmanager
    def _explaining_setup(self) -> Iterator[None]:
        """Replace a timeout or a failure of the set-up with its cause, where that is known."""
        try:
            yield
        except TimeoutError:
            self._access.raise_if_held()
            problem = f"the setup commands and the agent's start took over {self._agent.config.timeout.setup:g} s"
            problem += f" (env.{self.trace.agent.name}.timeout.setup)"
            if isinstance(harness := self._agent.config.harness, AcpSessionConfig) and harness.auth_method:
                problem = f"{problem}; if {harness.auth_method!r} waits for a person, choose another auth_method"
            elif harness.id == "acp":
                problem = f'{problem}; if it does not speak ACP, set harness.id = "command"'
            raise SetupError(self._transcript.with_stderr(problem)) from None
        except NotInstalled:
            raise
        except Failure:
            self.box.raise_if_lost()
            self._access.raise_tool_failure()
            self._access.raise_if_held()
            raise

    @contextlib.asynccontextmanager
    async def _recording_failure(self) -> AsyncIterator[None]:
        """Store the block's exception, or what the box says was its cause, in `failure` if that is unset. Raise it."""
        try:
            try:
                yield
            except (AgentCrashed, AgentDidNotStart, SetupError, BoxError, OSError) as problem:
                await blame_the_box(self.box, problem, self.trace.info)
                raise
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
