"""The smallest model call, which shows whether an endpoint is failing everyone or only one task."""

import secrets

from ...schemas.messages import text_part
from .apis.base import EndpointApi
from .apis.neutral import PromptMessage, Request
from .endpoints.caller import Caller
from .translation import Translation

MAX_TOKENS = 16
"""The least that OpenAI's Responses API accepts."""


async def check_health(caller: Caller, api: EndpointApi) -> None:
    """Raises a Failure unless the endpoint answers."""
    # No two checks are alike, so that a proxy cannot answer one from its cache.
    request = Request([PromptMessage("user", [text_part(f"Say ok. ({secrets.token_hex(4)})")])])
    await Translation(api, request, caller.model, {"max_tokens": MAX_TOKENS}).exchange(caller).run()
