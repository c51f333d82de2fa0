"""One small call, to see whether a seat's model answers."""

from ...configs.agent import AgentConfig
from ...configs.registry import api_of
from ...schemas.encoding import encode
from ..redaction import read_key
from .apis.chat import ChatApi
from .apis.messages import MessagesApi
from .apis.responses import ResponsesApi
from .provider import Provider, new_http_session

SECONDS = 60
QUESTION = [{"role": "user", "content": "Say ok."}]


async def probe_model(seat: AgentConfig) -> str:
    """Call the seat's model once, and return the name of the API used. Raises a Failure if the call fails.

    It uses the API that the seat's preset speaks, or chat completions for any other harness.
    """
    assert seat.client
    api = {"Responses": ResponsesApi, "Messages": MessagesApi}.get(api_of(seat.harness.id), ChatApi)()
    request = {"model": seat.model, "input" if isinstance(api, ResponsesApi) else "messages": QUESTION}
    # Some of OpenAI's models refuse `max_tokens`, and the Messages API requires it.
    request |= {"max_tokens": 16} if isinstance(api, MessagesApi) else {}
    body = encode(api.with_sampling(request, seat.sampling.model_dump()))
    async with new_http_session() as http:
        provider = Provider(http, seat.client.base_url, read_key(seat.client.api_key_var), SECONDS, retries=0)
        async with provider.post(api.path, body, headers=api.upstream_headers({}, provider.key)) as response:
            api.answer_type(request).add_body(provider.without_key(await provider.read(response)))
    return api.name
