"""A seat's budgets of calls, tokens and dollars. They also hold when the agent makes many calls at once."""

import asyncio
from collections.abc import Hashable

from ...configs.agent import AgentConfig
from ...schemas.messages import Usage
from ..failures import ProviderRejected

_BUDGETS: tuple[str, ...] = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "max_cost")


class Budget:
    def __init__(self, agent: AgentConfig) -> None:
        self.spent: str | None = None
        """The config key of the budget for which a call was refused, such as "max_turns"."""
        self._caps: dict[str, float] = {name: cap for name in _BUDGETS if (cap := getattr(agent, name))}
        self._used = dict.fromkeys(_BUDGETS, 0.0)
        self._largest_call = {"max_turns": 1.0}
        self._admitted: set[Hashable] = set()
        self._call_ended = asyncio.Event()

    @property
    def answered_calls(self) -> int:
        return int(self._used["max_turns"])

    def refusal(self) -> ProviderRejected | None:
        """Return the error for a new call if a budget is used up, and note that budget as `spent`."""
        self.spent = self.spent or next((name for name, cap in self._caps.items() if self._used[name] >= cap), None)
        return ProviderRejected(f"the rollout has used up its {self.spent}") if self.spent else None

    @property
    def is_undecided(self) -> bool:
        """Whether the calls under way may use up a budget, so that it is too early to admit or refuse another.

        Each is taken to be as large as the largest so far, or of any size before one has ended.
        """
        return not self.refusal() and any(
            self._used[name] + len(self._admitted) * self._largest_call.get(name, cap) >= cap
            for name, cap in self._caps.items()
        )

    async def wait_until_decided(self) -> None:
        while self.is_undecided:
            self._call_ended.clear()
            await self._call_ended.wait()

    def admit(self, call: Hashable) -> None:
        self._admitted.add(call)

    def release(self, call: Hashable) -> None:
        self._admitted.discard(call)
        self._call_ended.set()

    def add(self, usage: Usage | None, cost: float | None) -> None:
        """Count an answered call. A failed call is not the agent's to pay for."""
        read, written = (usage.input_tokens, usage.completion_tokens) if usage else (0, 0)
        for name, amount in zip(_BUDGETS, (1, read, written, read + written, cost or 0), strict=True):
            self._used[name] += amount
            self._largest_call[name] = max(self._largest_call.get(name, 0), amount)
