"""Parses a route's requests. Each request mostly repeats the previous one, so only the new part is parsed."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec

from ...schemas.encoding import decode, encode, split_object
from ...schemas.messages import Message
from .apis.base import Api
from .apis.neutral import Json, PromptMessage


def common_length(old: list[Any], new: Sequence[Any]) -> int:
    """Return the length of the common prefix of two lists."""
    # Try the usual case first. It is fast, because list comparison skips items that are the same object.
    if new[: len(old)] == old:
        return len(old)
    return next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(new))


class History:
    def __init__(self) -> None:
        self._fields: dict[str, tuple[bytes, Any]] = {}
        """Each top-level field of the latest request, as raw JSON and as its parsed value."""
        self._api: Api | None = None
        self.pieces: list[Any] = []
        """The latest request's prompt, as `Api.split_prompt` gave it."""
        self.first_messages: list[PromptMessage | None] = []
        """The first message of each of `pieces`."""
        self._neutral: list[PromptMessage] = []
        self._recorded: list[Message] = []
        self._counts = [0]
        """At index n, how many messages the first n pieces hold."""

    def decode(self, body: bytes) -> Any:
        """Parse a request's body. The values are shared between requests, so the caller must not change them."""
        try:
            self._fields = {name: self._parse(name, bytes(raw)) for name, raw in split_object(body).items()}
        except (ValueError, RecursionError):
            self._fields = {}
            return decode(body)
        return {name: value for name, (_, value) in self._fields.items()}

    def _parse(self, name: str, raw: bytes) -> tuple[bytes, Any]:
        earlier, value = self._fields.get(name, (b"", None))
        if raw == earlier:
            return earlier, value
        # If the field is the previous list with more items at the end, parse only those items.
        grew = isinstance(value, list) and value and raw[len(earlier) - 1 : len(earlier)] == b","
        if grew and raw.startswith(memoryview(earlier)[:-1]):
            return raw, value + msgspec.json.decode(b"[" + raw[len(earlier) :])
        return raw, msgspec.json.decode(raw)

    def encode(self, request: Json) -> bytes:
        """Encode a request as JSON. A field that is unchanged since `decode` is copied from its raw JSON."""
        unchanged = {
            name: msgspec.Raw(raw) for name, (raw, value) in self._fields.items() if request.get(name) is value
        }
        return encode({name: unchanged.get(name, value) for name, value in request.items()})

    def read(self, api: Api, request: Json) -> list[Message]:
        """Return the same as `api.read_prompt`, reusing the Message objects of the previous request's prefix."""
        pieces = api.split_prompt(request)
        kept = common_length(self.pieces, pieces) if api is self._api else 0
        neutral = list(map(api.read_piece, pieces[kept:]))
        added, count = list(itertools.chain.from_iterable(neutral)), self._counts[kept]
        self._recorded[count:] = [message.record() for message in added]
        self._api, self.pieces, self._neutral[count:] = api, pieces, added
        self._counts[kept:] = itertools.accumulate(map(len, neutral), initial=count)
        self.first_messages[kept:] = [messages[0] if messages else None for messages in neutral]
        return self._recorded.copy()

    def neutral_messages(self) -> list[PromptMessage]:
        """Return the messages of the request that `read` was last given. The caller must not change them."""
        return self._neutral.copy()
