"""Makes the calls that a seat's agent would make, to see whether its model answers them."""

from typing import NamedTuple

from ...configs.agent import AgentConfig
from ...configs.registry import api_of
from ...schemas.messages import text_part
from .apis.known import CHAT, ENDPOINT_APIS
from .apis.neutral import PromptMessage, Request, Tool, assistant
from .endpoints.pool import Endpoints, Origin, Retrying
from .translation import Translation

SECONDS = 60
QUESTION = "Use the bash tool to run `echo ok`, then say what it printed."
_COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
TOOL = Tool("function", {"name": "bash", "description": "Run a shell command.", "parameters": _COMMAND})


class Probed(NamedTuple):
    api: str
    """The name of the API that the endpoint answered in."""
    called_tool: bool


async def probe_model(seat: AgentConfig, url: str, with_tool: bool) -> Probed:
    """Make a streamed call to one replica. If the model calls the tool, make a second with its result.

    Raises a Failure. No command is run. The API is the one in which the endpoint gets the seat's calls.
    """
    assert seat.client and seat.model
    api = CHAT if seat.trains else ENDPOINT_APIS.get(seat.client.api or api_of(seat.harness.id).lower(), CHAT)
    question = PromptMessage("user", [text_part(QUESTION if with_tool else "Say ok.")])
    request = Request([question], [TOOL] if with_tool else [], stream=True)
    async with Endpoints() as endpoints:
        caller = await endpoints.connect(seat.client, seat.model, Retrying(SECONDS, 0, 0), Origin(), urls=[url])
        translation = Translation(api, request, seat.model, seat.sampling.model_dump())
        answer = await translation.exchange(caller).run()
        if calls := [translation.call_for_agent(it.record(), f"call_{at}")[0] for at, it in enumerate(answer.calls)]:
            request.messages.append(PromptMessage.of(assistant(answer.text, [], calls)))
            request.messages += [PromptMessage("tool", [text_part("ok")], call_id=call.id) for call in calls]
            opaque, ids = {1: kept} if (kept := answer.opaque()) else {}, {call.id for call in calls}
            await Translation(api, request, seat.model, seat.sampling.model_dump(), opaque, ids).exchange(caller).run()
    return Probed(api.name, bool(calls))
