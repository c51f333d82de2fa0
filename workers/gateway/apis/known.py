"""The APIs that the gateway knows."""

from .base import EndpointApi
from .chat import ChatApi
from .gemini import GeminiApi
from .messages import MessagesApi
from .responses import ResponsesApi

CHAT, GEMINI = ChatApi(), GeminiApi()
ENDPOINT_APIS: dict[str, EndpointApi] = {api.setting: api for api in (CHAT, ResponsesApi(), MessagesApi())}
"""The APIs that an endpoint may speak, by the value of `client.api`."""
