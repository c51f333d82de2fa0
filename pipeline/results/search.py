"""Finds the lines of a run's transcripts that match a pattern."""

import re
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from .passages import (
    AS_JSON,
    LABEL_CHARACTERS,
    PICTURE,
    Passage,
    Place,
    Transcript,
    anchor_of,
    may_repeat,
    passages_of,
    seats_of,
)
from .search_pattern import Find, Pattern

CHARACTERS_BEFORE, CHARACTERS_AFTER, MATCH_CHARACTERS = 60, 100, 400
LINKED_BEFORE, LINKED_CHARACTERS = 20, 100
ELLIPSIS = "…"

_RUN_CHARACTERS = 15
_is_in_base64_run = re.compile(rf"[A-Za-z0-9+/=]{{{_RUN_CHARACTERS}}}").match


class Match(NamedTuple):
    """A line with at least one match. A match that has line breaks makes one line of all that it touches."""

    rollout: str
    seat: str
    place: Place
    label: str
    excerpt: str
    """The line, cut to the surroundings of its first match."""
    start: int
    end: int
    """With `start`, where that match is in the excerpt."""

    @property
    def anchor(self) -> str:
        return anchor_of(self.seat, self.place)

    @property
    def link(self) -> str:
        """What follows the URL of the rollout's page. The text before the match tells it from others in its step."""
        before = self.excerpt[max(0, self.start - LINKED_BEFORE) : self.start]
        match = self.excerpt[self.start : self.end][:LINKED_CHARACTERS]
        query = f"match={quote(match, errors='replace')}" + (before and f"&before={quote(before, errors='replace')}")
        return f"?{query}#{quote(self.anchor)}"

    @property
    def step(self) -> int | None:
        return self.place if isinstance(self.place, int) else None

    @property
    def where(self) -> str:
        return f"{self.seat} {self.place}" if self.step is None else f"{self.seat} step {self.step}"

    def pieces(self, pattern: Pattern) -> list[str]:
        """Split the excerpt so that every second piece is a match."""
        cuts, find = [0, self.start, self.end], pattern.finder(self.excerpt)
        while (span := find(cuts[-1])) and span[1] > span[0]:
            cuts += span
        return [self.excerpt[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def search(
    traces: Iterable[tuple[Transcript, bytes]], pattern: Pattern, chosen: Container[tuple[str, int]] | None = None
) -> Iterator[Iterator[Match]]:
    """Yield the matches of each rollout that may have any. `chosen` limits it to results, by id and revision."""
    is_wanted, was_found = pattern.may_be_in_part, False
    for primary, lines in traces:
        is_chosen = chosen is None or (primary.rollout.id, primary.revision) in chosen
        # For a text that most traces have, the quick test would only add to the time.
        if is_chosen and (was_found or pattern.may_be_in(lines)):
            seats = [(seat, pattern.candidates(passages_of(seat, is_wanted))) for seat in seats_of(primary, lines)]
            if was_found := any(passages for _, passages in seats):
                yield _matches(seats, pattern)


def _matches(seats: list[tuple[Transcript, list[Passage]]], pattern: Pattern) -> Iterator[Match]:
    for seat, passages in seats:
        rollout, name, earlier = seat.rollout.id, seat.agent.name, list[str]()
        matched: tuple[Place, str] | None = None
        for passage in passages:
            place, label, text = passage
            if label == AS_JSON and matched == (place, "tool result"):
                continue
            text, is_copy = text.replace("\r\n", "\n") if "\r" in text else text, may_repeat(passage)
            for excerpt, start, end in _excerpts(text, pattern.finder(text)):
                matched = place, label
                if not is_copy or not any(excerpt.strip(ELLIPSIS).strip() in it for it in earlier):
                    yield Match(rollout, name, place, label[:LABEL_CHARACTERS], excerpt, start, end)
            earlier.append(text)


def _excerpts(text: str, find: Find) -> Iterator[tuple[str, int, int]]:
    position, pictures = 0, None
    while position < len(text) and (span := find(position)):
        start, end = span
        # Looking for pictures takes longer than the search itself, so it waits until a match may be in one.
        if _is_in_base64_run(text, start) or _is_in_base64_run(text, start - _RUN_CHARACTERS):
            pictures = [it.span() for it in PICTURE.finditer(text)] if pictures is None else pictures
            if picture_end := next((last for first, last in pictures if first <= start < last), None):
                position = picture_end
                continue
        # This runs for each line of output, and conditional expressions are quicker than calls of min and max.
        first, last = text.rfind("\n", 0, start) + 1, text.find("\n", end - 1 if end > start else start)
        last = last if last >= 0 else len(text)
        position, end = last + 1, end if end < last else last
        end = end if end - start < MATCH_CHARACTERS else start + MATCH_CHARACTERS
        tail = text[end:last] if last - end <= CHARACTERS_AFTER else text[end : end + CHARACTERS_AFTER] + ELLIPSIS
        is_near = start - first <= CHARACTERS_BEFORE
        head = text[first:start] if is_near else ELLIPSIS + text[start - CHARACTERS_BEFORE : start]
        yield f"{head}{text[start:end]}{tail}", len(head), len(head) + end - start
