"""JSON for text that we do not control. Agents cut characters in half and print NaN, yet the result must load."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""An object's members, unparsed. Raises ValueError."""


def decode(data: bytes | str) -> Any:
    """Parse JSON, with NaN and the infinities as null. Raises ValueError."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        text = data if isinstance(data, str) else data.decode(errors="replace")
        try:
            return json.loads(text, parse_constant=lambda _: None)
        except RecursionError:
            pass
    except RecursionError:
        pass
    raise ValueError("the JSON is nested too deeply")


def encode(value: Any) -> bytes:
    """Compact UTF-8 JSON. Halves of a character are joined where they meet, and replaced where they do not."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(map_text(value, whole_characters))


def whole_characters(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dig(value: Any, *path: str) -> Any:
    """What lies at the path in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a change to every string and key of a JSON value."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value
