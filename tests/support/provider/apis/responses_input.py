"""Reads a Responses request. The shapes are those of openai-python, src/openai/types/responses."""

from ..script import Call, Conversation, Message, Tool, parse_arguments
from ..state import ApiError
from .base import parts_of

CALLS = ("function_call", "custom_tool_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")


def items_of(body):
    items = body.get("input") or []
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    return [{**item, "type": item.get("type") or ("message" if "role" in item else "item_reference")} for item in items]


def read(body, items):
    conversation = Conversation(max_tokens=body.get("max_output_tokens"))
    system, tools = [body.get("instructions")], list(body.get("tools") or [])
    for item in items:
        if item["type"] == "message" and item["role"] in ("system", "developer"):
            system.append(_content(item["content"])[0])
        elif item["type"] == "additional_tools":
            tools += item["tools"]
        else:
            _add(conversation.messages, item)
    conversation.system = "\n\n".join(filter(None, system))
    conversation.tools = list(_tools(tools))
    choice = body.get("tool_choice")
    if choice not in (None, "auto", "none", "required"):
        choice = choice["name"] if choice["type"] in ("function", "custom") else choice.get("mode", choice["type"])
    conversation.tool_choice = choice
    format = (body.get("text") or {}).get("format") or {"type": "text"}
    plain = {"text": None, "json_object": {"type": "object"}}
    conversation.schema = format["schema"] if format["type"] == "json_schema" else plain[format["type"]]
    return conversation


def _content(content):
    parts = parts_of(content, "input_text")
    text = "".join(part["text"] for part in parts if part["type"] in ("input_text", "output_text", "text"))
    return text, [part.get("image_url") or part["file_id"] for part in parts if part["type"] == "input_image"]


def _add(messages, item):
    """The items of one answer become one message. The items of hosted tools are left out."""
    kind = item["type"]
    if kind in OUTPUTS:
        messages.append(Message("tool", *_content(item["output"]), call_id=item["call_id"]))
    elif kind == "message" and item["role"] == "user":
        messages.append(Message("user", *_content(item["content"])))
    elif kind == "message" and item["role"] != "assistant":
        raise ApiError(f"Invalid value: '{item['role']}' is not a role.", code="invalid_value", param="input")
    elif kind in ("message", "reasoning", *CALLS):
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        if kind == "message":
            messages[-1].text += _content(item["content"])[0]
        elif kind == "reasoning":
            messages[-1].reasoning += "".join(it["text"] for it in item.get("content") or item.get("summary") or [])
        else:
            custom = kind == "custom_tool_call"
            arguments = item["input"] if custom else parse_arguments(item["arguments"])
            messages[-1].calls.append(Call(item["name"], arguments, item.get("namespace"), item["call_id"], custom))


def _tools(tools, namespace=None):
    for tool in tools:
        if tool["type"] == "namespace":
            yield from _tools(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            custom, description = tool["type"] == "custom", tool.get("description") or ""
            yield Tool(tool["name"], tool.get("parameters"), namespace, custom, description, tool.get("strict"))
