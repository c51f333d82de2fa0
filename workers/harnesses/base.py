"""The contract of a harness."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from ...configs.harness import HarnessConfig
from ..host.process import uninterrupted
from ..runtimes.base import Needs, Runtime
from ..supervisor.files import Entries
from .transcript import Transcript

ConfigT = TypeVar("ConfigT", bound=HarnessConfig)


class AgentClock:
    """The agent's time budget. Our own waiting does not count against it."""

    _timeout: asyncio.Timeout | None = None
    used = 0.0

    @contextlib.asynccontextmanager
    async def running(self, seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds) as self._timeout:
            try:
                yield
            finally:
                self.used += seconds - ((self._timeout.when() or 0) - asyncio.get_running_loop().time())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        timeout, now = self._timeout, asyncio.get_running_loop().time
        if not timeout or timeout.expired():
            yield
            return
        remaining = (timeout.when() or 0) - now()
        timeout.reschedule(None)
        try:
            yield
        finally:
            timeout.reschedule(now() + remaining)


@dataclass(frozen=True)
class Solution:
    """A Harbor task's, which travels only for the oracle."""

    files: Entries
    env: dict[str, str]


@dataclass(frozen=True)
class SessionContext:
    box: Runtime
    env: dict[str, str]
    """The gateway's address and secret, and the config's `env` and `forward_env`."""
    system_prompt: str | None
    transcript: Transcript
    clock: AgentClock = field(default_factory=AgentClock)
    images: Sequence[str] = ()
    """The first prompt's pictures, as data URLs."""
    mcp_servers: Sequence[dict[str, Any]] = ()
    """The task's servers, as ACP's `session/new` takes them."""
    solution: Solution | None = None


class HarnessSession(ABC):
    """One agent's conversation, for all the turns of a rollout."""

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
        """End the agent. Calling it again, or being cancelled meanwhile, changes nothing."""
        self._closing = self._closing or asyncio.ensure_future(self._close())
        await uninterrupted(self._closing)

    async def _close(self) -> None:
        try:
            await self.shut_down()
        finally:
            self.context.transcript.close_turn(None)

    @abstractmethod
    async def answer(self, prompt: str) -> str:
        """Run one turn, adding what the agent says to the transcript."""

    @abstractmethod
    async def shut_down(self) -> None:
        """Stop any turn that is under way, then the agent, in bounded time. It is called once."""


class Harness(ABC, Generic[ConfigT]):
    config_type: ClassVar[type[HarnessConfig]]
    takes_images: ClassVar[bool] = False
    takes_mcp_servers: ClassVar[bool] = False
    executes_code: ClassVar[bool] = True
    only_relays: ClassVar[bool] = False
    """The agent's answers are its model's. Where the model had no last word, its text is a warning or an error."""

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    def needs(self) -> Needs:
        """What the agent needs of the host, beyond the config's `mounts`."""
        return Needs()

    def check_host(self) -> None:
        """Raise NotInstalled if it is plain, before any rollout, that the agent cannot start here."""

    @abstractmethod
    async def open_session(self, context: SessionContext) -> HarnessSession: ...
