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
    """Returns the name of the API: the one that a preset speaks, and else chat completions. Raises a Failure."""
    assert seat.client
    api = {"Responses": ResponsesApi, "Messages": MessagesApi}.get(api_of(seat.harness.id), ChatApi)()
    asked = {"model": seat.model, "input" if isinstance(api, ResponsesApi) else "messages": QUESTION}
    # Some of OpenAI's models refuse `max_tokens`, and the Messages API requires it.
    asked |= {"max_tokens": 16} if isinstance(api, MessagesApi) else {}
    body = encode(api.with_sampling(asked, seat.sampling.model_dump()))
    async with new_http_session() as http:
        provider = Provider(http, seat.client.base_url, read_key(seat.client.api_key_var), SECONDS, retries=0)
        async with provider.post(api.path, body, headers=api.upstream_headers({}, provider.key)) as response:
            api.answer_type(asked).add_body(provider.without_key(await provider.read(response)))
    return api.name
