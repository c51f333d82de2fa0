"""A seat's budgets of calls, tokens and dollars. They also hold when the agent makes many calls at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ...configs.agent import AgentConfig
from ...schemas.messages import Usage

_BUDGETS: tuple[str, ...] = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "max_cost")


class Budget:
    def __init__(self, agent: AgentConfig) -> None:
        self.spent: str | None = None
        """The config key of the budget for which a call was refused, such as "max_turns"."""
        self._caps: dict[str, float] = {name: cap for name in _BUDGETS if (cap := getattr(agent, name))}
        self._used = dict.fromkeys(_BUDGETS, 0.0)
        self._largest_call = {"max_turns": 1.0}
        self._admitted = 0
        self._call_ended = asyncio.Event()

    @property
    def answered_calls(self) -> int:
        return int(self._used["max_turns"])

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[bool]:
        """Yield whether a call may be made in the block. First wait while the calls under way may use up a budget."""
        while not self._check() and self._may_run_out():
            self._call_ended.clear()
            await self._call_ended.wait()
        if self.spent:
            yield False
            return
        self._admitted += 1
        try:
            yield True
        finally:
            self._admitted -= 1
            self._call_ended.set()

    def add(self, usage: Usage | None, cost: float | None) -> None:
        """Count an answered call. A failed call is not the agent's to pay for."""
        read, written = (usage.input_tokens, usage.completion_tokens) if usage else (0, 0)
        for name, amount in zip(_BUDGETS, (1, read, written, read + written, cost or 0), strict=True):
            self._used[name] += amount
            self._largest_call[name] = max(self._largest_call.get(name, 0), amount)

    def _check(self) -> str | None:
        self.spent = self.spent or next((name for name, cap in self._caps.items() if self._used[name] >= cap), None)
        return self.spent

    def _may_run_out(self) -> bool:
        """Each call under way is taken to be as large as the largest so far, or any size before one has ended."""
        return any(
            self._used[name] + self._admitted * self._largest_call.get(name, cap) >= cap
            for name, cap in self._caps.items()
        )
