"""Gives the agent the answer to one model call, or its error, and has the route record the call."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from aiohttp import web

from ...schemas.encoding import encode
from ...schemas.messages import Message
from ..failures import ContextExceeded, Failure, ProviderUnavailable
from . import tokens
from .apis.answer import Answer
from .apis.base import Api, Writer
from .call import Call
from .events import Listener
from .exchange import Exchange
from .route import Route

REWRITE_HEADER = "X-Rollstream-Rewrite"
"""rollstream's own agents send this. They get every answer in one plain form, whatever the provider's quirks."""
KEEP_ALIVE_SECONDS = 15
"""How often a stream with nothing to send gets a keep-alive. Agents give up on a quiet connection."""
HELD_KEEP_ALIVE_SECONDS = 3
"""The same for a call that has had to wait. The agent's timeout is meant for the provider, and must not go on that."""


def status_of(failure: Failure) -> int:
    """Return the HTTP status for the agent. Some servers report a full context window as their own error."""
    status = failure.status_code or (502 if isinstance(failure, ProviderUnavailable) else 400)
    return 400 if isinstance(failure, ContextExceeded) else 502 if status < 400 else status


def error_response(api: Api, failure: Failure, body: str = "", may_retry: bool = False) -> web.Response:
    """Return an error in the agent's API. `body`, the provider's own error, is sent instead if it is given."""
    status = status_of(failure)
    # This header stops the official SDKs from retrying.
    headers = {} if may_retry else {"x-should-retry": "false"}
    content = body.encode() or encode(api.write_error(failure, status))
    return web.Response(status=status, body=content, content_type="application/json", headers=headers)


class Rest(NamedTuple):
    """What is left to send when an answer is whole: the last events of a stream, or else a whole body."""

    said: Message
    """The message as the agent gets it."""
    events: bytes = b""
    body: bytes = b""


class Delivery(Listener, ABC):
    """Nothing is sent before the answer's first content, so that a call that fails until then can be made again."""

    def __init__(self, route: Route, call: Call, exchange: Exchange, request: web.Request) -> None:
        self._route, self._call, self._exchange, self._request = route, call, exchange, request
        exchange.tries, exchange.journal = call.tries, route.journal
        call.tries.retries_made = route.retries_made(call)
        self._provider_responded = False
        self._response: web.StreamResponse | None = None
        self._last_write = time.monotonic()
        self._writer: Writer = call.api.writer_type(call.request, route.model)

    async def run(self) -> web.StreamResponse:
        keeping_alive = asyncio.create_task(self._keep_alive()) if self._call.request.get("stream") else None
        try:
            with contextlib.suppress(ConnectionError):  # The agent has disconnected.
                if failure := await self._route.admit(self._call) or await self._answer():
                    await self._fail(failure)
        finally:
            if keeping_alive:
                keeping_alive.cancel()
            self._route.abandon(self._call)
            self._route.budget.release(self._call)
        return self._response or web.Response(status=499)

    async def _answer(self) -> Failure | None:
        """Give the agent the model's answer, or else record the call's failure and return it."""
        # A server that holds a call for a weight sync does not say so. So in training no call takes the agent's time.
        try:
            with self._route.caller.clock.paused() if self._route.trains else contextlib.nullcontext():
                await self._exchange.run(self)
        except Failure as failure:
            failure = tokens.explain_rejection(failure) if self._route.trains else failure
            self._route.end(self._call, self._hidden_context_error(failure) or failure)
            return failure

    def _hidden_context_error(self, failure: Failure) -> Failure | None:
        """Return the failure to record if a keep-alive has sent 200 in place of the status of a full context.

        An agent may shorten its prompt only on that status. If it then stops, the wait is at fault, not the agent.
        """
        is_hidden = self._response is not None and not self._call.answer.was_accepted
        is_understood = self._call.api.streams_context_errors or REWRITE_HEADER in self._request.headers
        if isinstance(failure, ContextExceeded) and is_hidden and not is_understood:
            return ProviderUnavailable(
                f"the call had to wait, so the agent got this error without its status: {failure}"
            )

    def start(self, answer: Answer) -> None:
        self._provider_responded |= self._response is not None
        self._route.start_attempt(self._call, answer)

    def add_line(self, line: bytes) -> None:
        self._provider_responded = True

    def accept_event(self, forward: bool) -> None:
        if not self._call.answer.last_event_was_empty:
            self._call.last_heard = time.time()

    async def flush(self) -> None:
        if self._call.answer.has_content and not self._call.tries.is_dropped:
            self._call.retried_failure = None
            if events := self._new_events():
                self.has_sent = self._call.tries.has_reached_agent = True
                await self._write(events)

    @abstractmethod
    def _new_events(self) -> bytes:
        """Return the events that are ready for the agent."""

    def discard(self, answer: Answer, failure: Failure) -> None:
        self._provider_responded = True
        self._route.discard(self._call, answer, failure)

    async def finish(self, sent: bytes, body: bytes | None) -> None:
        if self._route.trains:
            parsed = self._call.answer.body
            self._call.tokens = await tokens.read_tokens(self._route.provider, sent, parsed, self._route.keeps_experts)
            self._call.sampling = tokens.sampling_in(self._exchange.body, self._route.sampling)
        self._call.left_out.update(it.field for it in self._exchange.adjustments if not it.new_name)
        if self._exchange.opaque_refusal:
            self._route.opaque.note_refusal()
            self._call.left_out.add("reasoning")
        self._exchange.keep_answer()
        rest = self._rest(body)
        # The call is in a reference cycle, so the garbage collector would otherwise go over each token's objects.
        self._call.answer.body = None
        # The call is recorded before the agent gets the answer's end, because the agent may end its turn at once.
        self._route.end(self._call, said=rest.said)
        if rest.events:
            await self._write(rest.events, is_last=True)
        else:
            self._response = web.Response(body=rest.body, content_type="application/json")

    @abstractmethod
    def _rest(self, body: bytes | None) -> Rest:
        """`body` is the provider's, or None if it streamed."""

    def _providers_error(self, failure: Failure) -> str:
        """Return the body of the provider's own error, if the agent can read it."""
        return ""

    async def _fail(self, failure: Failure) -> None:
        api, body = self._call.api, self._providers_error(failure)
        is_streams_error = api.streams_context_errors and isinstance(failure, ContextExceeded) and not body
        if self._response is not None or (is_streams_error and self._call.request.get("stream")):
            await self._fail_in_stream(failure)
        else:
            # An agent's own retries would only repeat the gateway's, if the gateway made any.
            may_retry = isinstance(failure, ProviderUnavailable) and not self._route.provider.retries
            self._response = error_response(api, failure, body, may_retry)

    async def _fail_in_stream(self, failure: Failure) -> None:
        error = self._call.api.write_error(failure, status_of(failure))
        if not self.has_sent:
            self._writer.take_events()
        elif seconds := self._route.note_broken_stream(self._call, failure, self._call.tries.retries_made):
            # rollstream's own agents make the call again after this many seconds. Others follow their own rules.
            error["error"]["retry_after"] = seconds
        self._writer.fail(error)
        await self._write(self._writer.take_events(), is_last=True)

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        if self._response is None:
            self._response = web.StreamResponse(
                headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            )
            await self._response.prepare(self._request)
        self._last_write = time.monotonic()
        await (self._response.write_eof(data) if is_last else self._response.write(data))

    def _may_keep_alive(self) -> bool:
        # A keep-alive sends the status 200. Before the provider responds, its status could still be an error.
        # In training it responds only with the whole answer, which the agent would not wait for in silence.
        return self._provider_responded or self._call.is_delayed or self._route.trains

    async def _keep_alive(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(min(KEEP_ALIVE_SECONDS, HELD_KEEP_ALIVE_SECONDS))
                seconds = HELD_KEEP_ALIVE_SECONDS if self._call.is_delayed else KEEP_ALIVE_SECONDS
                is_quiet = time.monotonic() - self._last_write >= min(seconds, KEEP_ALIVE_SECONDS) * 0.9
                if is_quiet and not self._call.ended and self._may_keep_alive():
                    await self._write(self._writer.keep_alive())
