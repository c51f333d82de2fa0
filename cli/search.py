"""`rollstream search`"""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from urllib.parse import quote

from ..pipeline.files.base import Location
from ..pipeline.results.findings import flagged_results
from ..pipeline.results.folder import RunFolder
from ..pipeline.results.parallel import map_traces
from ..pipeline.results.passages import Transcript
from ..pipeline.results.search import Match
from ..pipeline.results.search import search as search_traces
from ..pipeline.results.search_pattern import Pattern
from ..schemas.encoding import encode
from .exits import Exit
from .terminal import printable, say

NO_MATCH = Exit.FAILURES
_LIKE_A_REGEX = re.compile(r"\||\.[*+]|\\[bdsw.]|\[.+\]|^\^|\$$")
_HIGHLIGHT = "\x1b[1;31m{}\x1b[0m"


def search(
    folder: Location,
    pattern: str,
    regex: bool,
    ignore_case: bool,
    rollouts_only: bool,
    limit: int | None,
    flagged: str | None,
    as_json: bool,
) -> int:
    run, wanted = RunFolder(folder), Pattern(pattern, regex, ignore_case)
    write: Callable[[Match], str] = _as_line
    if as_json:
        write = partial(_as_json, run.files.name)
    elif rollouts_only:
        write = _as_id
    elif sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        write = partial(_as_highlighted_line, wanted)
    chosen = None if flagged is None else flagged_results(run, run.read_spec().uid, flagged)
    count, encoding = 0, "utf-8" if as_json else sys.stdout.encoding

    def lines_of(traces: Iterable[tuple[Transcript, bytes]]) -> Iterator[bytes]:
        for found in search_traces(traces, wanted, chosen and chosen.results):
            for match in itertools.islice(found, 1 if rollouts_only else limit):
                yield f"{write(match)}\n".encode(encoding, "backslashreplace")

    with contextlib.closing(map_traces(run, Transcript, lines_of)) as lines:
        for line in itertools.islice(lines, limit):
            sys.stdout.buffer.write(line)
            count += 1
            if sys.stdout.line_buffering:
                sys.stdout.flush()
    sys.stdout.flush()
    if flagged:
        say(f"Only the rollouts that the scan {flagged} flagged were searched. Its findings are model-labelled.")
    if chosen and chosen.note:
        say(chosen.note)
    if count == limit:
        say(f"Stopped at --limit {limit}; there may be more matches.")
    if not count:
        hint = " The pattern was taken as text; for a regular expression, add -E."
        say("No match." + (hint if not regex and _LIKE_A_REGEX.search(pattern) else ""))
    return Exit.OK if count else NO_MATCH


def _on_one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def _as_id(match: Match) -> str:
    return _on_one_line(match.rollout)


def _as_line(match: Match) -> str:
    return _on_one_line(f"{match.rollout}: {match.where}, {match.label}: {match.excerpt}")


def _as_highlighted_line(pattern: Pattern, match: Match) -> str:
    pieces = map(_on_one_line, match.pieces(pattern))
    excerpt = "".join(_HIGHLIGHT.format(piece) if index % 2 else piece for index, piece in enumerate(pieces))
    return _as_line(match._replace(excerpt="")) + excerpt


def _as_json(run: str, match: Match) -> str:
    path = f"/runs/{quote(run, errors='replace')}/rollouts/{quote(match.rollout)}{match.link}"
    record = {
        "rollout": match.rollout,
        "seat": match.seat,
        "step": match.step,
        "anchor": match.anchor,
        "label": match.label,
        "match": match.excerpt[match.start : match.end],
        "excerpt": match.excerpt,
        "path": path,
    }
    # JSON allows some control characters that a terminal would obey. Their escapes mean the same to a JSON reader.
    return _on_one_line(encode(record).decode())
