"""What a provider knows of one call, and what it keeps between calls."""

import base64
import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from .script import Call, Conversation
from .usage import PromptCache, Usage


@dataclass(eq=False)
class ApiError(Exception):
    message: str
    status: int = 400
    code: str | None = None
    param: str | None = None
    type: str | None = None


@dataclass
class Request:
    api: str | None
    """One of "chat", "responses", "messages" and "count_tokens", or None for another path."""
    path: str
    headers: Mapping[str, str]
    """Names match in any case."""
    query: dict
    body: dict | None
    conversation: Conversation | None = None
    """None if the request was refused."""


@dataclass
class Answer:
    """A script's reply, with the ids and the usage that the provider gave it."""

    id: str
    text: str
    calls: list[Call]
    reasoning: str
    ending: str | None
    redacted: bool
    usage: Usage


@dataclass
class Memory:
    cache: PromptCache = field(default_factory=PromptCache)
    answers: dict[str, Answer] = field(default_factory=dict)
    """Each answer under the ids of its calls, or under its text if it has none."""
    responses: dict[str, list] = field(default_factory=dict)
    """The input and output items of each stored response."""
    signatures: set[str] = field(default_factory=set)
    losses: list[str] = field(default_factory=list)
    secret: bytes = field(default_factory=secrets.token_bytes)

    def sign(self, *parts):
        """Base64 that only this provider can make. It holds "+", "/" and "=", as real signatures do."""
        digest = hmac.digest(self.secret, ascii(parts).encode(), "sha512")
        signature = base64.b64encode(b"\x12\x0f\xbf" + digest).decode()
        self.signatures.add(signature)
        return signature

    def keep(self, answer):
        self.answers.update(dict.fromkeys([call.id for call in answer.calls] or [answer.text], answer))

    def origin_of(self, message):
        """The answer that an assistant's message repeats, if this provider gave it."""
        return self.answers.get(message.calls[0].id if message.calls else message.text)


def new_id(prefix, length=24):
    return prefix + secrets.token_hex(length)[:length]
