"""The gateway's HTTP server: one on loopback for all of a worker's rollouts, told apart by their secrets."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Self

import aiohttp
from aiohttp import web

from ...configs.agent import SCRIPTED_URL, AgentConfig
from ...configs.run import GatewayConfig
from ...schemas.encoding import decode, encode
from ..failures import Failure, LimitExceeded, ProviderRejected, ProviderUnavailable
from ..recording import Events
from ..redaction import read_key
from . import scripted
from .chat import MALFORMED, read_completion
from .provider import MAX_BODY_BYTES, Provider, new_http_session
from .route import CHAT_PATH, Call, Route

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _error_body(message: str) -> bytes:
    return encode({"error": {"message": message, "type": "rollstream_gateway"}})


def _refusal(status: int, message: str, body: str = "") -> web.Response:
    # We have already backed off and retried, and the official clients heed this header.
    headers = {"x-should-retry": "false"}
    content = body.encode() or _error_body(message)
    return web.Response(status=status, body=content, content_type="application/json", headers=headers)


class Gateway:
    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}
        self._resources = contextlib.AsyncExitStack()
        self._scripted_url: str | None = None
        self._starting_scripted = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._http = await self._resources.enter_async_context(new_http_session())
        self._origin = await self._listen(self._handle)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    async def open_route(self, agent: AgentConfig, config: GatewayConfig, events: Events, session_id: str) -> Route:
        assert agent.client
        base_url = await self._scripted() if agent.client.base_url == SCRIPTED_URL else agent.client.base_url
        key = read_key(agent.client.api_key_var)
        provider = Provider(self._http, base_url, key, config.timeout, config.retries, {"X-Session-ID": session_id})
        route = Route(self._origin, agent, provider, events)
        self._routes[route.secret] = route
        return route

    def close_route(self, route: Route) -> None:
        self._routes.pop(route.secret, None)
        route.close()

    async def _listen(self, handler: Handler) -> str:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        self._resources.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def _scripted(self) -> str:
        async with self._starting_scripted:
            self._scripted_url = self._scripted_url or await self._listen(scripted.handle)
        return self._scripted_url

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        secret = request.headers.get("x-api-key") or request.headers.get("Authorization", "").rpartition(" ")[2]
        if not (route := self._routes.get(secret)):
            return _refusal(401, "this key belongs to no live rollout")
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": route.model, "object": "model", "created": 0, "owned_by": "rollstream"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) == ("POST", f"/v1{CHAT_PATH}"):
            return await _chat(route, request)
        message = f"the gateway serves POST /v1{CHAT_PATH}, not {request.method} {request.path[:100]}"
        if request.path.rstrip("/").endswith(("/messages", "/responses", "/completions")):
            route.set_failure(ProviderRejected(message, 404))
        return _refusal(404, message)


async def _chat(route: Route, request: web.Request) -> web.StreamResponse:
    if budget := route.check_budget():
        return _refusal(400, f"the rollout has used up its {budget}")
    try:
        asked = decode(await request.read())
        body = route.upstream_body(asked)
        call = route.begin(asked)
    except (*MALFORMED, LimitExceeded, web.HTTPRequestEntityTooLarge) as error:
        message = f"the gateway cannot take this request: {type(error).__name__}: {error}"
        route.set_failure(ProviderRejected(message, 400))
        return _refusal(400, message)
    try:
        async with route.provider.post(CHAT_PATH, body, call.set_back) as upstream:
            route.answered(call)
            if upstream.content_type == "text/event-stream":
                wants_usage = bool((asked.get("stream_options") or {}).get("include_usage"))
                return await _relay(route, call, upstream, request, wants_usage)
            answer = route.without_key(await route.provider.read(upstream))
        call.completion = read_completion(answer)
        route.end(call)
        return web.Response(body=answer, content_type="application/json")
    except Failure as failure:
        route.end(call, failure)
        return _refusal(failure.status_code or 502, str(failure), failure.body)
    finally:
        route.abandon(call)


async def _relay(
    route: Route, call: Call, upstream: aiohttp.ClientResponse, request: web.Request, wants_usage: bool
) -> web.StreamResponse:
    """Pass the events on as they come. The call is on record before the agent sees its end."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    def finish(whole: bool) -> None:
        if not whole:
            raise ProviderUnavailable("the provider's stream ended before the answer did")
        route.end(call)

    def passes(line: bytes) -> bool:
        data = line[5:].strip() if line.startswith(b"data:") else b""
        if data == b"[DONE]":
            finish(call.completion.has_choice)
        elif data:
            call.last_heard = time.time()
            # We asked for usage ourselves, and an agent that did not may choke on an event with no choices.
            return not call.completion.add(route.without_key(data)) or wants_usage
        return True

    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            partial = b""
            async for chunk in route.provider.chunks(upstream):
                *lines, partial = (partial + chunk).split(b"\n")
                await response.write(route.without_key(b"".join(line + b"\n" for line in lines if passes(line))))
            last = partial + b"\n\n" if partial and passes(partial) else b""
            finish(call.ended or bool(call.completion.raw_finish_reason))
            await response.write(route.without_key(last))
        except Failure as failure:
            route.end(call, failure)
            await response.write(b"\ndata: " + _error_body(str(failure)) + b"\n\n")
    return response
