"""Reads a route's requests. Each mostly repeats the one before it, so only what is new is parsed."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec

from ...schemas.encoding import decode, encode, split_object
from ...schemas.messages import Message
from .apis.base import Api, Json


def common_length(old: list[Any], new: Sequence[Any]) -> int:
    # Lists compare the same objects at no cost.
    if new[: len(old)] == old:
        return len(old)
    return next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(new))


class History:
    def __init__(self) -> None:
        self._fields: dict[str, tuple[bytes, Any]] = {}
        """The latest request's, as they came and as they were parsed."""
        self._api: Api | None = None
        self._pieces: list[Any] = []
        self._read: list[list[Message]] = []

    def decode(self, body: bytes) -> Any:
        """Like `decode`. The values are shared between requests, and must not be changed."""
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
        grew = isinstance(value, list) and value and raw[len(earlier) - 1 : len(earlier)] == b","
        if grew and raw.startswith(memoryview(earlier)[:-1]):
            return raw, value + msgspec.json.decode(b"[" + raw[len(earlier) :])
        return raw, msgspec.json.decode(raw)

    def encode(self, request: Json) -> bytes:
        """Like `encode`. What is as it came in the latest request is only copied."""
        unchanged = {
            name: msgspec.Raw(raw) for name, (raw, value) in self._fields.items() if request.get(name) is value
        }
        return encode({name: unchanged.get(name, value) for name, value in request.items()})

    def read(self, api: Api, request: Json) -> list[Message]:
        """Like `api.read_prompt`. A message that is repeated is the same object."""
        pieces = api.split_prompt(request)
        kept = common_length(self._pieces, pieces) if api is self._api else 0
        self._read[kept:] = list(map(api.read_piece, pieces[kept:]))
        self._api, self._pieces = api, pieces
        return list(itertools.chain.from_iterable(self._read))
