"""Keeps what a provider attached to its answers and wants back, such as signed reasoning. Agents often drop it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ...schemas.messages import Message, ToolCall
from ..failures import ContextExceeded, Failure, ProviderRejected
from .apis.neutral import PromptMessage
from .tree import canonical_arguments

_ABOUT_OPAQUE = re.compile(
    r"reasoning_content|reasoning_details|signature|extra_content|encrypted.content|\brs_\w+"
    r"|messages.{0,80}\b(reasoning|thinking)\b",
    re.IGNORECASE,
)


def is_about_opaque(failure: Failure) -> bool:
    is_refusal = isinstance(failure, ProviderRejected) and not isinstance(failure, ContextExceeded)
    return is_refusal and bool(_ABOUT_OPAQUE.search(failure.body))


def _keys(text: str, calls: Sequence[ToolCall]) -> Iterator[Hashable]:
    """Yield the keys by which an answer is recognised. Some agents change a call's id, and others its arguments."""
    if calls:
        yield calls[0].id, calls[0].name
    if calls or text.strip():
        yield text.strip(), tuple((call.name, canonical_arguments(call.arguments)) for call in calls)


class OpaqueStore:
    """The opaque fields of one route's answers."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[Any]] = {}
        self._refusals = 0

    def keep(self, said: Message, opaque: Any) -> None:
        """Keep `opaque` for the answer that the agent got as `said`."""
        if self._refusals < 2:
            for key in _keys(str(said.content or ""), said.tool_calls or []):
                self._kept.setdefault(key, []).append(opaque)

    def find(self, messages: Sequence[PromptMessage | None]) -> dict[int, Any]:
        """Return what is kept for the assistant's messages, by their positions.

        A model may give the same answer twice. The second such message gets what was kept for the second such answer.
        """
        found, seen = {}, Counter[Hashable]()
        for position, message in enumerate(messages if self._kept else ()):
            if message and message.role == "assistant":
                key = next((key for key in _keys(message.text, message.calls) if key in self._kept), None)
                if kept := self._kept.get(key):
                    found[position] = kept[min(seen[key], len(kept) - 1)]
                    seen[key] += 1
        return found

    def note_refusal(self) -> None:
        """Forget what is kept, because the provider refused it and answered without it.

        A signature stops being valid when the agent rewrites the earlier messages, so new answers are still kept. After
        a second refusal they are not: this provider does not want its own fields back.
        """
        self._kept.clear()
        self._refusals += 1
