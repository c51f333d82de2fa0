"""The interface of a harness: `Harness` starts an agent, and `HarnessSession` gives it its turns."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from ...configs.harness import HarnessConfig
from ..clock import AgentClock
from ..host.process import uninterrupted
from ..runtimes.base import Needs, Runtime
from ..supervisor.files import Entries
from .transcript import Transcript

ConfigT = TypeVar("ConfigT", bound=HarnessConfig)


@dataclass(frozen=True)
class Solution:
    """A Harbor task's reference solution. It is sent to workers only for the oracle harness."""

    files: Entries
    env: dict[str, str]


@dataclass(frozen=True)
class SessionContext:
    """What a harness is given to start an agent for one seat. Use `dataclasses.replace` to change a field."""

    box: Runtime
    """The box to run the agent in. It has been started, and the task's files and setup are in place."""
    env: dict[str, str]
    """The variables to start the agent with: the gateway's address and secret, `env` and `forward_env`."""
    system_prompt: str | None
    """The seat's system prompt, if any. The harness must pass it to the agent."""
    transcript: Transcript
    """Where the session records what the agent says."""
    clock: AgentClock = field(default_factory=AgentClock)
    """The agent's time budget. Use `clock.paused()` around a wait that should not count against it."""
    images: Sequence[str] = ()
    """The images of the first prompt, as data URLs."""
    mcp_servers: Sequence[dict[str, Any]] = ()
    """The task's MCP servers, in the form that ACP's `session/new` takes."""
    solution: Solution | None = None
    """Set only for the oracle harness, on a Harbor task."""
    earlier_messages: Sequence[dict[str, str]] = ()
    """The turns that come before the first prompt. Each has a `role`, "user" or "assistant", and a `content`."""
    first_turn: int = 0
    """How many of the transcript's turns are from earlier sessions. Each step of a Harbor task has its own session."""


class HarnessSession(ABC):
    """One agent's conversation, for all the turns of a rollout or of one step.

    A subclass implements `answer` and `shut_down`. The seat calls `turn` and `close`, which call those two methods and
    also open and close each turn in the transcript.
    """

    def __init__(self, context: SessionContext) -> None:
        self.context = context
        self._closing: asyncio.Future[None] | None = None

    async def turn(self, prompt: str) -> str:
        """Give the agent a prompt, wait until it is done, and return its ACP stop reason."""
        if self._closing:
            raise RuntimeError("the session is closed")
        transcript = self.context.transcript
        transcript.open_turn(prompt, () if transcript.turns else self.context.images)
        stop_reason = await self.answer(prompt)
        transcript.close_turn(stop_reason)
        return stop_reason

    async def close(self) -> None:
        """End the agent. It is safe to call again, and the shutdown completes even if the caller is cancelled."""
        self._closing = self._closing or asyncio.ensure_future(self._close())
        await uninterrupted(self._closing)

    async def _close(self) -> None:
        try:
            await self.shut_down()
        finally:
            self.context.transcript.close_turn(None)

    @abstractmethod
    async def answer(self, prompt: str) -> str:
        """Run one turn, add what the agent says to `context.transcript`, and return an ACP stop reason.

        Return "end_turn" normally. After "max_tokens", "max_turn_requests" or "refusal" the agent gets no more turns,
        and its work so far is judged. If the agent fails, raise a Failure such as AgentCrashed. If the agent's time
        runs out, this coroutine is cancelled and `shut_down` is called.
        """

    @abstractmethod
    async def shut_down(self) -> None:
        """Stop any turn that is in progress, then stop the agent. It is called once, and must not wait forever."""


class Harness(ABC, Generic[ConfigT]):
    """Starts one kind of agent.

    A plugin subclasses this, sets `config_type`, implements `open_session`, and registers the class as an entry point
    in the group `rollstream.harnesses`. For an agent that speaks ACP, subclass AcpHarness instead.
    """

    config_type: ClassVar[type[HarnessConfig]]
    """The model that validates the config's `harness` table. `self.config` is an instance of it."""
    takes_images: ClassVar[bool] = False
    """Whether the agent gets `SessionContext.images`. If not, a task with images fails as Unsupported."""
    takes_history: ClassVar[bool] = False
    """Whether the agent gets `SessionContext.earlier_messages`. If not, a task that has some is refused."""
    takes_mcp_servers: ClassVar[bool] = False
    """Whether the agent gets `SessionContext.mcp_servers`. If not, a task with servers fails as Unsupported."""
    skills_folder: ClassVar[str | None] = None
    """Where under HOME the agent looks for skills. If None, a task's skills are listed in the system prompt."""
    executes_code: ClassVar[bool] = True
    """Whether the agent runs commands. If so, using it with the subprocess runtime gives a warning."""
    only_relays: ClassVar[bool] = False
    """Whether the agent only relays its model's answers, so that any other reply is its own warning or error.

    If so, and a budget ran out or the model's last answer was empty, the model's last answer replaces such a reply.
    """

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    def needs(self) -> Needs:
        """Return the host's files and interpreters that the agent needs in its box, besides the config's `mounts`."""
        return Needs()

    def check_host(self) -> None:
        """Raise NotInstalled if it is clear, before any rollout, that the agent cannot start on this host."""

    @abstractmethod
    async def open_session(self, context: SessionContext) -> HarnessSession:
        """Return a session that is ready for its first turn. The time taken counts against `timeout.setup`.

        Start programs with `context.box.open_process`. The box ends them when it closes, even if this method raises.
        """
