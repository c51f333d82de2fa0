"""A seat's budgets of calls, tokens and dollars. They also hold when the agent makes many calls at once."""

import asyncio
import math
from collections.abc import Hashable

from ...configs.agent import AgentConfig
from ...pipeline.prices import CacheWrites, Pricing
from ...schemas.messages import Usage
from ..failures import ProviderRejected

_BUDGETS: tuple[str, ...] = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "max_cost")
_LARGEST_POSSIBLE = Usage(prompt_tokens=2_000_000, completion_tokens=400_000)


def _amounts(usage: Usage | None, cost: float) -> dict[str, float]:
    """Return what one call takes from each budget."""
    read, written = (usage.input_tokens, usage.completion_tokens) if usage else (0, 0)
    return dict(zip(_BUDGETS, (1, read, written, read + written, cost), strict=True))


class Budget:
    def __init__(self, agent: AgentConfig, pricing: Pricing | None) -> None:
        self.spent: str | None = None
        """The config key of the budget for which a call was refused, such as "max_turns"."""
        self._caps: dict[str, float] = {name: cap for name in _BUDGETS if (cap := getattr(agent, name))}
        self._used = dict.fromkeys(_BUDGETS, 0.0)
        most_usd = pricing(_LARGEST_POSSIBLE, CacheWrites()) if pricing and agent.max_cost else math.inf
        self._largest_call = _amounts(_LARGEST_POSSIBLE, most_usd)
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

        Each is taken to be as large as the largest so far, or as large as a call can be before one has ended.
        """
        if self.refusal() or not (count := len(self._admitted)):
            return False
        return any(self._used[name] + count * self._largest_call[name] >= cap for name, cap in self._caps.items())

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
        is_first = not self.answered_calls
        for name, amount in _amounts(usage, cost or 0).items():
            self._used[name] += amount
            self._largest_call[name] = amount if is_first else max(self._largest_call[name], amount)
