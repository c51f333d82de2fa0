"""The gateway's HTTP server. One server handles all of a worker's rollouts, and finds each route by its secret."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Self

from aiohttp import web

from ...configs.agent import SCRIPTED_URL, AgentConfig
from ...configs.run import GatewayConfig
from ...configs.taskset import McpServerConfig
from ..failures import ProviderRejected
from ..recording import Events
from ..redaction import read_key
from . import scripted, tool_route
from .apis.chat import ChatApi
from .apis.messages import MessagesApi
from .apis.responses import ResponsesApi
from .provider import MAX_BODY_BYTES, Provider, new_http_session
from .relay import COUNT_TOKENS_PATH, refusal, relay_call, relay_token_count
from .route import Route
from .tool_route import ToolRoute

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

APIS = {f"/v1{api.path}": api for api in (ChatApi(), ResponsesApi(), MessagesApi())}


async def _scripted_model(request: web.Request) -> web.Response:
    api = APIS.get(f"/v1{request.path}")
    return await scripted.answer(api, request) if api else refusal(404, "the scripted model does not count tokens")


class Gateway:
    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}
        self._tool_routes: dict[str, ToolRoute] = {}
        self._resources = contextlib.AsyncExitStack()
        self._origins: dict[web.AppRunner, str] = {}
        self._opening_port = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._http = await self._resources.enter_async_context(new_http_session())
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

    async def open_route(self, agent: AgentConfig, config: GatewayConfig, events: Events, session_id: str) -> Route:
        assert agent.client
        base_url = agent.client.base_url
        if base_url == SCRIPTED_URL:
            base_url = await self._origin_of(self._scripted)
        key = read_key(agent.client.api_key_var)
        provider = Provider(self._http, base_url, key, config.timeout, config.retries, {"X-Session-ID": session_id})
        route = Route(agent, provider, events)
        self._routes[route.secret] = route
        return route

    def open_tool_route(self, servers: Mapping[str, McpServerConfig]) -> ToolRoute:
        route = ToolRoute(self._http, servers)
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
        keys = request.headers.get("x-api-key", ""), request.headers.get("Authorization", "").rpartition(" ")[2]
        if not (route := self._routes.get(keys[0]) or self._routes.get(keys[1])):
            return refusal(401, "this key belongs to no live rollout")
        if request.method == "POST" and (api := APIS.get(request.path)):
            return await relay_call(api, route, request)
        if (request.method, request.path) == ("POST", f"/v1{COUNT_TOKENS_PATH}"):
            return await relay_token_count(route, request)
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": route.model, "object": "model", "created": 0, "owned_by": "rollstream"}
            return web.json_response({"object": "list", "data": [model]})
        message = f"the gateway serves POST {', '.join(APIS)}, not {request.method} {request.path[:100]}"
        # A model call to a path that we do not serve counts as a failed call. Any other unknown request only gets a
        # 404.
        if request.method == "POST" and request.path.rstrip("/").endswith(
            ("/messages", "/responses", "/completions", "/compact")
        ):
            route.outcome.fail(ProviderRejected(message, 404))
        return refusal(404, message)
