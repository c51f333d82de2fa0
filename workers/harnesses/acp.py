"""Any agent that speaks the Agent Client Protocol: one process, one connection and one ACP session for all turns."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from ...configs.harness import AcpHarnessConfig, MetadataConfig
from ...schemas.encoding import encode
from ..failures import AgentCrashed, AgentDidNotStart, LimitExceeded, ProtocolError
from .base import ConfigT, Harness, HarnessSession, SessionContext
from .connection import Connection
from .late_window import LateWindow

PROTOCOL_VERSION = 1
CANCEL_SECONDS = 2
CLOSE_SECONDS = 1
STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal")
# Option ids differ between agents; kinds do not. "Once" leaves no standing permission in an agent's settings.
PERMISSION_KINDS = ("allow_once", "allow_always", "reject_once", "reject_always")


class AcpSession(HarnessSession):
    def __init__(self, context: SessionContext, metadata: MetadataConfig) -> None:
        super().__init__(context)
        self._transcript = context.transcript
        self._metadata = metadata
        self._window = LateWindow(metadata)
        handlers = {"session/update": self._on_update, "session/request_permission": self._on_permission}
        self._connection = Connection(context.transcript, handlers, self._on_meta)
        self._session: dict[str, str] = {}
        self._can_close = False
        self._prompt: asyncio.Future[dict[str, Any]] | None = None
        self._cancelled = False

    async def start(self, argv: Sequence[str]) -> Self:
        await self._connection.open(self.context.box, argv, self.context.env)
        # We offer neither files nor terminals: the agent does its own work, inside the box.
        capabilities = {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
        hello = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": capabilities}
        try:
            agent = await self._connection.request("initialize", hello)
        except AgentCrashed as crash:
            raise AgentDidNotStart(str(crash)) from None
        if (version := agent.get("protocolVersion", PROTOCOL_VERSION)) != PROTOCOL_VERSION:
            raise ProtocolError(f"the agent speaks ACP version {version!r}, and rollstream speaks {PROTOCOL_VERSION}")
        self._can_close = _dig(agent, "agentCapabilities", "sessionCapabilities", "close") is not None
        created = await self._connection.request("session/new", {"cwd": self.context.box.workspace, "mcpServers": []})
        if not isinstance(created.get("sessionId"), str):
            raise ProtocolError("the agent's answer to session/new has no sessionId")
        self._session = {"sessionId": created["sessionId"]}
        # Many agents send a greeting right after this response, and it is no part of the first reply.
        await self._window.settle(self._connection, asyncio.get_running_loop().time() + self._metadata.grace)
        return self

    async def answer(self, prompt: str) -> str:
        system_prompt = self.context.system_prompt if len(self._transcript.turns) == 1 else None
        # ACP has no system prompt, so it leads the first prompt.
        texts = [f"{system_prompt}\n\n", prompt] if system_prompt else [prompt]
        blocks = [{"type": "text", "text": text} for text in texts]
        self._window = LateWindow(self._metadata)
        self._prompt = self._connection.send_request(
            "session/prompt", {**self._session, "prompt": blocks}, self._on_answer
        )
        stop_reason = (await self._connection.result("session/prompt", self._prompt)).get("stopReason")
        if not isinstance(stop_reason, str):
            raise ProtocolError("the agent's answer to session/prompt has no stopReason")
        if stop_reason == "cancelled":
            if not self._cancelled:
                raise ProtocolError("the agent gave up its turn as cancelled, though nobody had cancelled it")
            return stop_reason
        if stop_reason not in STOP_REASONS:
            self._transcript.note_oddity("unknown_stop_reason", stop_reason)
        await self._window.wait(self._connection, self.context.clock)
        self._prompt = None
        return stop_reason

    async def shut_down(self) -> None:
        connection = self._connection
        if self._prompt:
            self._cancelled = True
            connection.notify("session/cancel", self._session)
            await connection.wait(self._prompt, CANCEL_SECONDS)
            self._transcript.close_turn("cancelled")
        if self._can_close:
            await connection.wait(connection.send_request("session/close", self._session), CLOSE_SECONDS)
        await connection.process.stop(CLOSE_SECONDS)
        # Metadata that we could not keep must not pass for metadata that never came.
        if connection.broken.done() and isinstance(connection.broken.result(), LimitExceeded):
            raise connection.broken.result()

    def _on_answer(self, result: Any) -> None:
        # With nothing to wait for, the turn ends exactly here, however the agent's output is cut into reads.
        stop_reason = _dig(result, "stopReason")
        if isinstance(stop_reason, str) and not self._metadata.grace and not self._metadata.end_of_turn:
            self._transcript.close_turn(stop_reason)

    def _on_meta(self, carrier: Any) -> None:
        if isinstance(carrier, dict) and isinstance(meta := carrier.get("_meta"), dict):
            for namespace, value in meta.items():
                self._transcript.add_meta(namespace, value)
                self._window.saw_meta(namespace, value)

    def _on_update(self, params: dict[str, Any]) -> None:
        update = params.get("update")
        if not isinstance(update, dict) or not isinstance(update.get("sessionUpdate"), str):
            self._transcript.note_oddity("malformed_update", encode(params)[:8000].decode(errors="replace"))
            return
        self._transcript.add_update(update)
        self._on_meta(update)
        self._window.saw_update()
        if update["sessionUpdate"] == "session_info_update" and (update.get("_meta") or params.get("_meta")):
            self._window.saw_session_info_meta()

    def _on_permission(self, params: dict[str, Any]) -> dict[str, Any]:
        options = params["options"] if isinstance(params.get("options"), list) and not self._cancelled else []
        for kind in PERMISSION_KINDS:
            for option in options:
                if _dig(option, "kind") == kind:
                    return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}
        return {"outcome": {"outcome": "cancelled"}}


def _dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class AcpHarness(Harness[ConfigT]):
    """The base of every ACP agent's harness: a subclass says how to launch it."""

    @abstractmethod
    def command(self, context: SessionContext) -> Sequence[str]: ...

    async def open_session(self, context: SessionContext) -> HarnessSession:
        return await AcpSession(context, self.config.metadata).start(self.command(context))


class ConfiguredAcpHarness(AcpHarness[AcpHarnessConfig]):
    config_type = AcpHarnessConfig

    def command(self, context: SessionContext) -> Sequence[str]:
        return self.config.command
