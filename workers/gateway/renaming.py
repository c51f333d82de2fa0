"""Swaps one box's paths and addresses for another's, in requests and in answers that arrive in pieces."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable, Iterator
from typing import Any

from ...schemas.encoding import encode, map_text, parse_object
from ..failures import Failure

MIN_NAME_CHARACTERS = 8
"""A shorter name, such as "/app", is not particular to one box, and would match ordinary text."""
# The keys under which the APIs stream a text in pieces, and those that tell the texts of one answer apart.
_PIECE_KEYS = {"content", "reasoning_content", "reasoning", "refusal", "arguments", "text", "thinking", "summary"}
_PIECE_KEYS |= {"partial_json", "delta"}
_INDEX_KEYS = ("index", "output_index", "content_index", "summary_index")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed", "error")

_Piece = tuple[dict[str, Any], str]
"""An object within an event, and its key that holds a piece of a text."""


class Renaming:
    """It swaps the names of each pair both ways, so that applying it twice gives back the original."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._other: dict[str, str] = {}
        for one, other in pairs:
            if one != other and min(len(one), len(other)) >= MIN_NAME_CHARACTERS:
                self._other = {one: other, other: one} | self._other
        names = sorted(self._other, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, names)))
        self._beginnings = tuple({name[:length] for name in names for length in range(1, len(name))})
        self.is_needed = False
        """Whether a request has had one of the names. Until then, the model cannot know them."""

    def request(self, body: bytes) -> bytes:
        if not any(name.encode() in body for name in self._other):
            return body
        self.is_needed = True
        return self._bytes(body)

    def body(self, body: bytes) -> bytes:
        """Rename an answer that was not streamed."""
        answer = parse_object(body) if self.is_needed else None
        return encode(map_text(answer, self._text)) if answer else body

    async def stream(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        """Rename a stream of events. They are held back while one of their texts ends in what may be half a name."""
        partial, held = b"", _Held()
        try:
            async for chunk in chunks:
                *lines, partial = (partial + chunk).split(b"\n")
                ready = b""
                for line in lines:
                    if held.add(line) or not any(end.endswith(self._beginnings) for end in held.ends.values()):
                        ready, held = ready + self._release(held), _Held()
                yield ready
        except Failure:
            yield self._release(held)
            raise
        held.add(partial)
        yield self._release(held)

    def _release(self, held: "_Held") -> bytes:
        renamed = [
            (piece, text)
            for pieces in held.texts.values()
            for piece, text in zip(pieces, self._pieces([holder[key] for holder, key in pieces]), strict=True)
        ]
        for (holder, key), text in renamed:
            holder[key] = _Renamed(text)
        return b"".join(
            (self._bytes(line) if isinstance(line, bytes) else b"data: " + encode(map_text(line, self._text))) + b"\n"
            for line in held.lines
        )

    def _pieces(self, pieces: list[str]) -> list[str]:
        """Rename the text that the pieces make up. A name that spans several is put in the piece where it starts."""
        whole, ends = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        for match in self._pattern.finditer(whole):
            for at in range(bisect.bisect_right(ends, match.start()), bisect.bisect_left(ends, match.end())):
                ends[at] = match.end()
        return [self._text(whole[start:end]) for start, end in itertools.pairwise([0, *ends])]

    def _text(self, text: str) -> str:
        return str(text) if isinstance(text, _Renamed) else self._pattern.sub(lambda it: self._other[it[0]], text)

    def _bytes(self, data: bytes) -> bytes:
        return self._text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class _Renamed(str):
    """A text whose names must not be swapped a second time."""


class _Held:
    """The lines of a stream that are not yet passed on, with each event's data parsed."""

    def __init__(self) -> None:
        self.lines: list[bytes | dict[str, Any]] = []
        self.texts: dict[Hashable, list[_Piece]] = defaultdict(list)
        self.ends: dict[Hashable, str] = defaultdict(str)
        """The last characters of each of the texts."""

    def add(self, line: bytes) -> bool:
        """Add a line, and return whether it ends the answer."""
        data = line[5:].strip() if line.startswith(b"data:") else b""
        event = parse_object(data) if data else None
        self.lines.append(line if event is None else event)
        for text, (holder, key) in _pieces_in(event, ()):
            self.texts[text].append((holder, key))
            self.ends[text] = (self.ends[text] + holder[key])[-4096:]
        return data == b"[DONE]" or (event is not None and event.get("type") in _LAST_EVENTS)


def _pieces_in(value: Any, place: tuple[Hashable, ...]) -> Iterator[tuple[Hashable, _Piece]]:
    """Yield the pieces in an event, each with a key that is the same for all pieces of one text."""
    if isinstance(value, list):
        for item in value:
            yield from _pieces_in(item, place)
    elif isinstance(value, dict):
        place = (*place, *(str(value.get(key)) for key in _INDEX_KEYS))
        for key, item in value.items():
            if isinstance(item, str) and key in _PIECE_KEYS:
                yield (*place, key), (value, key)
            else:
                yield from _pieces_in(item, (*place, key))
