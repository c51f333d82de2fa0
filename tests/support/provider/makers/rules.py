"""Rules that several makers have, in OpenAI's words."""

import re

from ..state import ApiError

NAME_PATTERN = "^[a-zA-Z0-9_-]+$"


def unknown_parameter(param):
    return ApiError(f"Unknown parameter: '{param}'.", code="unknown_parameter", param=param)


def unsupported_parameter(param, advice=""):
    message = f"Unsupported parameter: '{param}' is not supported with this model.{advice}"
    return ApiError(message, code="unsupported_parameter", param=param)


def check_required(value, names, where=""):
    for name in names:
        if value.get(name) is None:
            message = f"Missing required parameter: '{where}{name}'."
            raise ApiError(message, code="missing_required_parameter", param=where + name)


def check_one_of(value, allowed, param):
    if value not in allowed:
        message = f"Invalid value: '{value}'. Supported values are: {', '.join(map(repr, allowed))}."
        raise ApiError(message, code="invalid_value", param=param)


def check_length(text, limit, param):
    if not text:
        message = f"Invalid '{param}': empty string. Expected a string with minimum length 1."
        raise ApiError(message, code="empty_string", param=param)
    if len(text) > limit:
        message = (
            f"Invalid '{param}': string too long. Expected a string with maximum length {limit}, "
            f"but got a string with length {len(text)} instead."
        )
        raise ApiError(message, code="string_above_max_length", param=param)


def check_name(name, limit, param):
    check_length(name, limit, param)
    if not re.fullmatch(NAME_PATTERN, name):
        message = (
            f"Invalid '{param}': string does not match pattern. "
            f"Expected a string that matches the pattern '{NAME_PATTERN}'."
        )
        raise ApiError(message, code="invalid_value", param=param)


def check_calls_answered(messages):
    """In chat completions, the results of an assistant's calls come straight after it, one for each."""
    waiting = []
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                raise ApiError(
                    "Invalid parameter: messages with role 'tool' must be a response to a preceeding message "
                    "with 'tool_calls'.",
                    param="messages",
                )
            waiting.remove(message["tool_call_id"])
        elif waiting:
            raise ApiError(
                "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
                f"'tool_call_id'. The following tool_call_ids did not have response messages: {', '.join(waiting)}",
                param="messages",
            )
        else:
            waiting = [call["id"] for call in message.get("tool_calls") or []]


def subschemas(schema):
    """The schema, and every schema within it."""
    if isinstance(schema, dict):
        yield schema
        named = [it for key in ("properties", "$defs", "definitions") for it in (schema.get(key) or {}).values()]
        listed = [it for key in ("anyOf", "oneOf", "allOf") for it in schema.get(key) or []]
        for child in [*named, *listed, schema.get("items")]:
            yield from subschemas(child)


def schema_problem(schema, strict):
    """Why OpenAI refuses the schema, or None."""
    if schema and schema.get("type", None if strict else "object") != "object":
        return f"schema must be a JSON Schema of 'type: \"object\"', got 'type: \"{schema.get('type')}\"'."
    for part in subschemas(schema):
        if part.get("type") == "array" and "items" not in part:
            return "array schema missing items."
        if strict and part.get("type") == "object":
            if part.get("additionalProperties") is not False:
                return "'additionalProperties' is required to be supplied and to be false."
            if missing := [name for name in part.get("properties", {}) if name not in part.get("required", [])]:
                rule = "'required' is required to be supplied and to be an array including every key in properties."
                return f"{rule} Missing '{missing[0]}'."
    return None


def check_schema(schema, strict, owner, param):
    if problem := schema_problem(schema, strict):
        code = "invalid_function_parameters" if owner.startswith("function") else "invalid_json_schema"
        raise ApiError(f"Invalid schema for {owner}: {problem}", code=code, param=param)


def check_json_is_mentioned(conversation, param):
    if not any("json" in text.lower() for text in [conversation.system, *(it.text for it in conversation.messages)]):
        message = f"'messages' must contain the word 'json' in some form, to use '{param}' of type 'json_object'."
        raise ApiError(message, param="messages")


def check_choice_is_offered(conversation):
    choice = conversation.tool_choice
    if choice not in (None, "auto", "none", "required", *(tool.name for tool in conversation.tools)):
        raise ApiError(f"Tool choice '{choice}' not found in 'tools' parameter.", param="tool_choice")
