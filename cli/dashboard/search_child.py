"""A program that does one search for the dashboard. It reads a Request on stdin, and prints a Line for each match.

A regular expression can run for years, and nothing can interrupt it in a thread. An alarm ends this process instead,
even if the dashboard has gone.
"""

import itertools
import signal
import sys

import msgspec

from ...configs.errors import UsageError
from ...pipeline.results.findings import flagged_results
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.passages import Transcript
from ...pipeline.results.search import search
from ...pipeline.results.search_pattern import Pattern


class Request(msgspec.Struct):
    folder: str
    pattern: str
    is_regex: bool
    ignore_case: bool
    flagged: str | None
    first: int
    count: int
    """With `first`, which of the matches to print."""
    seconds: float


class Found(msgspec.Struct, tag=True):
    rollout: str
    link: str
    where: str
    label: str
    pieces: list[str]
    """The excerpt, split so that every second piece is a match."""


class Problem(msgspec.Struct, tag=True):
    message: str


class Note(msgspec.Struct, tag=True):
    message: str


Line = Found | Problem | Note


def _print(line: Line) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
    sys.stdout.flush()


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, request.seconds)
    try:
        pattern = Pattern(request.pattern, request.is_regex, request.ignore_case)
        run = RunFolder(request.folder)
        uid = run.read_spec().uid
        chosen = None if request.flagged is None else flagged_results(run, uid, request.flagged)
        if chosen and chosen.note:
            _print(Note(chosen.note))
        traces = run.read_traces(uid, Transcript)
        matches = itertools.chain.from_iterable(search(traces, pattern, chosen and chosen.results))
        for match in itertools.islice(matches, request.first, request.first + request.count):
            _print(Found(match.rollout, match.link, match.where, match.label, match.pieces(pattern)))
    except (UsageError, OSError) as problem:
        _print(Problem(str(problem)))


if __name__ == "__main__":
    main()
