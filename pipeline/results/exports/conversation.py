"""Helpers shared by the exports, including choosing one branch of a trace for formats that cannot hold a tree."""

from typing import Any

from ....schemas.encoding import decode
from ....schemas.messages import ToolCall
from ....schemas.trace import WireTrace


def main_path(trace: WireTrace) -> list[int]:
    """Return the nodes of the main branch: the path to the message that became the last reply.

    If no message matches that reply, the path ends at the model's last message, or failing that at the last node.
    """
    sampled = [index for index, node in enumerate(trace.nodes) if node.sampled]
    reply = trace.last_reply.strip()
    replies = [index for index in sampled if reply and str(trace.nodes[index].message.content).strip() == reply]
    return trace.path(next(reversed(replies or sampled or range(len(trace.nodes))), None))


def named_arguments(call: ToolCall) -> dict[str, Any] | None:
    """Return the call's arguments as a dict, or None if the model did not write a JSON object."""
    try:
        arguments = decode(call.arguments)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def openai_tools(trace: WireTrace) -> list[dict[str, Any]]:
    functions = [{key: value for key, value in tool.items() if key != "type"} for tool in trace.tools]
    return [{"type": "function", "function": function} for function in functions]
