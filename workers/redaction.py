"""Keeps secrets out of what is recorded."""

import base64
import os
import re
from collections.abc import Iterable
from typing import Any

from ..schemas.encoding import encode, map_text
from .failures import NotInstalled

REDACTED = "[redacted]"
# Shorter values, such as "1" or a dummy key, would match ordinary text and change scores.
MIN_SECRET_CHARACTERS = 8


def read_variable(name: str, named_in: str) -> str:
    """Return an environment variable that the config key `named_in` names. Raises NotInstalled if unset or empty."""
    if not os.environ.get(name):
        raise NotInstalled(f"the environment variable {name}, named in {named_in}, is not set; export it")
    return os.environ[name]


def read_key(name: str | None) -> str | None:
    """Return the API key in the environment variable `name`, or None if the config names no variable."""
    # A key that was read from a file often ends with a newline.
    return read_variable(name, "api_key_var").strip() if name else None


def head(text: str, size: int) -> str:
    """Return at most the first `size` characters of a text.

    The last word of a shortened text is dropped. It could be half of a secret, which redaction would not recognise.
    """
    return text if len(text) <= size else re.sub(r"(?<!\S)\S{1,300}\Z", "", text[:size])


def tail(text: str, size: int) -> str:
    """Return at most the last `size` characters of a text. Like `head`, drop a word that may be half of a secret."""
    return text if len(text) <= size else re.sub(r"\A\S{1,300}(?!\S)", "", text[-size:])


class Redactor:
    """Finds known secrets in text and JSON, and replaces them with REDACTED."""

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self._secrets: list[str] = []
        self._encoded: list[bytes] = []
        self._short_lived: set[bytes] = set()
        self.add(secrets)

    def add(self, secrets: Iterable[str | None]) -> None:
        found = {bare for secret in secrets if len(bare := (secret or "").strip()) >= MIN_SECRET_CHARACTERS}
        # A tool call's arguments are JSON inside a string, where a secret with a quote or a backslash is escaped.
        found |= {encode(secret)[1:-1].decode() for secret in found}
        self._secrets = sorted({*self._secrets, *found}, key=len, reverse=True)
        self._encoded = [encode(secret)[1:-1] for secret in self._secrets]

    def add_short_lived(self, secret: str) -> None:
        """Add a secret that stops working when the rollout ends, such as its key for the gateway."""
        self._short_lived.add(encode(secret)[1:-1])
        self.add([secret])

    def finds_long_lived(self, json: bytes) -> bool:
        """Return whether the JSON contains a secret that still works after the rollout has ended."""
        return any(secret in json for secret in self._encoded if secret not in self._short_lived)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text

    def base64(self, text: str) -> str:
        """Redact the data that a base64 text encodes, and return it encoded again."""
        data = base64.b64decode(text).decode(errors="surrogateescape")
        return base64.b64encode(self.text(data).encode(errors="surrogateescape")).decode()

    def finds(self, json: bytes) -> bool:
        return any(secret in json for secret in self._encoded)

    def encode(self, value: Any) -> bytes:
        """Return the value as JSON, with the secrets redacted."""
        json = encode(value)
        return encode(map_text(value, self.text)) if self.finds(json) else json

    def redact_stream(self, data: bytes) -> tuple[bytes, bytes]:
        """Redact part of a stream. Return the bytes that are safe to send, and the bytes to hold back.

        The held bytes could be the start of a secret. Pass them in again in front of the next chunk.
        """
        text = self.text(data.decode("latin-1"))
        cut = len(text) - self.partial_secret_length(text)
        return text[:cut].encode("latin-1"), text[cut:].encode("latin-1")

    def partial_secret_length(self, text: str) -> int:
        """Return how many characters at the end of a streamed text could be the start of a secret."""
        longest = 0
        for secret in self._secrets:
            start = text.find(secret[0], max(0, len(text) - len(secret) + 1))
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[0], start + 1)
            longest = max(longest, len(text) - start if start >= 0 else 0)
        return longest
