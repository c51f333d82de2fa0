"""Keeps what a provider attached to its answers and wants back, such as signed reasoning. Agents often drop it."""

import re
from collections.abc import Hashable, Sequence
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


class OpaqueStore:
    """The opaque fields of one route's answers."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[Any]] = {}
        """For each key, what was kept of each answer with that key, in order. It is None for a plain answer."""
        self._has_any = False
        self._refusals = 0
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
        found, seen, earlier, self._matches = {}, {}, self._matches, {}
        for position, message in enumerate(messages if self._has_any else ()):
            if message and message.role == "assistant":
                _, kept = self._matches[id(message)] = earlier.get(id(message)) or (message, self._match(message))
                if kept:
                    count = seen[id(kept)] = seen.get(id(kept), 0) + 1
                    if (opaque := kept[min(count, len(kept)) - 1]) is not None:
                        found[position] = opaque
        return found

    def _match(self, message: PromptMessage) -> list[Any] | None:
        return next(filter(None, map(self._kept.get, _keys(message.text, message.calls))), None)

    def restore(self, api: EndpointApi, history: History, has_tools: bool) -> dict[int, Any]:
        """Return the pieces of the latest request that lack something, with it put back, by their positions."""
        firsts, changed, earlier, self._restored = history.first_messages(), {}, self._restored, {}
        for position, opaque in self.find(firsts).items():
            first, piece = firsts[position], history.pieces[position]
            # Without tools, no provider asks for the reasoning that led to a plain reply, and some refuse it.
            if has_tools or (first and first.calls):
                cached = earlier.get(id(first))
                if not cached or cached[1] is not opaque:
                    restored = api.with_opaque(piece, opaque)
                    cached = first, opaque, None if restored is piece else restored
                self._restored[id(first)] = cached
                if cached[2] is not None:
                    changed[position] = cached[2]
        return changed

    def note_refusal(self) -> None:
        """Forget what is kept, because the provider refused it and answered without it.

        A signature stops being valid when the agent rewrites the earlier messages, so new answers are still kept. After
        a second refusal they are not: this provider does not want its own fields back.
        """
        self._kept, self._matches, self._has_any = {}, {}, False
        self._refusals += 1
