"""Answers an agent's request to count tokens.

It is not recorded, because it samples nothing. Its failure does not fail the turn, because agents work without it.
"""

import contextlib

from aiohttp import web

from ...schemas.encoding import decode, encode
from ..failures import Failure, ProviderRejected
from .apis.base import Api, EndpointApi
from .apis.neutral import MALFORMED, Json, Request, Untranslatable
from .delivery import error_response
from .route import Route
from .translation import Translation

BYTES_A_TOKEN = 4
TOKENS_A_PICTURE = 1500


def estimate(request: Request) -> int:
    texts = [tool.fields for tool in request.tools]
    texts += [[it.text, it.reasoning, *(call.arguments for call in it.calls)] for it in request.messages]
    pictures = sum(len(message.pictures) for message in request.messages)
    return -(-len(encode(texts)) // BYTES_A_TOKEN) + pictures * TOKENS_A_PICTURE


async def relay_token_count(api: Api, route: Route, request: web.Request) -> web.Response:
    """Ask the endpoint for the count. If it speaks another API and cannot count, estimate."""
    endpoint_api = route.endpoint_api(api)
    try:
        asked = decode(await request.read())
        if endpoint_api is api:
            body = await _ask(endpoint_api, route, asked | {"model": route.model}, request)
            return web.Response(body=body, content_type="application/json")
        # Gemini's API also takes the request inside this key.
        asked = asked.get("generateContentRequest") or asked
        neutral = Request(api.read_messages(asked), api.read_tools(asked))
        count = await _translated_count(endpoint_api, route, neutral, request)
        return web.json_response(api.write_token_count(estimate(neutral) if count is None else count))
    except MALFORMED as error:
        return error_response(api, ProviderRejected(f"the gateway cannot count this request: {error!r}"))
    except Failure as failure:
        return error_response(api, failure, failure.body)


async def _translated_count(api: EndpointApi, route: Route, neutral: Request, request: web.Request) -> int | None:
    if api.count_path:
        with contextlib.suppress(Failure, Untranslatable, *MALFORMED):
            body = Translation(api, neutral, route.model, {}).body
            counted = {key: body[key] for key in api.count_fields if key in body}
            return int(decode(await _ask(api, route, counted, request))["input_tokens"])
    return None


async def _ask(api: EndpointApi, route: Route, body: Json, request: web.Request) -> bytes:
    assert api.count_path
    headers = api.upstream_headers(request.headers, route.provider.key)
    return await route.provider.fetch(api.count_path, encode(body), headers)
