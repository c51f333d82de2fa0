"""Decides whether a failed model call fails the turn. Agents often report `end_turn` even after a failed call.

Besides the main calls that do the work, agents make side calls, for example to generate a title. Side calls offer the
model no tools, which is how we tell them from main calls when the agent has tools.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ...schemas.messages import Message
from ..failures import AgentGaveUp, ContextExceeded, Failure, LimitExceeded, RunStopped


class CallInfo(NamedTuple):
    """The facts about a call that decide which failures its success clears."""

    started: float
    offered_tools: bool
    prompt: object
    """The call's messages. They are only compared, to recognise a retry of a failed call."""


@dataclass(frozen=True)
class _Success:
    call: CallInfo
    text: str
    called_tool: bool

    def is_source_of(self, reply: str) -> bool:
        """Return whether the agent's reply ends with this answer's text, and the answer called no tool."""
        return not self.called_tool and bool(self.text.strip()) and reply.rstrip().endswith(self.text.strip())


class _UnclearedFailure(NamedTuple):
    failure: Failure
    at: float
    prompt: object


class TurnOutcome:
    """Tracks a route's failed calls, and clears each failure that a later success makes up for."""

    def __init__(self) -> None:
        self._lasting_failure: Failure | None = None
        self._given_up: list[tuple[Failure, CallInfo]] = []
        """The held calls that the agent gave up on, and has not made again."""
        self._has_tools = False
        self._uncleared: dict[bool, _UnclearedFailure] = {}
        """The latest uncleared failure of a call that offered tools (True), and of one that did not (False)."""
        self._successes: list[_Success] = []
        self.broken_texts: list[str] = []
        """For each call that failed in this turn, the text of its answer. A side call with no text is left out."""

    @property
    def failure(self) -> Failure | None:
        """The failure that fails the turn, or None. A lasting one comes first, then a main call, then a side call."""
        given_up = next((failure for failure, call in self._given_up if call.offered_tools >= self._has_tools), None)
        main, side = self._uncleared.get(True), self._uncleared.get(False)
        # A full context window counts as a spent budget. But if a side call failed afterwards, the provider may have
        # failed the agent's attempt to compact the context, so report that failure instead.
        if main and side and isinstance(main.failure, ContextExceeded) and side.at >= main.at:
            main = side
        latest = main or side
        return self._lasting_failure or given_up or (latest.failure if latest else None)

    def fail(self, failure: Failure, offered_tools: bool = False, prompt: object = None) -> None:
        # A later success cannot restore what we failed to record, or what the agent did without its model.
        if isinstance(failure, LimitExceeded | RunStopped):
            self._lasting_failure = self._lasting_failure or failure
        elif isinstance(failure, AgentGaveUp):
            self._given_up.append((failure, CallInfo(time.time(), offered_tools, prompt)))
        self._uncleared[offered_tools] = _UnclearedFailure(failure, time.time(), prompt)

    def succeed(self, call: CallInfo, said: Message) -> None:
        """Record a successful call, and clear the failures that it makes up for.

        A success clears only failures that happened before it started. If it offered no tools, it clears only failed
        calls that also offered none, or that had the same messages.
        """
        self._successes.append(_Success(call._replace(prompt=None), str(said.content or ""), bool(said.tool_calls)))
        self._has_tools |= call.offered_tools
        self._given_up = [
            # An agent that goes on without a side call's answer, such as a summary, may have needed it.
            (failure, held._replace(offered_tools=held.offered_tools or call.started >= held.started))
            for failure, held in self._given_up
            if held.prompt != call.prompt
        ]
        for with_tools, failed in list(self._uncleared.items()):
            if call.started >= failed.at and (call.offered_tools >= with_tools or call.prompt == failed.prompt):
                del self._uncleared[with_tools]

    def was_answered(self, offered_tools: bool) -> bool:
        """Return whether a call succeeded in this turn. With `offered_tools`, only calls with tools count."""
        return any(success.call.offered_tools >= offered_tools for success in self._successes)

    def is_from_model(self, reply: str) -> bool:
        """Return whether the agent's reply is the text of one of the model's answers in this turn."""
        return any(success.is_source_of(reply) for success in self._successes)

    def without_broken_text(self, reply: str) -> str:
        """Return the reply without the text of broken answers, which an agent cannot take back once it has shown it."""
        source = next((it for it in reversed(self._successes) if it.is_source_of(reply)), None)
        if not source or not self.broken_texts:
            return reply
        start = len(reply.rstrip()) - len(source.text.strip())
        before = reply[:start]
        for broken in filter(None, self.broken_texts):
            # The agent may have shown only the start of it.
            before = before.replace(broken, "", 1) if broken in before else "" if broken.startswith(before) else before
        return before + reply[start:]

    def answer_within(self, reply: str) -> str | None:
        """Return the text of this turn's last answer that called no tool and that the reply contains, or None."""
        answers = (it.text for it in reversed(self._successes) if it.call.offered_tools and not it.called_tool)
        return next((text for text in answers if text.strip() and text.strip() in reply), None)

    @property
    def last_main_answer(self) -> str | None:
        """The text of the model's last answer in this turn to a call with tools, or None if there is none."""
        return next((success.text for success in reversed(self._successes) if success.call.offered_tools), None)

    def end_turn(self, reply: str) -> None:
        """Clear the failures that the turn's reply makes up for, and forget the turn's successes.

        The call whose text became the reply counts as a main call even if it offered no tools, unless a later answer
        called a tool. It clears every failure from before it started. If it offered tools, it also clears a later side
        call's failure.
        """
        for success in reversed(self._successes):
            if success.called_tool:
                break
            for with_tools, failed in list(self._uncleared.items()) if success.is_source_of(reply) else ():
                if success.call.started >= failed.at or success.call.offered_tools > with_tools:
                    del self._uncleared[with_tools]
        self._successes.clear()
        self.broken_texts.clear()
