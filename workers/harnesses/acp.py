"""Any agent that speaks the Agent Client Protocol: one process, one connection and one ACP session for all turns."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from ...configs.harness import AcpHarnessConfig, AcpSessionConfig, HarnessConfig
from ...schemas.encoding import dig, encode
from ..failures import AgentCrashed, AgentDidNotStart, LimitExceeded, ProtocolError, Unsupported
from ..redaction import head
from ..runtimes.base import Needs
from . import session_options
from .authentication import Authentication
from .base import ConfigT, Harness, HarnessSession, SessionContext
from .connection import Connection
from .late_window import LateWindow
from .permissions import Permissions

PROTOCOL_VERSION = 1
CANCEL_SECONDS = 2
STOP_SECONDS = 1
STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal")


@dataclass(frozen=True)
class Dialect:
    """How one agent's sessions differ from plain ACP."""

    session_meta: Mapping[str, Any] = field(default_factory=dict)
    """The `_meta` of `session/new`."""
    opening_requests: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Extra requests to send before the first prompt, as params by method. An error response is ignored."""
    unadvertised_http_mcp: bool = False
    """Whether the agent supports HTTP MCP servers although its capabilities do not say so."""
    close_seconds: float = 1
    """How long to wait for the response to `session/close`."""


PLAIN = Dialect()


class AcpSession(HarnessSession):
    def __init__(self, context: SessionContext, config: HarnessConfig, dialect: Dialect = PLAIN) -> None:
        super().__init__(context)
        self._transcript = context.transcript
        self._metadata = config.metadata
        # Check the type, because a plugin's config may define a key such as `mode` with another meaning.
        self._opening = config if isinstance(config, AcpSessionConfig) else AcpSessionConfig(id=config.id)
        self._dialect = dialect
        self._window = LateWindow(config.metadata)
        self._permissions = Permissions(config.permissions, context.transcript)
        handlers = {"session/update": self._on_update, "session/request_permission": self._on_permission}
        self._connection = Connection(context.transcript, handlers, self._on_meta)
        self._authentication = Authentication(self._connection, self._opening.auth_method)
        self._session: dict[str, str] = {}
        self._can_close = False
        self._prompt: asyncio.Future[dict[str, Any]] | None = None
        self._cancelled = False

    async def start(self, argv: Sequence[str]) -> Self:
        """Launch the agent, sign in, then create and configure the ACP session. Returns this object."""
        connection, context = self._connection, self.context
        await connection.open(context.box, argv, context.env)
        await self._initialize()
        await self._authentication.sign_in()
        meta = {"_meta": self._dialect.session_meta} if self._dialect.session_meta else {}
        new = {"cwd": context.box.workspace, "mcpServers": context.mcp_servers, **meta}
        created = await self._result("session/new", connection.send_request("session/new", new))
        if not isinstance(created.get("sessionId"), str):
            raise ProtocolError("the agent's answer to session/new has no sessionId")
        self._session = {"sessionId": created["sessionId"]}
        await session_options.configure(connection, self._opening, created)
        for method, params in self._dialect.opening_requests.items():
            await connection.wait(connection.send_request(method, {**self._session, **params}))
        # Many agents send a greeting right after `session/new`. Wait for it, to keep it out of the first reply.
        await self._window.settle(connection, asyncio.get_running_loop().time() + self._metadata.grace)
        return self

    async def _initialize(self) -> None:
        # Offer no file or terminal capabilities, so that the agent does all its work inside the box.
        capabilities = {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
        capabilities |= session_options.client_capabilities(self._opening)
        hello = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": capabilities, "clientInfo": _client_info()}
        try:
            agent = await self._connection.request("initialize", hello)
        except AgentCrashed as crash:
            raise AgentDidNotStart(str(crash)) from None
        if (version := agent.get("protocolVersion", PROTOCOL_VERSION)) != PROTOCOL_VERSION:
            raise ProtocolError(f"the agent speaks ACP version {version!r}, and rollstream speaks {PROTOCOL_VERSION}")
        self._transcript.reports["agent_info"] = {
            key: head(value, 200)
            for key in ("name", "version")
            if isinstance(value := dig(agent, "agentInfo", key), str)
        }
        self._authentication.read_methods(agent.get("authMethods"))
        offers = agent.get("agentCapabilities")
        self._can_close = dig(offers, "sessionCapabilities", "close") is not None
        if self.context.images and not dig(offers, "promptCapabilities", "image"):
            raise Unsupported("the task has images, but the agent does not accept images; remove taskset.prompt_images")
        takes_http = dig(offers, "mcpCapabilities", "http") or self._dialect.unadvertised_http_mcp
        transports = {server.get("type") for server in self.context.mcp_servers}
        if "sse" in transports and not dig(offers, "mcpCapabilities", "sse"):
            raise Unsupported("the task has an MCP server of the transport sse, which the agent does not support")
        if "http" in transports and not takes_http:
            raise Unsupported("the agent does not support HTTP MCP servers; give the server a `command`, not a `url`")

    async def _result(self, method: str, response: "asyncio.Future[dict[str, Any]]") -> dict[str, Any]:
        self._authentication.raise_if_demanded(method, await self._connection.response(response))
        return await self._connection.result(method, response)

    async def answer(self, prompt: str) -> str:
        first = len(self._transcript.turns) == self.context.first_turn + 1
        system_prompt = self.context.system_prompt if first else None
        # ACP has no system prompt, so it is sent at the start of the first prompt.
        texts = [f"{system_prompt}\n\n", prompt] if system_prompt else [prompt]
        blocks = [{"type": "text", "text": text} for text in texts]
        blocks += map(_image_block, self.context.images if first else ())
        self._window = LateWindow(self._metadata)
        self._prompt = self._connection.send_request(
            "session/prompt", {**self._session, "prompt": blocks}, self._on_answer
        )
        stop_reason = (await self._result("session/prompt", self._prompt)).get("stopReason")
        if not isinstance(stop_reason, str):
            raise ProtocolError("the agent's answer to session/prompt has no stopReason")
        if stop_reason == "cancelled":
            if not self._cancelled:
                raise ProtocolError("the agent reported its turn as cancelled, though nobody had cancelled it")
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
            # An agent that has crashed, or has answered the prompt with an error, owes no answer to the cancel.
            was_working = not connection.broken.done() and not self._prompt.done()
            connection.notify("session/cancel", self._session)
            await connection.wait(self._prompt, CANCEL_SECONDS)
            if was_working and not (self._prompt.done() and "result" in self._prompt.result()):
                self._transcript.note_oddity("unanswered_cancel", f"no stop reason within {CANCEL_SECONDS} s")
            self._transcript.close_turn("cancelled")
        if self._can_close:
            await connection.wait(connection.send_request("session/close", self._session), self._dialect.close_seconds)
        await connection.process.stop(STOP_SECONDS)
        # Report a size limit even this late. Otherwise dropped metadata would look as if it was never sent.
        if connection.broken.done() and isinstance(connection.broken.result(), LimitExceeded):
            raise connection.broken.result()

    def _on_answer(self, result: Any) -> None:
        # If the config waits for no late updates, close the turn before the next message is handled. The turn's content
        # then does not depend on how the agent's output is split into reads.
        stop_reason = dig(result, "stopReason")
        if isinstance(stop_reason, str) and not self._metadata.grace and not self._metadata.end_of_turn:
            self._transcript.close_turn(stop_reason)

    def _on_meta(self, carrier: Any) -> None:
        """Record each namespace in the `_meta` of an update, of a message's params or of a result."""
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
        self._permissions.saw_update(update)
        self._on_meta(update)
        self._window.saw_update(update["sessionUpdate"])
        if update["sessionUpdate"] == "session_info_update" and (update.get("_meta") or params.get("_meta")):
            self._window.saw_session_info_meta()

    def _on_permission(self, params: dict[str, Any]) -> dict[str, Any]:
        return {"outcome": self._permissions.decide(params, self._cancelled)}


@cache
def _client_info() -> dict[str, str]:
    from importlib.metadata import version

    return {"name": "rollstream", "version": version("rollstream")}


def _image_block(url: str) -> dict[str, str]:
    mime_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "mimeType": mime_type, "data": data}


class AcpHarness(Harness[ConfigT]):
    """The base class for the harness of an ACP agent. A subclass sets `config_type` and implements `command`."""

    takes_images = takes_mcp_servers = True

    @abstractmethod
    def command(self, context: SessionContext) -> Sequence[str]:
        """Return the command that starts the agent in the box."""

    async def open_session(self, context: SessionContext) -> HarnessSession:
        return await AcpSession(context, self.config).start(self.command(context))


class ConfiguredAcpHarness(AcpHarness[AcpHarnessConfig]):
    """The `acp` harness, which runs the config's `command`."""

    config_type = AcpHarnessConfig

    def command(self, context: SessionContext) -> Sequence[str]:
        return context.box.command(self.config.command)

    def needs(self) -> Needs:
        return Needs.of_command(self.config.command)
