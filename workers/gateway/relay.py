"""Forwards one model call from the agent to the provider, and returns the answer to the agent."""

import contextlib
import time

import aiohttp
from aiohttp import web

from ...schemas.encoding import decode, encode
from ..failures import Failure, LimitExceeded, NoTokenIds, ProviderDenied, ProviderRejected, ProviderUnavailable
from . import tokens
from .apis.base import MALFORMED, Api, Json
from .apis.chat import ChatApi
from .apis.messages import MessagesApi
from .route import Call, Route

COUNT_TOKENS_PATH = "/messages/count_tokens"


def _error_body(message: str) -> bytes:
    """Return an error as JSON in a shape that the clients of all three APIs understand."""
    return encode({"type": "error", "message": message, "error": {"message": message, "type": "rollstream_gateway"}})


def refusal(status: int, message: str, body: str = "") -> web.Response:
    """Return an error response for the agent. `body`, the provider's own error, is sent if there is one."""
    # This header stops the official SDKs from retrying, since the gateway has already retried.
    headers = {"x-should-retry": "false"}
    content = body.encode() or _error_body(message)
    return web.Response(status=status, body=content, content_type="application/json", headers=headers)


async def relay_call(api: Api, route: Route, request: web.Request) -> web.StreamResponse:
    """Forward a model call and record it on the route. A failure is recorded, and sent to the agent as an error."""
    if budget := route.check_budget():
        return refusal(400, f"the rollout has used up its {budget}")
    if route.trains and not isinstance(api, ChatApi):
        message = (
            f'the agent speaks {api.name}, which gives no token ids; train another agent, or set client.type = "eval"'
        )
        route.outcome.fail(NoTokenIds(message), offered_tools=True)
        return refusal(400, message)
    try:
        asked = route.history.decode(await request.read())
        body = route.upstream_body(api, asked)
        call = route.begin(api, asked)
    except (*MALFORMED, LimitExceeded, web.HTTPRequestEntityTooLarge) as error:
        message = f"the gateway cannot take this request: {type(error).__name__}: {error}"
        route.outcome.fail(ProviderRejected(message, 400))
        return refusal(400, message)
    provider = route.provider
    path = api.path + ("?beta=true" if request.query.get("beta") == "true" else "")
    try:
        async with provider.post(
            path, body, call.note_retry, api.upstream_headers(request.headers, provider.key)
        ) as upstream:
            route.answered(call)
            if upstream.content_type == "text/event-stream" and not route.trains:
                return await _relay_stream(route, call, upstream, request)
            answer = provider.without_key(await provider.read(upstream))
        content_type, answer = await _read_whole_answer(route, call, asked, body, answer)
        route.end(call)
        return web.Response(body=answer, content_type=content_type)
    except Failure as failure:
        route.end(call, tokens.explain_rejection(failure) if route.trains else _explain_missing_api(api, failure))
        return refusal(failure.status_code or 502, str(failure), failure.body)
    finally:
        route.abandon(call)


async def _read_whole_answer(route: Route, call: Call, asked: Json, sent: bytes, answer: bytes) -> tuple[str, bytes]:
    """Parse an answer that was not streamed. Return the content type and the body to send to the agent."""
    if not route.trains:
        call.answer.add_body(answer)
        return "application/json", answer
    try:
        # Validate the body on a temporary Answer, and fill `call.answer` only once the tokens are read. Otherwise, if
        # the agent disconnected in between, the call would be recorded as a success without tokens.
        call.api.answer_type(asked).add_body(answer)
        call.tokens = await tokens.read_tokens(route.provider, sent, read := decode(answer))
        call.answer.add_body(answer)
        return ChatApi().write_completion(asked, tokens.without_tokens(read, asked))
    except MALFORMED as error:
        raise NoTokenIds(f"the provider's token ids cannot be read ({type(error).__name__}); {tokens.REMEDY}") from None


def _explain_missing_api(api: Api, failure: Failure) -> Failure:
    """If the status suggests that the endpoint does not serve this API, return a failure that says so."""
    if failure.status_code not in (404, 405, 501) or isinstance(api, ChatApi):
        return failure
    problem = f"{failure}. This agent speaks {api.name}, so the endpoint must serve POST {api.path}"
    return ProviderDenied(problem, failure.status_code)


async def _relay_stream(
    route: Route, call: Call, upstream: aiohttp.ClientResponse, request: web.Request
) -> web.StreamResponse:
    """Forward a stream's events as they arrive. The call is recorded before the agent receives the last one."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    unsent: list[bytes] = []

    def read(line: bytes) -> None:
        unsent.append(line := route.provider.without_key(line))
        if line.startswith(b"data:") and (data := line[5:].strip()):
            if not call.answer.add_event(data):
                unsent.pop()
            if not call.answer.last_event_was_empty:
                call.last_heard = time.time()
            if call.answer.is_over:
                route.end(call)

    async def flush() -> None:
        lines, unsent[:] = b"".join(line + b"\n" for line in unsent), []
        await response.write(lines)

    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            partial, began, opened = b"", False, time.time()
            async for chunk in route.provider.chunks(upstream):
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    read(line)
                    # Send the first event at once, before parsing the rest of its chunk.
                    if not began and not line.strip():
                        began = True
                        await flush()
                if (quiet := time.time() - max(opened, call.last_heard)) > route.provider.silence:
                    raise ProviderUnavailable(f"the provider sent only keep-alives or empty events for {quiet:.1f} s")
                await flush()
            for line in (partial, b"") if partial else ():
                read(line)
            if not call.ended and not call.answer.raw_finish_reason:
                raise ProviderUnavailable("the provider's stream ended before the answer did")
            route.end(call)
        except Failure as failure:
            route.end(call, failure)
            # Forward the provider's own error event unchanged, since the agent may act on it. For any other failure,
            # send an error event of ours.
            if not (failure.body and unsent):
                unsent[-1:] = [b"", b"event: error", b"data: " + _error_body(str(failure))]
            unsent.append(b"")
        await flush()
    return response


async def relay_token_count(route: Route, request: web.Request) -> web.Response:
    """Forward a request to count tokens.

    It is not recorded, because it samples nothing. Its failure does not fail the turn, because agents work without it.
    """
    provider = route.provider
    try:
        body = encode(decode(await request.read()) | {"model": route.model})
        headers = MessagesApi().upstream_headers(request.headers, provider.key)
        async with provider.post(COUNT_TOKENS_PATH, body, headers=headers) as upstream:
            return web.Response(
                body=provider.without_key(await provider.read(upstream)), content_type="application/json"
            )
    except MALFORMED:
        return refusal(400, "the request is not a JSON object")
    except Failure as failure:
        return refusal(failure.status_code or 502, str(failure), failure.body)
