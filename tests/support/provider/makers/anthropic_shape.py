"""The shape that Anthropic requires of a request for any model. Fields are from anthropic-sdk-python's types."""

import itertools
import json
import re

from ..apis.base import parts_of
from ..state import ApiError
from .rules import subschemas

COUNT_FIELDS = "cache_control messages model output_config speed system thinking tool_choice tools"
# The SDK has dropped the last three, which older models still take.
FIELDS = f"""{COUNT_FIELDS} container diagnostics inference_geo max_tokens metadata service_tier stop_sequences stream
    temperature top_k top_p"""
TOOL_FIELDS = """allowed_callers cache_control defer_loading description eager_input_streaming input_examples
    input_schema name strict type"""
# For each block, the fields that it needs, and those that it may have.
BLOCKS = {
    "text": ("text", "cache_control citations"),
    "image": ("source", "cache_control transformations"),
    "thinking": ("thinking signature", ""),
    "redacted_thinking": ("data", ""),
    "tool_use": ("id name input", "cache_control caller toolset_name"),
    "tool_result": ("tool_use_id", "cache_control content is_error status toolset_name"),
}
OTHER_BLOCKS = re.compile("document|search_result|container_upload|tool_reference|browser_state|.+_tool_(use|result)")
ROLES = {"image": "user", "tool_result": "user", "tool_use": "assistant", "thinking": "assistant"}
MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
ID_PATTERN, NAME_PATTERN = "^[a-zA-Z0-9_-]+$", "^[a-zA-Z0-9_-]{1,128}$"
MAX_CACHE_MARKS = 4


def check(request, takes_system_role):
    body = request.body
    # Betas add fields and blocks, some of which no public source lists. So with that header, unknown ones pass.
    shape = _Shape(is_beta="anthropic-beta" in request.headers)
    shape.fields(body, "", "messages", COUNT_FIELDS if request.api == "count_tokens" else FIELDS)
    shape.fields(body.get("metadata") or {}, "metadata.", "", "user_id")
    shape.output_config(body.get("output_config") or {})
    for name in ("system", "tools", "tool_choice", "stop_sequences", "max_tokens", "temperature"):
        if name in body and body[name] is None:
            raise ApiError(f"{name}: Input should not be null")
    if not isinstance(body.get("system", ""), str):
        shape.blocks(body["system"], "system", "system")
    shape.tools(body.get("tools", []), body.get("tool_choice"))
    for index, message in enumerate(body["messages"]):
        shape.fields(message, f"messages.{index}.", "role content", "")
        if not message["content"] and (message["role"], index) != ("assistant", len(body["messages"]) - 1):
            rule = "all messages must have non-empty content except for the optional final assistant message"
            raise ApiError(f"messages.{index}: {rule}")
        if message["content"]:
            shape.blocks(parts_of(message["content"]), f"messages.{index}.content", message["role"])
    _check_system_messages([message["role"] for message in body["messages"]], takes_system_role)
    _check_results(body["messages"])
    if (marks := cache_marks(body)) > MAX_CACHE_MARKS:
        raise ApiError(f"A maximum of {MAX_CACHE_MARKS} blocks with cache_control may be provided. Found {marks}.")


class _Shape:
    def __init__(self, is_beta):
        self.is_beta = is_beta

    def fields(self, value, where, required, optional):
        for name in required.split():
            if value.get(name) is None:
                raise ApiError(f"{where}{name}: Field required")
        for name in value:
            if name not in f"{required} {optional}".split() and not self.is_beta:
                raise ApiError(f"{where}{name}: Extra inputs are not permitted")

    def output_config(self, config):
        self.fields(config, "output_config.", "", "effort format")
        if config.get("effort") not in (None, "low", "medium", "high", "xhigh", "max"):
            raise ApiError("output_config.effort: Input should be 'low', 'medium', 'high', 'xhigh' or 'max'")
        if config.get("format"):
            self.fields(config["format"], "output_config.format.", "type schema", "")
            _check_closed(config["format"]["schema"], "output_config.format.schema")

    def tools(self, tools, choice):
        names = [tool.get("name") for tool in tools]
        for index, tool in enumerate(tools):
            where = f"tools.{index}.custom."
            if tool.get("type") == "function":
                raise ApiError(f"tools.{index}: Input tag 'function' does not match any of the expected tags")
            if tool.get("type") not in (None, "custom"):
                continue
            self.fields(tool, where, "name input_schema", TOOL_FIELDS)
            _check_pattern(tool["name"], NAME_PATTERN, f"{where}name")
            if not isinstance(tool.get("description", ""), str):
                raise ApiError(f"{where}description: Input should be a valid string")
            if tool["input_schema"].get("type") != "object":
                raise ApiError(f"{where}input_schema.type: Input should be 'object'")
            if tool["input_schema"].keys() & {"oneOf", "allOf", "anyOf"}:
                rule = "input_schema does not support oneOf, allOf, or anyOf at the top level"
                raise ApiError(f"{where}input_schema: {rule}")
            if tool.get("strict"):
                _check_closed(tool["input_schema"], f"{where}input_schema")
        if len(set(names)) < len(names):
            raise ApiError("tools: Tool names must be unique.")
        if choice is not None:
            kind = choice["type"]
            optional = "" if kind == "none" else "disable_parallel_tool_use"
            self.fields(choice, f"tool_choice.{kind}.", "type name" if kind == "tool" else "type", optional)
            if kind == "tool" and choice["name"] not in names:
                raise ApiError(f"Tool '{choice['name']}' not found in provided tools")
            if kind == "any" and not tools:
                raise ApiError("tool_choice.any may only be specified while providing tools")

    def blocks(self, blocks, where, role):
        for index, block in enumerate(blocks):
            kind, at = block["type"], f"{where}.{index}"
            if kind not in BLOCKS:
                if not (self.is_beta or OTHER_BLOCKS.fullmatch(kind) or kind == "server_tool_use"):
                    raise ApiError(f"{at}: Input tag '{kind}' does not match any of the expected tags")
                continue
            self.fields(block, f"{at}.{kind}.", f"type {BLOCKS[kind][0]}", BLOCKS[kind][1])
            if ROLES.get(kind, role) != role:
                raise ApiError(f"{at}: `{kind}` blocks can only be in `{ROLES[kind]}` messages")
            if kind == "text" and not block["text"].strip():
                rule = "contain non-whitespace text" if block["text"] else "be non-empty"
                raise ApiError(f"{at}: text content blocks must {rule}")
            if kind == "image" and block["source"].get("media_type", "image/png") not in MEDIA_TYPES:
                raise ApiError(f"{at}.image.source.base64.media_type: Input should be one of {MEDIA_TYPES}")
            if kind == "tool_use":
                _check_pattern(block["id"], ID_PATTERN, f"{at}.tool_use.id")
                if not isinstance(block["input"], dict):
                    raise ApiError(f"{at}.tool_use.input: Input should be a valid dictionary")
            if kind == "tool_result" and block.get("is_error") and not block.get("content"):
                raise ApiError(f"{at}.tool_result: content cannot be empty if `is_error` is true")
            if kind == "tool_result" and isinstance(block.get("content"), list):
                self.blocks(block["content"], f"{at}.tool_result.content", role)


def _check_pattern(text, pattern, where):
    if not re.fullmatch(pattern, text):
        raise ApiError(f"{where}: String should match pattern '{pattern}'")


def _check_closed(schema, where):
    for part in subschemas(schema):
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            raise ApiError(f"{where}: For 'object' type, 'additionalProperties' must be explicitly set to false")


def _check_system_messages(roles, is_allowed):
    for index in (index for index, role in enumerate(roles) if role == "system"):
        if not is_allowed:
            raise ApiError('messages: Unexpected role "system". Use the top-level `system` parameter.')
        if index == 0 or roles[index - 1] == "assistant":
            raise ApiError(f"messages.{index}: role 'system' must follow a 'user' message")
        if roles[index + 1 : index + 2] == ["user"]:
            raise ApiError(f"messages.{index}: role 'system' must precede an 'assistant' message or end the array")


def _check_results(messages):
    """Neighbours with one role are one turn. The results of a turn's calls open the next turn."""
    waiting, seen = [], set()
    for _, group in itertools.groupby(enumerate(messages), key=lambda pair: pair[1]["role"]):
        turn = list(group)
        where, blocks = f"messages.{turn[0][0]}", [it for _, message in turn for it in parts_of(message["content"])]
        for place, block in enumerate(blocks):
            if block["type"] == "tool_result":
                if block["tool_use_id"] not in waiting:
                    found = f"unexpected `tool_use_id` found in `tool_result` blocks: {block['tool_use_id']}"
                    raise ApiError(f"{where}.content.{place}: {found}.")
                waiting.remove(block["tool_use_id"])
            elif waiting:
                break
        if waiting:
            found = "`tool_use` ids were found without `tool_result` blocks immediately after"
            raise ApiError(f"{where}: {found}: {', '.join(waiting)}.")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if len(seen | set(waiting)) < len(seen) + len(waiting):
            raise ApiError(f"{where}: `tool_use` ids must be unique")
        seen.update(waiting)


def cache_marks(body):
    blocks = [block for message in body["messages"] for block in parts_of(message["content"])]
    inner = [it for block in blocks if block["type"] == "tool_result" for it in parts_of(block.get("content"))]
    holders = [body, *body.get("tools", []), *parts_of(body.get("system")), *blocks, *inner]
    return sum(bool(holder.get("cache_control")) for holder in holders)


def prefix_of(body, earlier):
    """All that precedes a thinking block, in a form that is the same wherever the cache marks are."""

    def plain(blocks):
        kept = [block for block in blocks if block.get("type") not in ("thinking", "redacted_thinking")]
        kept = [it | {"content": plain(parts_of(it["content"]))} if "content" in it else it for it in kept]
        return [{name: value for name, value in it.items() if name != "cache_control"} for it in kept]

    return json.dumps(
        [plain(parts_of(body.get("system"))), plain(body.get("tools", [])), plain(earlier)], sort_keys=True
    )
