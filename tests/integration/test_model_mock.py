"""The mock model's answers are what the makers' SDKs expect, field for field."""

import json

import pytest
from pydantic import TypeAdapter

from rollstream.schemas.messages import Message, ToolCall, Usage

from ..support.model import render

CALLS = [ToolCall(id=f"call_{name}", name=name, arguments='{"command": "ls"}') for name in ("bash", "tools.find")]
SAID = Message(role="assistant", content="Looking.", reasoning_content="hm", tool_calls=CALLS)
USAGE = Usage(prompt_tokens=4, completion_tokens=5, cached_input_tokens=6)


@pytest.mark.parametrize("path", ["/chat/completions", "/responses", "/messages"])
def test_bodies_and_events_are_valid_for_the_makers_types(path):
    from anthropic.types import Message as AnthropicMessage
    from anthropic.types import RawMessageStreamEvent
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response, ResponseStreamEvent

    body_type, event_type = {
        "/chat/completions": (ChatCompletion, ChatCompletionChunk),
        "/responses": (Response, ResponseStreamEvent),
        "/messages": (AnthropicMessage, RawMessageStreamEvent),
    }[path]
    body = body_type.model_validate_json(render(path, {"model": "m"}, SAID, USAGE))
    assert "Looking." in body.to_json()
    stream = render(path, {"model": "m", "stream": True, "stream_options": {"include_usage": True}}, SAID, USAGE)
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    # Anthropic's client drops pings before it builds its types.
    assert TypeAdapter(list[event_type]).validate_python([event for event in events if event.get("type") != "ping"])
