"""What a scan's model reads of a rollout, and how that is cut into parts that fit its context."""

import itertools
from typing import NamedTuple

from ....pipeline.results.findings import CitedStep
from ....pipeline.results.passages import (
    ARGUMENT_NAME,
    AS_JSON,
    LABEL_CHARACTERS,
    PICTURE,
    Passage,
    Transcript,
    anchor_of,
    may_repeat,
    passages_of,
)

HEADING_CHARACTERS = 30
"""What a section's heading takes beside its name and its label."""
OVERLAP_CHARACTERS = 200
"""A section that is cut starts again this far back, so that a short command at the cut is whole in one part."""


class Section(NamedTuple):
    step: CitedStep | None
    """None for a text that has no place on the rollout's page, and so cannot be cited."""
    label: str
    text: str

    @property
    def name(self) -> str:
        return self.step.anchor if self.step else "note"

    @property
    def size(self) -> int:
        return HEADING_CHARACTERS + len(self.name) + len(self.label) + len(self.text)


class Position(NamedTuple):
    section: int = 0
    character: int = 0


def sections_of(seats: list[Transcript]) -> list[Section]:
    """Return all that a search reads, without repeats: each seat's task, its steps in order, and its evidence."""
    sections = []
    for seat in seats:
        name = seat.agent.name
        for place, label, text in sorted(_branch_starts(seat) + _without_repeats(passages_of(seat)), key=_order):
            step = CitedStep(name, place if isinstance(place, int) else None, anchor_of(name, place))
            sections.append(Section(step, " ".join(label.split())[:LABEL_CHARACTERS], PICTURE.sub("[a picture]", text)))
        reward = "" if seat.reward is None else f", with a reward of {seat.reward:g}"
        ending = f"The seat {name} ended as {seat.status} ({seat.stop_condition}){reward}."
        sections.append(Section(None, "outcome", ending))
    return sections


def task_of(sections: list[Section]) -> str:
    """Return the primary seat's first prompt."""
    return next((it.text for it in sections if it.label == "task prompt"), "")


def _order(passage: Passage) -> tuple[int, int]:
    place = passage[0]
    return (1, place) if isinstance(place, int) else (0 if place == "task" else 2, 0)


def _branch_starts(seat: Transcript) -> list[Passage]:
    parents = ((index, node.parent) for index, node in enumerate(seat.nodes) if index and node.parent != index - 1)
    return [
        (index, "a new conversation starts here" if parent is None else f"this goes on from step {parent}", "")
        for index, parent in parents
    ]


def _without_repeats(passages: list[Passage]) -> list[Passage]:
    """Leave out the copies of what a node has. The task's prompt stays, since agents bury it in their own text."""
    in_nodes = {text for place, _, text in passages if isinstance(place, int) and text}
    joined, in_metadata, kept = "\n".join(in_nodes), set[Passage](), []
    for passage, following in itertools.zip_longest(passages, passages[1:]):
        place, label, text = passage
        if label == AS_JSON:
            is_repeat = True
        elif label == ARGUMENT_NAME:
            is_repeat = bool(following) and following[1][:LABEL_CHARACTERS].endswith(f" {text}")
        elif place == "metadata":
            is_repeat = passage in in_metadata or text in in_nodes
            in_metadata.add(passage)
        else:
            is_repeat = may_repeat(passage) and label != "task prompt" and text.strip() in joined
        kept += [] if is_repeat else [passage]
    return kept


def take_part(sections: list[Section], start: Position, characters: int) -> tuple[list[Section], Position]:
    """Return the sections from `start` that fit in about that many characters, and where the next part starts.

    A section that is too long for a part of its own is cut.
    """
    part, room, offset = list[Section](), characters, start.character
    for index in range(start.section, len(sections)):
        step, label, text = sections[index]
        rest = Section(step, f"{label}, continued" if offset else label, text[offset:])
        if rest.size > room:
            fitting = room - (rest.size - len(rest.text))
            if part and (rest.size <= characters or fitting < 2 * OVERLAP_CHARACTERS):
                return part, Position(index, offset)
            if (fitting := max(fitting, 2 * OVERLAP_CHARACTERS)) < len(rest.text):
                part.append(Section(step, f"{rest.label} (it goes on in the next part)", rest.text[:fitting]))
                return part, Position(index, offset + fitting - OVERLAP_CHARACTERS)
        part.append(rest)
        room, offset = room - rest.size, 0
    return part, Position(len(sections))
