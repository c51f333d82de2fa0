"""JSON encoding and decoding for text that we do not control.

Agents emit NaN and unpaired UTF-16 surrogates (half of a character), and the JSON that we write must still load.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""Split a JSON object into its members, leaving their values unparsed. Raises ValueError."""


def decode(data: bytes | str) -> Any:
    """Parse JSON, reading NaN and the infinities as None. Raises ValueError."""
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


def parse_object(data: bytes | str) -> dict[str, Any] | None:
    """Return the JSON object in the data, or None if the data is anything else."""
    try:
        value = decode(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def encode(value: Any) -> bytes:
    """Return compact UTF-8 JSON. Surrogate pairs are joined, and unpaired surrogates are replaced."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(map_text(value, whole_characters))


def whole_characters(text: str) -> str:
    """Join surrogate pairs into characters, and replace unpaired surrogates with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dig(value: Any, *path: str) -> Any:
    """Return the value at that path of keys in nested dicts, or None if there is none."""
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
