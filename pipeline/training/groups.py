"""Assembles a feed's entries: the seats of a rollout into an episode, and episodes into groups."""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from ...schemas.episode import WireEpisode
from ...schemas.job import submitted_group
from ...schemas.trace import WireTrace
from ...schemas.versions import Versions, span_of, versions_of


@dataclass(eq=False)
class Group:
    """The rollouts of one task, including those that errored or were cancelled."""

    id: str
    size: int
    policy_version: int | None
    """The version that was given at submit."""
    episodes: list[WireEpisode] = field(default_factory=list)
    """The episodes, ordered by rollout index.

    There are fewer than `size` only if the others were never in the stream, or have been trimmed from it.
    """
    entry_ids: list[str] = field(default_factory=list, repr=False)
    run: str = ""

    @property
    def traces(self) -> list[WireTrace]:
        """The trace of each episode's primary seat."""
        return [episode.traces[0] for episode in self.episodes]

    @cached_property
    def policy_versions(self) -> Versions | None:
        """The oldest and the newest version that answered a call. With no such call, it is the one given at submit.

        Seats other than the primary count only if they have tokens to train on.
        """
        others = [it for episode in self.episodes for it in episode.traces[1:] if _has_tokens_to_train_on(it)]
        spans = (versions_of(trace.calls, self.policy_version) or () for trace in (*self.traces, *others))
        return span_of(itertools.chain.from_iterable(spans)) or span_of([self.policy_version])


def _has_tokens_to_train_on(trace: WireTrace) -> bool:
    return trace.agent.trainable and trace.agent.config.trains


class GroupAssembler:
    def __init__(self) -> None:
        self.open: dict[str, Group] = {}
        self.whole: deque[Group] = deque()
        """The finished groups, in the order they finished. A reader that gets the same entries sees the same order."""
        self._seats: list[WireTrace] = []

    def add(self, entry_id: str, trace: WireTrace) -> None:
        rollout = trace.rollout
        new = Group(submitted_group(rollout), rollout.group_size, rollout.policy_version, run=rollout.run)
        group = self.open.setdefault(rollout.group, new)
        group.entry_ids.append(entry_id)
        # An episode's entries are consecutive, though a late reader may have missed the first of them.
        self._seats = [*(seat for seat in self._seats if seat.rollout.id == rollout.id), trace]
        if len(self._seats) < rollout.seats:
            return
        others = [episode for episode in group.episodes if episode.traces[0].rollout.id != rollout.id]
        group.episodes = sorted([*others, WireEpisode.of(self._seats)], key=lambda it: it.traces[0].rollout.index)
        self._seats = []
        if len(group.episodes) >= group.size:
            self.close([rollout.group])

    def close(self, group_ids: Iterable[str]) -> None:
        self.whole += map(self.open.pop, group_ids)
