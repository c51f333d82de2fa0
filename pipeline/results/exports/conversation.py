"""The one conversation that stands for a trace, where a format has no branches."""

from typing import Any

from ....schemas.encoding import decode
from ....schemas.messages import ToolCall
from ....schemas.trace import WireTrace


def main_path(trace: WireTrace) -> list[int]:
    """The nodes up to the message that became the last reply, or else up to the model's last."""
    sampled = [index for index, node in enumerate(trace.nodes) if node.sampled]
    reply = trace.last_reply.strip()
    replies = [index for index in sampled if reply and str(trace.nodes[index].message.content).strip() == reply]
    return trace.path(next(reversed(replies or sampled or range(len(trace.nodes))), None))


def named_arguments(call: ToolCall) -> dict[str, Any] | None:
    """None where the model wrote anything but a JSON object."""
    try:
        arguments = decode(call.arguments)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def openai_tools(trace: WireTrace) -> list[dict[str, Any]]:
    functions = [{key: value for key, value in tool.items() if key != "type"} for tool in trace.tools]
    return [{"type": "function", "function": function} for function in functions]
