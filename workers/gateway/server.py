"""The gateway's HTTP server. One server handles all of a worker's rollouts, and finds each route by its secret."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Self

from aiohttp import web

from ...configs.agent import AgentConfig
from ...configs.endpoint import SCRIPTED_URL
from ...configs.run import GatewayConfig
from ...configs.taskset import McpServerConfig
from ...pipeline.redis.calls import CallsClient
from ..failures import ProviderRejected
from ..recording import Events
from . import scripted, tool_route
from .apis.known import ENDPOINT_APIS, GEMINI
from .counting import relay_token_count
from .endpoints.pool import Endpoints, Origin, Retrying
from .provider import MAX_BODY_BYTES
from .relay import refusal, relay_call
from .route import Route
from .tool_route import ToolRoute

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

APIS = {f"/v1{api.path}": api for api in ENDPOINT_APIS.values()}
_COUNTS = {f"/v1{api.count_path}": api for api in ENDPOINT_APIS.values() if api.count_path}
_GEMINI_PATH = re.compile(r"/v1(?:beta|alpha)?/models/.+:(generateContent|streamGenerateContent|countTokens)")
_MODEL_CALL = re.compile(r"(/messages|/responses|/completions|/compact|/interactions|enerateContent)/*$")


async def _scripted_model(request: web.Request) -> web.Response:
    api = APIS.get(f"/v1{request.path}")
    return await scripted.answer(api, request) if api else refusal(404, "the scripted model does not count tokens")


class Gateway:
    def __init__(self, client: CallsClient | None = None) -> None:
        """With `client`, limits, outages and costs are shared with the fleet."""
        self.endpoints: Endpoints | None = None
        self._client = client
        self._routes: dict[str, Route] = {}
        self._tool_routes: dict[str, ToolRoute] = {}
        self._resources = contextlib.AsyncExitStack()
        self._origins: dict[web.AppRunner, str] = {}
        self._opening_port = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self.endpoints = await self._resources.enter_async_context(Endpoints(self._client))
        self._runner, self._scripted = await self._new_runner(self._handle), await self._new_runner(_scripted_model)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    async def loopback(self) -> str:
        """Return the gateway's origin, for a box on the host's network. The first call opens the port."""
        return await self._origin_of(self._runner)

    async def serve(self, connection: socket.socket) -> None:
        """Serve one accepted connection, from a box that cannot reach the host's loopback interface."""
        assert self._runner.server
        await asyncio.get_running_loop().connect_accepted_socket(self._runner.server, connection)

    async def open_route(
        self, agent: AgentConfig, config: GatewayConfig, events: Events, session_id: str, origin: Origin | None = None
    ) -> Route:
        assert agent.client and self.endpoints
        urls = [await self._origin_of(self._scripted)] if agent.client.base_url == SCRIPTED_URL else None
        retrying, headers = Retrying(config.timeout, config.retries, config.patience), {"X-Session-ID": session_id}
        # SGLang's router keeps a rollout on one server by this header, where others go by the first.
        headers |= {"X-SMG-Routing-Key": session_id} if agent.trains else {}
        origin = origin or Origin(task=session_id)
        caller = await self.endpoints.connect(agent.client, agent.model or "", retrying, origin, headers, urls)
        route = Route(agent, caller, events)
        self._routes[route.secret] = route
        return route

    def open_tool_route(self, servers: Mapping[str, McpServerConfig]) -> ToolRoute:
        assert self.endpoints
        route = ToolRoute(self.endpoints.http, servers)
        self._tool_routes[route.secret] = route
        return route

    def close_route(self, route: Route | ToolRoute) -> None:
        self._routes.pop(route.secret, None)
        self._tool_routes.pop(route.secret, None)
        route.close()

    async def _new_runner(self, handler: Handler) -> web.AppRunner:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        self._resources.push_async_callback(runner.cleanup)
        return runner

    async def _origin_of(self, runner: web.AppRunner) -> str:
        async with self._opening_port:
            if runner not in self._origins:
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
                self._origins[runner] = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self._origins[runner]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.path.startswith(tool_route.PREFIX):
            secret, _, name = request.path.removeprefix(tool_route.PREFIX).partition("/")
            tools = self._tool_routes.get(secret)
            return (
                await tools.relay(name, request) if tools else refusal(404, "this address belongs to no live rollout")
            )
        if not (route := self._route_of(request)):
            return refusal(401, "this key belongs to no live rollout")
        if request.method == "POST":
            return await self._post(route, request)
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": route.model, "object": "model", "created": 0, "owned_by": "rollstream"}
            return web.json_response({"object": "list", "data": [model]})
        return refusal(404, _not_served(request))

    def _route_of(self, request: web.Request) -> Route | None:
        keys = [
            request.headers.get(name, "").rpartition(" ")[2]
            for name in ("Authorization", "x-api-key", "x-goog-api-key")
        ]
        return next(filter(None, map(self._routes.get, [*keys, request.query.get("key", "")])), None)

    async def _post(self, route: Route, request: web.Request) -> web.StreamResponse:
        if api := APIS.get(request.path):
            return await relay_call(api, route, request)
        if api := _COUNTS.get(request.path):
            return await relay_token_count(api, route, request)
        method = (match := _GEMINI_PATH.fullmatch(request.path)) and match[1]
        if method == "countTokens":
            return await relay_token_count(GEMINI, route, request)
        if method == "generateContent" or (method and request.query.get("alt") == "sse"):
            return await relay_call(GEMINI, route, request, stream=method != "generateContent")
        # A model call to a path that we do not serve counts as a failed call. Any other request only gets a 404.
        if _MODEL_CALL.search(request.path):
            route.outcome.fail(ProviderRejected(_not_served(request), 404))
        return refusal(404, _not_served(request))


def _not_served(request: web.Request) -> str:
    paths = [*APIS, f"/v1beta{GEMINI.path}", ":streamGenerateContent?alt=sse"]
    return f"the gateway serves POST {', '.join(paths)}, not {request.method} {request.path[:100]}"
