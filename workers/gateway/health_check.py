"""The smallest model call, which shows whether an endpoint is failing everyone or only one task."""

from ...schemas.messages import text_part
from .apis.base import EndpointApi
from .apis.neutral import PromptMessage, Request
from .endpoints.caller import Caller
from .translation import Translation

QUESTION = "Say ok."
MAX_TOKENS = 16
"""The least that OpenAI's Responses API accepts."""


async def check_health(caller: Caller, api: EndpointApi) -> None:
    """Raises a Failure unless the endpoint answers."""
    request = Request([PromptMessage("user", [text_part(QUESTION)])])
    await Translation(api, request, caller.model, {"max_tokens": MAX_TOKENS}).exchange(caller).run()
