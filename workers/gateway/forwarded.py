"""A call whose agent and endpoint speak the same API. The provider's bytes pass through."""

from typing import Any

from aiohttp import web

from ...schemas.encoding import dig, encode
from ..failures import Failure, ProviderUnavailable
from . import tokens
from .apis.answer import Answer
from .apis.known import CHAT
from .apis.neutral import Json
from .call import Call
from .delivery import Delivery, Rest
from .exchange import Exchange
from .route import Route


def forwarded_exchange(route: Route, call: Call, request: web.Request) -> Exchange:
    """Return the agent's request with the seat's model and sampling, and with what the provider wants back."""
    api, asked, pieces = call.endpoint_api, call.request, route.history.pieces

    def body_with(changed: dict[int, Any]) -> Json:
        body = api.with_prompt(asked, list(map(changed.get, range(len(pieces)), pieces))) if changed else asked
        return api.with_sampling(body, route.sampling) | {"model": route.model}

    def without_opaque() -> Json:
        return body_with({position: api.with_opaque(pieces[position], None) for position in restored})

    restored = route.opaque.restore(api, route.history, bool(call.tools))
    return Exchange(
        route.caller,
        api,
        body_with(restored),
        optional=["stream_options"] if "stream_options" not in asked else [],
        without_opaque=without_opaque if restored else None,
        headers=request.headers,
        query="?beta=true" if request.query.get("beta") == "true" else "",
        encode=route.history.encode,
    )


class Forwarded(Delivery):
    def __init__(self, route: Route, call: Call, exchange: Exchange, request: web.Request) -> None:
        super().__init__(route, call, exchange, request)
        self._wants_usage = bool(dig(call.request, "stream_options", "include_usage"))
        self._lines: list[bytes] = []
        self._ready = 0
        """How many of the lines may be sent. The others belong to an event that is not yet read."""

    def start(self, answer: Answer) -> None:
        super().start(answer)
        self._lines, self._ready = [], 0

    def add_line(self, line: bytes) -> None:
        super().add_line(line)
        self._lines.append(line)
        if not line.strip():
            self._ready = len(self._lines)

    def accept_event(self, forward: bool) -> None:
        super().accept_event(forward)
        # The gateway always asks for usage. An agent that did not may crash on an event with no choices.
        if not forward and not self._wants_usage:
            del self._lines[self._ready :]
        self._ready = len(self._lines)

    def _take_lines(self, count: int) -> bytes:
        taken, self._lines, self._ready = self._lines[:count], self._lines[count:], 0
        return b"\n".join([*taken, b""])

    def _new_events(self) -> bytes:
        return self._take_lines(self._ready)

    def _rest(self, body: bytes | None) -> Rest:
        asked, answer = self._call.request, self._call.answer
        said = answer.message()
        if body is None:
            return Rest(said, events=self._take_lines(len(self._lines)) + b"\n")
        if self._route.trains:
            completion = tokens.without_tokens(answer.body, asked)
            if asked.get("stream"):
                return Rest(said, events=CHAT.write_completion(asked, completion))
            return Rest(said, body=encode(completion))
        if self._response is None:
            return Rest(said, body=body)
        # The server ignored `stream`, but a keep-alive has already begun one.
        self._writer.write_message(said, self._call.tools, answer.ending or "stop", answer.usage)
        return Rest(said, events=self._writer.take_events())

    def _providers_error(self, failure: Failure) -> str:
        return failure.body

    def _may_keep_alive(self) -> bool:
        # Once the provider's lines are passing, ours could land inside one of its events.
        return super()._may_keep_alive() and not self.has_sent

    async def _fail(self, failure: Failure) -> None:
        is_providers_event = failure.body and self._lines and self._lines[-1].startswith(b"data:")
        if is_providers_event and not isinstance(failure, ProviderUnavailable):
            # The agent may act on the provider's own words, for example by compacting its context.
            await self._write(self._take_lines(len(self._lines)) + b"\n", is_last=True)
            return
        if self.has_sent:
            await self._write(self._take_lines(self._ready) + b"\n")
        await super()._fail(failure)
