"""Steps through a JSON document, holding only one value in memory and counting lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .base import MAX_ROW_CHARACTERS, TOO_LONG, BadRow
from .text import check_text

PIECE_CHARACTERS = 2**16
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_NOT_SPACE = re.compile(r"\S")
_REMEDY = "write one object a line, or one array of objects"


def decode_value(text: str, start: int, line: int) -> tuple[Any, int]:
    """Return the value that starts at `start`, which is on `line`, and the position of its end. Raises BadRow."""
    try:
        value, end = _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        near = text[max(start, error.pos - 20) : error.pos + 20]
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} near {near!r}); {_REMEDY}"
        raise BadRow(line + text.count("\n", start, error.pos), problem) from None
    except (RecursionError, ValueError) as error:
        raise BadRow(line, f"the row cannot be read: {error}") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise BadRow(line, TOO_LONG)
    return value, end


class JsonScanner:
    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file, self._text, self._position = file, "", 0

    def peek(self) -> str:
        """Move to the next character that is not a space, and return it. Returns "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def value(self) -> Any:
        """Read the next value whole."""
        self.peek()
        while True:
            try:
                value, end = decode_value(self._text, self._position, self.line)
            except BadRow as error:
                # A value that goes on past the text read so far looks like a broken one.
                if len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise (BadRow(self.line, TOO_LONG) if self._is_cut_short() else error) from None
                if not self._read_more():
                    raise
                continue
            # A number that was cut, as "1.5" to "1.", parses as a shorter one.
            if len(self._text) - end > 2 or not self._read_more():
                self._move(end)
                return value

    def items(self) -> Iterator[None]:
        """Stop before each item of the array that comes next. The caller reads the item."""
        return self._parts("]")

    def members(self) -> Iterator[str]:
        """Yield each key of the object that comes next, stopping before its value. The caller reads the value."""
        for _ in self._parts("}"):
            key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                raise BadRow(self.line, f"not valid JSON (expected a key in double quotes, and a colon); {_REMEDY}")
            self._position += 1
            yield key

    def _parts(self, closing: str) -> Iterator[None]:
        self._position += 1
        while self.peek() != closing:
            yield
            if self.peek() == ",":
                self._position += 1
            elif self.peek() != closing:
                raise BadRow(self.line, f"not valid JSON (expected ',' or {closing!r}); is the file cut short?")
        self._position += 1

    def _is_cut_short(self) -> bool:
        try:
            _JSON.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            return error.msg.startswith("Unterminated") or error.pos > len(self._text) - 10
        except (RecursionError, ValueError):
            pass
        return False

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._position, to)
        self._position = to

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        # Each piece is as long as what is held, so that a long value is parsed only a few times.
        if not (piece := self._file.read(max(PIECE_CHARACTERS, len(rest)))):
            return False
        check_text(piece, self.line + rest.count("\n"))
        self._text, self._position = rest + piece, 0
        return True
