"""Makes the Lua script of each transition from the files in `lua/`.

Redis runs a script from its first line at every call, and so defines each of its functions again. A transition's script
therefore has only the functions that it can reach. The others leave their line breaks, so that the line number in an
error is that of SOURCE.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

# The files, in the order in which they are joined. Each may use what the earlier ones define.
_PARTS = (
    "common", "streams", "rq", "endpoints", "sweeps", "accounts", "pauses", "calls", "admission", "indexes",
    "leases", "groups", "staleness", "events", "sessions", "fleet", "scoring", "storing", "feeds", "boxes", "rollbacks",
    "memory", "runs",
)  # fmt: skip
SOURCE = "\n".join((Path(__file__).parent / "lua" / f"{part}.lua").read_text() for part in _PARTS)

# A function is on one line, or goes on to the first `end` that has its own indent.
_FUNCTION = re.compile(r"^( *)(?:local )?function ([\w.]+)\((?:.* end$|.*\n(?:.*\n)*?\1end$)", re.MULTILINE)
_COMMENT = re.compile(r"(?:^| +)--(?: .*)?$", re.MULTILINE)
_NAME = re.compile(r"[\w.]+")


class Script(NamedTuple):
    text: str
    digest: str


class _Piece(NamedTuple):
    function: str | None
    """None for the code between functions, which every script has."""
    text: str


@functools.cache
def _pieces() -> list[_Piece]:
    code, pieces, start = _COMMENT.sub("", SOURCE), [], 0
    for match in _FUNCTION.finditer(code):
        pieces += [_Piece(None, code[start : match.start()]), _Piece(match[2], match[0])]
        start = match.end()
    return [*pieces, _Piece(None, code[start:])]


@functools.cache
def _names_in(function: str | None) -> set[str]:
    return {name for piece in _pieces() if piece.function == function for name in _NAME.findall(piece.text)}


@functools.cache
def script_of(transition: str) -> Script:
    functions = {piece.function for piece in _pieces()}
    reached: set[str | None] = set()
    found = {None, f"transitions.{transition}"}
    while new := found - reached:
        reached |= new
        found = functions.intersection(name for function in new for name in _names_in(function))
    text = "".join(it.text if it.function in reached else "\n" * it.text.count("\n") for it in _pieces())
    return Script(text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest())
