"""Keeps what a provider attached to its answers and wants back, such as signed reasoning. Agents often drop it."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...schemas.messages import Message, ToolCall
from ..failures import Failure
from .apis.base import EndpointApi
from .apis.neutral import PromptMessage
from .errors import own_words
from .history import History
from .tree import canonical_arguments

_ABOUT_OPAQUE = re.compile(
    r"reasoning_content|reasoning_details|signature|extra_content|encrypted.content|\brs_\w+"
    r"|messages.{0,80}\b(reasoning|thinking)\b",
    re.IGNORECASE,
)


def is_about_opaque(failure: Failure) -> bool:
    return bool(_ABOUT_OPAQUE.search(own_words(failure.body)))


def _keys(text: str, calls: Sequence[ToolCall]) -> list[Hashable]:
    """Return the keys by which an answer is recognised, the surest first.

    Some agents change a call's id and others its arguments, and some servers give every call the same id.
    """
    content = text.strip(), tuple((call.name, canonical_arguments(call.arguments)) for call in calls)
    if calls:
        return [(calls[0].id, content), (calls[0].id, calls[0].name), content]
    return [content] if text.strip() else []


@dataclass
class _Search:
    """What was found for the latest request. A request that only adds messages to it goes on from there."""

    messages: list[PromptMessage | None] = field(default_factory=list)
    found: dict[int, Any] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)
    """By the `id` of a list of kept answers, how many of the messages matched it."""
    is_final: bool = True
    """False if more messages matched a list than it has answers, since a later answer would change what they get."""
    restored_for: tuple[EndpointApi, bool] | None = None
    pieces: list[Any] = field(default_factory=list)
    changed: dict[int, Any] = field(default_factory=dict)


class OpaqueStore:
    """The opaque fields of one route's answers."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[Any]] = {}
        """For each key, what was kept of each answer with that key, in order. It is None for a plain answer."""
        self._has_any = False
        self._refusals = 0
        self._search = _Search()
        # Each request repeats the messages of the one before as the same objects, so work on them is cached by `id`.
        # The caches hold the objects too, so that no `id` is used again.
        self._matches: dict[int, tuple[PromptMessage, list[Any] | None]] = {}
        self._restored: dict[int, tuple[PromptMessage | None, Any, Any]] = {}

    def keep(self, said: Message, opaque: Any) -> None:
        """Keep `opaque` for the answer that the agent got as `said`."""
        if self._refusals < 2:
            self._has_any |= opaque is not None
            for key in _keys(str(said.content or ""), said.tool_calls or []):
                self._kept.setdefault(key, []).append(opaque)

    def find(self, messages: Sequence[PromptMessage | None]) -> dict[int, Any]:
        """Return what is kept for the assistant's messages, by their positions.

        A model may give the same answer twice. The second such message gets what was kept for the second such answer.
        """
        if not self._has_any:
            return {}
        search, earlier = self._search, self._matches
        if not search.is_final or messages[: len(search.messages)] != search.messages:
            search = self._search = _Search()
            self._matches = {}
        for position, message in enumerate(messages[len(search.messages) :], len(search.messages)):
            if message and message.role == "assistant":
                _, kept = self._matches[id(message)] = earlier.get(id(message)) or (message, self._match(message))
                if kept:
                    count = search.counts[id(kept)] = search.counts.get(id(kept), 0) + 1
                    search.is_final &= count <= len(kept)
                    if (opaque := kept[min(count, len(kept)) - 1]) is not None:
                        search.found[position] = opaque
            search.messages.append(message)
        return search.found.copy()

    def _match(self, message: PromptMessage) -> list[Any] | None:
        return next(filter(None, map(self._kept.get, _keys(message.text, message.calls))), None)

    def restore(self, api: EndpointApi, history: History, has_tools: bool) -> dict[int, Any]:
        """Return the pieces of the latest request that lack something, with it put back, by their positions."""
        if not (found := self.find(history.first_messages)):
            return {}
        search, earlier, changed = self._search, self._restored, {}
        if search.restored_for != (api, has_tools) or history.pieces[: len(search.pieces)] != search.pieces:
            search.restored_for, search.pieces, search.changed, self._restored = (api, has_tools), [], {}, {}
        for position in filter(found.__contains__, range(len(search.pieces), len(history.pieces))):
            first, piece, opaque = history.first_messages[position], history.pieces[position], found[position]
            # Without tools, no provider asks for the reasoning that led to a plain reply, and some refuse it.
            if has_tools or (first and first.calls):
                cached = earlier.get(id(first))
                if not cached or cached[1] is not opaque:
                    restored = api.with_opaque(piece, opaque)
                    cached = first, opaque, None if restored is piece else restored
                self._restored[id(first)] = cached
                if cached[2] is not None:
                    changed[position] = cached[2]
        search.pieces, search.changed = history.pieces, search.changed | changed
        return search.changed

    def note_refusal(self) -> None:
        """Forget what is kept, because the provider refused it and answered without it.

        A signature stops being valid when the agent rewrites the earlier messages, so new answers are still kept. After
        a second refusal they are not: this provider does not want its own fields back.
        """
        self._kept, self._matches, self._search, self._has_any = {}, {}, _Search(), False
        self._refusals += 1
