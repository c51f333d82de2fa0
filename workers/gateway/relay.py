"""Takes one model call from an agent, and chooses how it reaches the endpoint: as it is, or translated."""

from typing import Any

from aiohttp import web

from ...schemas.encoding import encode
from ...schemas.messages import ToolCall
from ..failures import Failure, LimitExceeded, ProviderRejected
from .apis.base import Api
from .apis.neutral import MALFORMED, Json, Untranslatable
from .call import Call
from .delivery import REWRITE_HEADER, Delivery, error_response
from .forwarded import Forwarded, forwarded_exchange
from .rewritten import Rewritten
from .route import Route
from .tokens import training_request
from .translation import Translation


def refusal(status: int, message: str) -> web.Response:
    """Return an error for a request of no known API, in a shape that the clients of all of them understand."""
    body = encode({"type": "error", "message": message, "error": {"message": message, "type": "rollstream_gateway"}})
    return web.Response(status=status, body=body, content_type="application/json", headers={"x-should-retry": "false"})


async def relay_call(api: Api, route: Route, request: web.Request, **from_path: Any) -> web.StreamResponse:
    """Make a model call and record it on the route. A failure is recorded, and sent to the agent as an error.

    `from_path` has the fields of the request that the API puts in the URL.
    """
    if failure := route.budget.refusal():
        return error_response(api, failure)
    offers_tools = False
    try:
        asked = route.history.decode(await request.read()) | from_path
        offers_tools = bool(asked.get("tools"))
        delivery = _delivery(api, route, asked, request)
    except (*MALFORMED, Untranslatable, LimitExceeded, web.HTTPRequestEntityTooLarge) as error:
        failure = _refused(api, route, error)
        route.outcome.fail(failure, offers_tools)
        return error_response(api, failure)
    return await delivery.run()


def _delivery(api: Api, route: Route, asked: Json, request: web.Request) -> Delivery:
    call = route.read_call(api, asked)
    if call.is_translated:
        translation = _translation(route, call)
        call.left_out, call_for_agent = translation.left_out, translation.call_for_agent
        exchange = translation.exchange(route.caller)
    else:
        call_for_agent = _with_an_id if REWRITE_HEADER in request.headers else None
        exchange = forwarded_exchange(route, call, request)
    if route.trains:
        exchange.change_body(lambda body: training_request(body, route.keeps_experts))
    if call_for_agent:
        delivery = Rewritten(route, call, exchange, request, call_for_agent)
    else:
        delivery = Forwarded(route, call, exchange, request)
    route.begin(call)
    return delivery


def _translation(route: Route, call: Call) -> Translation:
    neutral = call.api.read_options(call.request)
    neutral.messages, neutral.tools = call.conversation, call.tools
    opaque = route.opaque.find(neutral.messages)
    return Translation(call.endpoint_api, neutral, route.model, route.sampling, opaque, route.call_ids)


def _with_an_id(call: ToolCall, spare_id: str) -> tuple[ToolCall, None]:
    return call.model_copy(update={"id": call.id or spare_id}), None


def _refused(api: Api, route: Route, error: Exception) -> Failure:
    if isinstance(error, Untranslatable):
        problem = f"the gateway cannot translate {error} from {api.name} to {route.endpoint_api(api).name}"
        return ProviderRejected(f"{problem}; use an endpoint that serves the agent's own API", 400)
    return ProviderRejected(f"the gateway cannot take this request: {type(error).__name__}: {error}", 400)
