"""Reads the escapes of JSON text that may be cut off, and so cannot be parsed."""

import json
import re

from ...schemas.encoding import whole_characters

_NO_ESCAPE = re.compile(r'\\(?!["/bfnrt]|u[0-9a-fA-F]{4})')
_decode = json.JSONDecoder(strict=False).decode


def unescaped(text: str) -> str:
    """Return the text with each JSON escape replaced by its character. Any other backslash stays."""
    if "\\" not in text:
        return text
    # The text is made into one JSON string, since the decoder is much quicker than a call for each escape.
    body = _NO_ESCAPE.sub(r"\\u005c", text.replace("\\\\", "\\u005c")).replace('\\"', '"').replace('"', '\\"')
    text = _decode(f'"{body}"')
    return text if text.isascii() else whole_characters(text)
