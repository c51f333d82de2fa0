"""One attempt at a task, from an empty box to a trace."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from pydantic import ValidationError

from ...configs.loading import describe
from ...configs.run import WireRunConfig
from ...schemas.encoding import map_text
from ...schemas.job import Remedy
from ...schemas.messages import Span
from ...schemas.task import Task
from ...schemas.trace import WireTrace
from ..failures import BoxError, ContextExceeded, Failure, LimitExceeded, NotInstalled, SetupError, as_error
from ..gateway.route import Route
from ..gateway.server import Gateway
from ..harnesses.base import HarnessSession, SessionContext
from ..harnesses.transcript import Transcript
from ..process import to_the_end
from ..recording import Events
from ..redaction import Redactor, head
from ..runtimes.base import Runtime
from .agent import Agent, make_agent
from .workspace import gather_evidence, set_up

SPENT_BUDGETS = ("max_tokens", "max_turn_requests", "refusal")
"""The ACP stop reasons after which no further turn is given."""
OVERFLOW_CHARACTERS = 10_000
"""What is kept of each text after a size limit, so that a flood does not travel on to Redis and the disk."""


@contextlib.contextmanager
def _timed(span: Span) -> Iterator[None]:
    span.start = time.time()
    try:
        yield
    finally:
        span.end = time.time()


class Rollout:
    """It owns the box, the gateway route and the session."""

    def __init__(
        self, config: WireRunConfig, task: Task, trace: WireTrace, gateway: Gateway, events: Events, redactor: Redactor
    ) -> None:
        self.trace = trace
        self.remedy: Remedy | None = None
        """Set if the attempt failed."""
        self._config, self._task, self._gateway, self._events, self._redactor = config, task, gateway, events, redactor
        self._box: Runtime | None = None
        self._route: Route | None = None
        self._session: HarnessSession | None = None
        self._transcript: Transcript | None = None
        self._overflowed = False

    async def run(self) -> None:
        """Fill in the trace. A failure is recorded there, not raised. A cancellation passes, after the clean-up."""
        trace, timing, timeout = self.trace, self.trace.timing, self._config.env.agent.timeout
        timing.start = time.time()
        try:
            box, session = await self._start(timeout.setup)
            with _timed(timing.agent):
                trace.stop_condition = await self._converse(session, timeout.rollout)
            with _timed(timing.finalize):
                await self._dismiss_agent()
                trace.info |= await gather_evidence(box, self._task, self._config.taskset, timeout.finalize)
            trace.is_completed = True
        except Exception as problem:
            trace.errors.append(as_error(problem, "session").model_copy(update={"attempt": trace.rollout.attempt}))
            trace.stop_condition, self._overflowed = "error", isinstance(problem, LimitExceeded)
            # What the system refuses, such as a process or disk space, it may grant next time.
            self.remedy = problem.remedy if isinstance(problem, Failure) else "retry"
        finally:
            await to_the_end(self._clean_up())

    async def _start(self, seconds: float) -> tuple[Runtime, HarnessSession]:
        agent, data = self._make_agent(), self._task.info.data
        transcript = self._transcript = Transcript(self._events, agent.config.harness.metadata, data.system_prompt)
        try:
            async with asyncio.timeout(seconds):
                env = await self._agent_environment(agent)
                with _timed(self.trace.timing.boot):
                    box = await self._boot(agent)
                with _timed(self.trace.timing.setup):
                    await set_up(box, self._task, self._config.taskset)
                    context = SessionContext(box, env, data.system_prompt, transcript)
                    self._session = await agent.harness.open_session(context)
        except TimeoutError:
            problem = f"the setup commands and the agent's start took over {seconds:g} s (env.agent.timeout.setup)"
            raise SetupError(transcript.with_stderr(problem)) from None
        return box, self._session

    def _make_agent(self) -> Agent:
        try:
            return make_agent(self._config.env.agent)
        except ValidationError as error:
            raise NotInstalled(f"this worker cannot build the agent: {describe(error.errors())}") from None

    async def _agent_environment(self, agent: Agent) -> dict[str, str]:
        forwarded = agent.forwarded_env()
        self._redactor.add(forwarded.values())
        if not agent.config.model:
            return agent.config.harness.env | forwarded
        session_id = f"{self.trace.rollout.run_uid}-{self.trace.rollout.id}"
        self._route = await self._gateway.open_route(agent.config, self._config.gateway, self._events, session_id)
        self._redactor.add([self._route.secret, self._route.provider.secret])
        return agent.config.harness.env | forwarded | self._route.environment()

    async def _boot(self, agent: Agent) -> Runtime:
        box = self._box = agent.new_box()
        try:
            await box.start()
        except OSError as error:
            raise BoxError(f"the box did not start: {error}") from None
        if self.trace.agent.runtime:
            self.trace.agent.runtime.id = box.id
        return box

    async def _converse(self, session: HarnessSession, seconds: float) -> str:
        """Give the agent its turns, and return the stop condition."""
        data = self._task.info.data
        try:
            async with session.context.clock.running(seconds):
                for prompt in (data.prompt, *data.followups):
                    started = time.time()
                    stop_reason = await session.turn(prompt)
                    if self._route:
                        self._route.end_turn(started)
                    if spent := self._spent_at_gateway():
                        return spent
                    if stop_reason in SPENT_BUDGETS:
                        return stop_reason
        except TimeoutError:
            if self._route:
                self._route.set_failure(self._route.stalled(seconds))
            spent = self._spent_at_gateway()
            self.trace.is_timeout = True
            return spent or "agent_timeout"
        except LimitExceeded:
            raise
        except Failure:
            # An agent that gives up because its model call failed is not the cause.
            if spent := self._spent_at_gateway():
                return spent
            raise
        return "agent_completed"

    def _spent_at_gateway(self) -> str | None:
        """The budget that ran out there, if any. Raises the last model call's failure."""
        if not self._route:
            return None
        if isinstance(self._route.failure, ContextExceeded):
            return "context_length"
        if self._route.failure:
            raise self._route.failure
        return self._route.spent_budget

    async def _dismiss_agent(self) -> None:
        session, self._session = self._session, None
        try:
            with self._teardown("the session", unless=LimitExceeded):
                if session:
                    await session.close()
        finally:
            if self._route:
                self._gateway.close_route(self._route)

    async def _clean_up(self) -> None:
        with contextlib.suppress(LimitExceeded):
            await self._dismiss_agent()
        if self._box:
            with self._teardown("the box"):
                await self._box.close()
        self._record()

    @contextlib.contextmanager
    def _teardown(self, what: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """A failed teardown is noted. It neither voids the work nor hides an earlier error."""
        try:
            yield
        except unless:
            raise
        except Exception as problem:
            self.trace.info.setdefault("teardown_errors", []).append(f"{what}: {type(problem).__name__}: {problem}")

    def _record(self) -> None:
        trace = self.trace
        if self._transcript:
            trace.turns, trace.nodes = self._transcript.turns, self._transcript.nodes()
            trace.info |= self._transcript.info()
            trace.root_reply = trace.last_reply
        if self._route and self._route.calls:
            trace.nodes, trace.calls = self._route.tree.nodes, self._route.calls
            trace.tools = list(self._route.tools.values())
        for artifact in trace.info.get("artifacts", {}).values():
            if "base64" in artifact:
                artifact["base64"] = self._redactor.base64(artifact["base64"])
        if self._overflowed:
            self._change_text(lambda text: head(text, OVERFLOW_CHARACTERS))
        if self._redactor.finds(self.trace.to_json()):
            self._change_text(self._redactor.text)

    def _change_text(self, change: Callable[[str], str]) -> None:
        """Rewrite all that came from the agent, the model and the box."""
        said = self.trace.model_dump(include={"turns", "root_reply", "tools", "nodes", "calls", "info", "errors"})
        self.trace = WireTrace.model_validate(self.trace.model_dump() | map_text(said, change))
