"""Passes one model call on, and its answer back."""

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
    """In a shape that the clients of all three APIs read."""
    return encode({"type": "error", "message": message, "error": {"message": message, "type": "rollstream_gateway"}})


def refusal(status: int, message: str, body: str = "") -> web.Response:
    # We have already backed off and retried, and the official clients heed this header.
    headers = {"x-should-retry": "false"}
    content = body.encode() or _error_body(message)
    return web.Response(status=status, body=content, content_type="application/json", headers=headers)


async def relay_call(api: Api, route: Route, request: web.Request) -> web.StreamResponse:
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
            path, body, call.set_back, api.upstream_headers(request.headers, provider.key)
        ) as upstream:
            route.answered(call)
            if upstream.content_type == "text/event-stream" and not route.trains:
                return await _relay_stream(route, call, upstream, request)
            answer = provider.without_key(await provider.read(upstream))
        content_type, answer = await _read_whole(route, call, asked, body, answer)
        route.end(call)
        return web.Response(body=answer, content_type=content_type)
    except Failure as failure:
        route.end(call, tokens.blame_server(failure) if route.trains else _name_the_api(api, failure))
        return refusal(failure.status_code or 502, str(failure), failure.body)
    finally:
        route.abandon(call)


async def _read_whole(route: Route, call: Call, asked: Json, sent: bytes, answer: bytes) -> tuple[str, bytes]:
    """The content type and the body for the agent."""
    if not route.trains:
        call.answer.add_body(answer)
        return "application/json", answer
    try:
        # Until it has its tokens, the call must not look whole to an agent that hangs up.
        call.api.answer_type(asked).add_body(answer)
        call.tokens = await tokens.read_tokens(route.provider, sent, read := decode(answer))
        call.answer.add_body(answer)
        return ChatApi().write_completion(asked, tokens.without_tokens(read, asked))
    except MALFORMED as error:
        raise NoTokenIds(f"the provider's token ids cannot be read ({type(error).__name__}); {tokens.REMEDY}") from None


def _name_the_api(api: Api, failure: Failure) -> Failure:
    if failure.status_code not in (404, 405, 501) or isinstance(api, ChatApi):
        return failure
    problem = f"{failure}. This agent speaks {api.name}, so the endpoint must serve POST {api.path}"
    return ProviderDenied(problem, failure.status_code)


async def _relay_stream(
    route: Route, call: Call, upstream: aiohttp.ClientResponse, request: web.Request
) -> web.StreamResponse:
    """Pass the events on as they come. The call is on record before the agent sees its end."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    passing: list[bytes] = []

    def read(line: bytes) -> None:
        passing.append(line := route.provider.without_key(line))
        if line.startswith(b"data:") and (data := line[5:].strip()):
            # A ping says that the connection lives, not that the model does.
            call.last_heard = call.last_heard if len(data) < 20 and b'"ping"' in data else time.time()
            if not call.answer.add_event(data):
                passing.pop()
            if call.answer.is_over:
                route.end(call)

    async def pass_on() -> None:
        lines, passing[:] = b"".join(line + b"\n" for line in passing), []
        await response.write(lines)

    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            partial, began = b"", False
            async for chunk in route.provider.chunks(upstream):
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    read(line)
                    # The first event does not wait for those that came with it.
                    if not began and not line.strip():
                        began = True
                        await pass_on()
                await pass_on()
            for line in (partial, b"") if partial else ():
                read(line)
            if not call.ended and not call.answer.raw_finish_reason:
                raise ProviderUnavailable("the provider's stream ended before the answer did")
            route.end(call)
        except Failure as failure:
            route.end(call, failure)
            # The provider's own error goes on as it came, since the agent may know how to act on it.
            if not (failure.body and passing):
                passing[-1:] = [b"", b"event: error", b"data: " + _error_body(str(failure))]
            passing.append(b"")
        await pass_on()
    return response


async def relay_token_count(route: Route, request: web.Request) -> web.Response:
    """It samples nothing, so it is not recorded, and an agent can do without it."""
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
