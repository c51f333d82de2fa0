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
    if not os.environ.get(name):
        raise NotInstalled(f"the environment variable {name}, named in {named_in}, is not set; export it")
    return os.environ[name]


def read_key(name: str | None) -> str | None:
    # A key that was read from a file often brings its newline along.
    return read_variable(name, "api_key_var").strip() if name else None


def head(text: str, size: int) -> str:
    """The start of a text, without a word that was cut in half: half a secret would escape redaction."""
    return text if len(text) <= size else re.sub(r"(?<!\S)\S{1,300}\Z", "", text[:size])


def tail(text: str, size: int) -> str:
    """The same for the end of a text."""
    return text if len(text) <= size else re.sub(r"\A\S{1,300}(?!\S)", "", text[-size:])


class Redactor:
    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self._secrets: list[str] = []
        self._encoded: list[bytes] = []
        self._passing: set[bytes] = set()
        self.add(secrets)

    def add(self, secrets: Iterable[str | None]) -> None:
        found = {bare for secret in secrets if len(bare := (secret or "").strip()) >= MIN_SECRET_CHARACTERS}
        self._secrets = sorted({*self._secrets, *found}, key=len, reverse=True)
        self._encoded = [encode(secret)[1:-1] for secret in self._secrets]

    def add_passing(self, secret: str) -> None:
        """One that is worth nothing once the rollout is over."""
        self._passing.add(encode(secret)[1:-1])
        self.add([secret])

    def finds_lasting(self, json: bytes) -> bool:
        return any(secret in json for secret in self._encoded if secret not in self._passing)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text

    def base64(self, text: str) -> str:
        data = base64.b64decode(text).decode(errors="surrogateescape")
        return base64.b64encode(self.text(data).encode(errors="surrogateescape")).decode()

    def finds(self, json: bytes) -> bool:
        return any(secret in json for secret in self._encoded)

    def encode(self, value: Any) -> bytes:
        """JSON without the secrets."""
        json = encode(value)
        return encode(map_text(value, self.text)) if self.finds(json) else json

    def passable(self, data: bytes) -> tuple[bytes, bytes]:
        """Of a stream's bytes: what may go on, without the secrets, and what must wait for more."""
        text = self.text(data.decode("latin-1"))
        cut = len(text) - self.unfinished(text)
        return text[:cut].encode("latin-1"), text[cut:].encode("latin-1")

    def unfinished(self, text: str) -> int:
        """How many characters at the end of a streamed text could be the start of a secret."""
        longest = 0
        for secret in self._secrets:
            start = text.find(secret[0], max(0, len(text) - len(secret) + 1))
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[0], start + 1)
            longest = max(longest, len(text) - start if start >= 0 else 0)
        return longest
