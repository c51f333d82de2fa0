"""Estimates a call's tokens before it is sent, and finds its cost afterwards."""

from typing import NamedTuple

from ....pipeline.prices import Pricing
from ....schemas.messages import Usage
from ..apis.answer import Answer

CHARACTERS_A_TOKEN = 4
MOST_USD_A_CALL = 1e9


class Prices(NamedTuple):
    configured: Pricing | None
    listed: Pricing | None


class Sent(NamedTuple):
    """What is known of a request before its answer."""

    size: int
    """In bytes."""
    is_repeat: bool = False
    """Whether the provider has read it before, so that it may be in the provider's cache."""


class Meter:
    """It learns from the answers of one endpoint."""

    def __init__(self) -> None:
        self._tokens_a_byte: float | None = None
        self._long_output: float | None = None
        """About the most output tokens of the recent calls."""
        self._mean_output: float | None = None
        self._cached = {False: (0.0, 0.0), True: (0.0, 0.0)}
        """By `Sent.is_repeat`, the sums of cached and of all input tokens. Older calls weigh less."""
        self._usd_a_token: float | None = None

    def estimate(self, request_bytes: int) -> int:
        """Return the tokens to set aside for a request. Too many cost little, since the rest is given back."""
        return self._input_tokens(request_bytes) + round(1000 if self._long_output is None else self._long_output)

    def learn(self, sent: Sent, answer: Answer) -> None:
        if not (usage := answer.usage) or not usage.input_tokens:
            return
        ratio, output = usage.input_tokens / sent.size, usage.completion_tokens
        self._tokens_a_byte = 0.8 * (self._tokens_a_byte or ratio) + 0.2 * ratio
        self._mean_output = 0.8 * (self._mean_output or output) + 0.2 * output
        self._long_output = max(output, 0.9 * (self._long_output or 0) + 0.1 * output)
        cached, read = (0.98 * it for it in self._cached[sent.is_repeat])
        self._cached[sent.is_repeat] = cached + (usage.cached_input_tokens or 0), read + usage.input_tokens
        if answer.reported_cost is not None:
            self._usd_a_token = answer.reported_cost / (usage.input_tokens + output)

    def usage_of(self, sent: Sent, answer: Answer, was_cut: bool) -> tuple[Usage | None, bool]:
        """Return the tokens that the provider bills for an answer, if any, and whether they are estimated.

        A provider bills an answer that is cut off, but its count comes only at the end. An answer of which nothing
        was read is taken to be of the usual length, and its input to have the usual share of cached tokens.
        """
        counted, is_whole = answer.usage, answer.is_over or answer.raw_finish_reason
        if (counted and is_whole) or not (answer.has_content or was_cut):
            return counted, False
        pieces = (*answer.text, *answer.reasoning, *(piece for call in answer.calls for piece in call.pieces))
        output = -(-sum(map(len, pieces)) // CHARACTERS_A_TOKEN) or round(self._mean_output or 0)
        usage = counted or self._usual_input(sent)
        return usage.model_copy(update={"completion_tokens": max(output, usage.completion_tokens)}), True

    def cost_of(self, usage: Usage, answer: Answer, prices: Prices) -> float | None:
        """Return the answer's cost in dollars, or None if no price is known or the cost cannot be true."""
        cost = self._priced(usage, answer, prices)
        return cost if cost is not None and cost < MOST_USD_A_CALL else None

    def _priced(self, usage: Usage, answer: Answer, prices: Prices) -> float | None:
        if prices.configured:
            return prices.configured(usage, answer.cache_writes)
        if answer.reported_cost is not None:
            return answer.reported_cost
        if prices.listed:
            return prices.listed(usage, answer.cache_writes)
        if self._usd_a_token is not None and not answer.usage:
            return self._usd_a_token * (usage.input_tokens + usage.completion_tokens)
        return None

    def _usual_input(self, sent: Sent) -> Usage:
        tokens, (cached, read) = self._input_tokens(sent.size), self._cached[sent.is_repeat]
        cached = round(tokens * cached / (read or 1))
        return Usage(prompt_tokens=tokens - cached, cached_input_tokens=cached, completion_tokens=0)

    def _input_tokens(self, request_bytes: int) -> int:
        return round(request_bytes * (self._tokens_a_byte or 1 / CHARACTERS_A_TOKEN))
