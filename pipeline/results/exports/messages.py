"""Chat JSON Lines for fine-tuning: OpenAI's `messages` and `tools`, for each trainable seat that was scored."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode
from ....schemas.messages import Message
from .conversation import main_path, openai_tools


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls or []
    ]
    return message.model_dump() | ({"tool_calls": calls} if calls else {})


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for trace in (trace for episode in episodes for trace in episode.traces if trace.ok and trace.agent.trainable):
            messages = [_message(trace.nodes[node].message) for node in main_path(trace)]
            if messages and messages[-1]["role"] == "assistant":
                tools = {"tools": openai_tools(trace)} if trace.tools else {}
                file.write(encode({"messages": messages, **tools}) + b"\n")
                count += 1
    return count
