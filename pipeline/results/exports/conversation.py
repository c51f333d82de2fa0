"""Helpers shared by the exports, including choosing one branch of a trace for formats that cannot hold a tree."""

from typing import Any

from ....schemas.encoding import decode
from ....schemas.messages import ToolCall
from ....schemas.trace import WireTrace
from ..exchanges import Exchange, exchanges_of, is_reply


def main_path(trace: WireTrace, exchanges: list[Exchange] | None = None) -> list[int]:
    """Return the nodes of the main branch: the path to the message that became the last reply.

    If no message is that reply, the path ends at the model's last message outside side calls, such as one for a title.
    A caller that already has the trace's `exchanges` passes them.
    """
    exchanges = [it for it in exchanges or exchanges_of(trace) if not it.is_title]
    replies = [it for it in exchanges if it.turn >= len(trace.turns) - 1 and is_reply(trace, it)]
    main = [it for it in exchanges if it.is_main]
    ends = replies or [it for it in main if it.answer is not None] or main or exchanges
    return trace.path(ends[-1].end) if ends else []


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
