"""Decides whether the model failed the agent. Agents often say `end_turn` regardless.

Beside the calls that do the work, agents make side calls, such as for a title. Those offer no tools, which is how we
tell them apart in an agent that has any.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ...schemas.messages import Message
from ..failures import ContextExceeded, Failure, LimitExceeded


class Asking(NamedTuple):
    started: float
    offered_tools: bool
    prompt: object
    """Equal for calls with the same messages."""


@dataclass(frozen=True)
class _Success:
    asking: Asking
    text: str
    called_tool: bool

    def gave(self, reply: str) -> bool:
        return not self.called_tool and bool(self.text.strip()) and reply.rstrip().endswith(self.text.strip())


class _Unmended(NamedTuple):
    failure: Failure
    at: float
    prompt: object


class TurnOutcome:
    def __init__(self) -> None:
        self._overflow: Failure | None = None
        self._unmended: dict[bool, _Unmended] = {}
        """The latest failure of calls with tools, and of calls without."""
        self._successes: list[_Success] = []

    @property
    def failure(self) -> Failure | None:
        main, side = self._unmended.get(True), self._unmended.get(False)
        # A full context is the agent's own doing only if its try at compacting was not failed by the provider.
        if main and side and isinstance(main.failure, ContextExceeded) and side.at >= main.at:
            main = side
        latest = main or side
        return self._overflow or (latest.failure if latest else None)

    def fail(self, failure: Failure, offered_tools: bool = False, prompt: object = None) -> None:
        # A later call may succeed, but it cannot bring back what we could not record.
        if isinstance(failure, LimitExceeded):
            self._overflow = self._overflow or failure
        self._unmended[offered_tools] = _Unmended(failure, time.time(), prompt)

    def succeed(self, asking: Asking, said: Message) -> None:
        """A call mends only a failure from before it began; one without tools, only a side call or its own prompt."""
        self._successes.append(_Success(asking._replace(prompt=None), str(said.content or ""), bool(said.tool_calls)))
        for with_tools, failed in list(self._unmended.items()):
            if asking.started >= failed.at and (asking.offered_tools >= with_tools or asking.prompt == failed.prompt):
                del self._unmended[with_tools]

    def was_answered(self, offered_tools: bool) -> bool:
        """Whether a call of that standing succeeded in this turn."""
        return any(success.asking.offered_tools >= offered_tools for success in self._successes)

    def is_the_models(self, reply: str) -> bool:
        return any(success.gave(reply) for success in self._successes)

    @property
    def last_words(self) -> str | None:
        """The text of this turn's last answer to a call with tools."""
        return next((success.text for success in reversed(self._successes) if success.asking.offered_tools), None)

    def end_turn(self, reply: str) -> None:
        """The call whose text is the reply was no side call, whatever it offered, unless work went on after it."""
        for success in reversed(self._successes):
            if success.called_tool:
                break
            for with_tools, failed in list(self._unmended.items()) if success.gave(reply) else ():
                if success.asking.started >= failed.at or success.asking.offered_tools > with_tools:
                    del self._unmended[with_tools]
        self._successes.clear()
