"""OpenAI's rules for the items of a Responses request. Their fields are from openai-python, types/responses."""

import itertools

from ..apis.responses_input import CALLS, OUTPUTS
from ..state import ApiError
from . import rules

REQUIRED = {
    "message": ["role", "content"],
    "reasoning": ["summary"],
    "function_call": ["call_id", "name", "arguments"],
    "custom_tool_call": ["call_id", "name", "input"],
    "function_call_output": ["call_id", "output"],
    "custom_tool_call_output": ["call_id", "output"],
}
ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
# The service refuses every unknown field, but knows some that its SDK omits. So only other APIs' fields are listed.
FOREIGN_FIELDS = """
    cache_control extra_content is_error reasoning reasoning_content reasoning_details signature thought_signature
    tool_call_id tool_calls
"""
INPUT_PARTS = ("input_text", "input_image", "input_file")
MAX_ID_LENGTH = 64
MAX_NAME_LENGTH = 128


def check_item(item, where):
    kind = item["type"]
    rules.check_required(item, REQUIRED.get(kind, []), f"{where}.")
    _check_no_foreign_field(item, where)
    for name in ("id", "call_id"):
        if item.get(name) is not None:
            rules.check_length(item[name], MAX_ID_LENGTH, f"{where}.{name}")
    if item.get("id") and not item["id"].startswith(prefix := ID_PREFIXES.get(kind, "")):
        message = f"Invalid '{where}.id': '{item['id']}'. Expected an ID that begins with '{prefix}'."
        raise ApiError(message, code="invalid_value", param=f"{where}.id")
    if kind in CALLS:
        rules.check_name(item["name"], MAX_NAME_LENGTH, f"{where}.name")
    if kind == "reasoning" and item.get("content"):
        message = f"Invalid '{where}.content': array too long. Expected an array with maximum length 0."
        raise ApiError(message, code="array_above_max_length", param=f"{where}.content")
    field = "output" if kind in OUTPUTS else "content"
    if kind in ("message", *OUTPUTS) and not isinstance(item[field], str):
        allowed = ("output_text", "refusal") if item.get("role") == "assistant" else INPUT_PARTS
        for index, part in enumerate(item[field]):
            at = f"{where}.{field}[{index}]"
            rules.check_one_of(part["type"], allowed, f"{at}.type")
            _check_no_foreign_field(part, at)
            if not isinstance(part.get("image_url") or "", str):
                message = f"Invalid type for '{at}.image_url': expected an image URL, but got an object instead."
                raise ApiError(message, code="invalid_type", param=f"{at}.image_url")


def _check_no_foreign_field(value, where):
    for name in FOREIGN_FIELDS.split():
        if name in value:
            raise rules.unknown_parameter(f"{where}.{name}")


def check_order(items, stored):
    """`stored` has the items of each stored response. The service knows which item followed a reasoning item there."""
    ids = [item["id"] for item in items if item.get("id")]
    for item_id in ids:
        if ids.count(item_id) > 1:
            raise ApiError(f"Duplicate item found with id {item_id}.", param="input")
    _check_calls(items)
    pairs = (pair for response in stored for pair in itertools.pairwise(response))
    followers = {first.get("id"): second.get("id") for first, second in pairs if first["type"] == "reasoning"}
    for item, following in itertools.pairwise([*items, {"type": None}]):
        if item["type"] == "reasoning":
            is_the_models = following["type"] not in (None, *OUTPUTS) and following.get("role") in (None, "assistant")
            expected = followers.get(item.get("id")) if not item.get("encrypted_content") else None
            if not is_the_models or expected not in (None, following.get("id")):
                message = (
                    f"Item '{item.get('id')}' of type 'reasoning' was provided without its required following item."
                )
                raise ApiError(message, param="input")
    for reasoning_id, follower_id in followers.items():
        if reasoning_id and follower_id in ids and reasoning_id not in ids:
            message = f"Item '{follower_id}' was provided without its required 'reasoning' item: '{reasoning_id}'."
            raise ApiError(message, param="input")


def _check_calls(items):
    made, answered = {}, set()
    for item in items:
        if item["type"] in CALLS:
            made[item["call_id"]] = item["type"]
        elif item["type"] in OUTPUTS:
            if item["call_id"] not in made:
                message = f"No tool call found for {item['type'].replace('_', ' ')} with call_id {item['call_id']}."
                raise ApiError(message, param="input")
            answered.add(item["call_id"])
    for call_id, kind in made.items():
        if call_id not in answered:
            raise ApiError(f"No tool output found for {kind.replace('_', ' ')} {call_id}.", param="input")
