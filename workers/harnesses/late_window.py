"""Decides when a turn is over. Agents send updates after the prompt's response, and ACP v1 has no end marker."""

import asyncio
from collections.abc import Callable
from typing import Any

from ...configs.harness import MetadataConfig
from .base import AgentClock
from .connection import Connection

# Text that arrives after the next prompt cannot be told from the next reply. Metadata that follows a turn's text is a
# sign that the text is whole. Without that sign, the turn waits for this much silence instead of `settle`.
UNFINISHED_SECONDS = 1.0


def _has_fields(value: Any, fields: dict[str, Any]) -> bool:
    if not isinstance(value, dict):
        return not fields
    return all(
        name in value and (_has_fields(value[name], wanted) if isinstance(wanted, dict) else value[name] == wanted)
        for name, wanted in fields.items()
    )


class LateWindow:
    """Watches one turn's updates, and keeps the turn open for those that arrive after the prompt's response."""

    def __init__(self, config: MetadataConfig) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._reported: asyncio.Future[None] = self._loop.create_future()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._last_update = 0.0
        self._has_text = self._reported_after_text = False

    def saw_update(self, kind: str) -> None:
        self._last_update = self._loop.time()
        if kind == "agent_message_chunk":
            self._has_text, self._reported_after_text = True, False

    def saw_session_info_meta(self) -> None:
        self._reported_after_text = self._has_text
        if not self._reported.done():
            self._reported.set_result(None)

    def saw_meta(self, namespace: str, value: Any) -> None:
        end = self._config.end_of_turn
        if not end or namespace != end.namespace or self._ended.done():
            return
        if _has_fields(value, end.match) or (end.unless and _has_fields(value, end.unless)):
            self._ended.set_result(None)

    async def wait(self, connection: Connection, clock: AgentClock) -> None:
        """Wait until the turn is over. Call this when the prompt's response has arrived.

        If the config names an `end_of_turn` event, wait for that event, on the agent's clock. Otherwise wait for a
        `session_info_update` with metadata and then for the updates to stop, for at most `grace` seconds in all.
        """
        if self._config.end_of_turn:
            await connection.wait(self._ended)
            if not self._ended.done():
                raise connection.broken.result()
        elif self._config.grace:
            deadline = self._loop.time() + self._config.grace
            with clock.paused():
                await connection.wait(self._reported, self._config.grace)
                await self._wait_for_silence(connection, deadline, self._silence)

    def _silence(self) -> float:
        return max(self._config.settle, 0 if self._reported_after_text else UNFINISHED_SECONDS)

    async def settle(self, connection: Connection, deadline: float) -> None:
        """Wait until no update has arrived for the config's `settle` seconds, or until the deadline."""
        await self._wait_for_silence(connection, deadline, lambda: self._config.settle)

    async def _wait_for_silence(self, connection: Connection, deadline: float, seconds: Callable[[], float]) -> None:
        self._last_update = self._loop.time()
        while not connection.broken.done():
            remaining = min(self._last_update + seconds(), deadline) - self._loop.time()
            if remaining <= 0:
                return
            await connection.wait(connection.broken, remaining)
