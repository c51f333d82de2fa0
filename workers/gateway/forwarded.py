"""A call whose agent and endpoint speak the same API. The provider's bytes pass through."""

from typing import Any

from aiohttp import web

from ...schemas.encoding import decode, dig, encode
from ...schemas.messages import Message
from ..failures import Failure, ProviderUnavailable
from . import tokens
from .apis.answer import Answer
from .apis.base import EndpointApi
from .apis.known import CHAT
from .apis.neutral import Json
from .call import Call
from .delivery import Delivery
from .exchange import Exchange
from .route import Route


def _exchange(api: EndpointApi, route: Route, asked: Json, request: web.Request) -> Exchange:
    """Return the agent's request with the seat's model and sampling, and with what the provider wants back."""
    history, pieces, firsts = route.history, route.history.pieces, route.history.first_messages()
    kept = route.opaque.find(firsts)
    # Without tools, no provider asks for the reasoning that led to a plain reply, and some refuse it.
    kept = {at: it for at, it in kept.items() if asked.get("tools") or ((first := firsts[at]) and first.calls)}

    def body_with(opaque: dict[int, Any]) -> Json:
        changed = {at: new for at, it in opaque.items() if (new := api.with_opaque(pieces[at], it)) is not pieces[at]}
        body = api.with_prompt(asked, [changed.get(at, it) for at, it in enumerate(pieces)]) if changed else asked
        body = api.with_sampling(body, route.sampling)
        return (tokens.training_request(body) if route.trains else body) | {"model": route.model}

    optional = ["stream_options"] if "stream_options" not in asked else []
    query = "?beta=true" if request.query.get("beta") == "true" else ""
    without_opaque = (lambda: body_with(dict.fromkeys(kept))) if kept else None
    return Exchange(
        route.provider, api, body_with(kept), optional, without_opaque, request.headers, query, history.encode
    )


class Forwarded(Delivery):
    def __init__(self, api: EndpointApi, route: Route, call: Call, request: web.Request) -> None:
        super().__init__(route, call, _exchange(api, route, call.request, request), request)
        self._wants_usage = bool(dig(call.request, "stream_options", "include_usage"))
        self._lines: list[bytes] = []
        self._ready = 0
        """How many of the lines may be sent. The others belong to an event that is not yet read."""

    def start(self, answer: Answer) -> None:
        super().start(answer)
        self._lines, self._ready = [], 0

    def add_line(self, line: bytes) -> None:
        self._lines.append(line)
        if not line.strip():
            self._ready = len(self._lines)

    def accept_event(self, forward: bool) -> None:
        super().accept_event(forward)
        # The gateway always asks for usage. An agent that did not may crash on an event with no choices.
        if not forward and not self._wants_usage:
            self._lines.pop()
        self._ready = len(self._lines)

    def _take_lines(self, count: int) -> bytes:
        taken, self._lines, self._ready = self._lines[:count], self._lines[count:], 0
        return b"\n".join([*taken, b""])

    async def flush(self) -> None:
        if self._call.answer.has_content:
            self._call.retried_failure = None
            await self._send_content(self._take_lines(self._ready))

    def _is_stream(self, body: bytes | None) -> bool:
        return body is None or (self._route.trains and bool(self._call.request.get("stream")))

    def _last_content(self, body: bytes | None) -> tuple[Message, bytes]:
        asked, answer = self._call.request, self._call.answer
        said = answer.message()
        if body is None:
            return said, self._take_lines(len(self._lines)) + b"\n"
        if self._route.trains:
            completion = tokens.without_tokens(decode(body), asked)
            return said, CHAT.write_completion(asked, completion) if asked.get("stream") else encode(completion)
        if self._response is None:
            return said, body
        # The server ignored `stream`, but a keep-alive has already begun one.
        self._writer.write_message(said, self._call.tools, answer.ending or "stop", answer.usage)
        return said, self._writer.take_events()

    def _providers_error(self, failure: Failure) -> str:
        return failure.body

    def _may_keep_alive(self) -> bool:
        # Once the provider's lines are passing, ours could land inside one of its events.
        return not self.has_sent

    async def _fail(self, failure: Failure) -> None:
        is_providers_event = failure.body and self._lines and self._lines[-1].startswith(b"data:")
        if is_providers_event and not isinstance(failure, ProviderUnavailable):
            # The agent may act on the provider's own words, for example by compacting its context.
            await self._write(self._take_lines(len(self._lines)) + b"\n", is_last=True)
            return
        if self.has_sent:
            await self._write(self._take_lines(self._ready) + b"\n")
        await super()._fail(failure)
