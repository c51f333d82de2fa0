"""What a worker has learned about one model at one base URL, from all the calls that it has made to it."""

import asyncio
from collections.abc import Iterable

from .adjustments import Adjustment

MAX_ADJUSTMENTS = 64
"""An agent may send a new `max_tokens` in every call, and each refused value is an adjustment of its own."""


class Endpoint:
    def __init__(self) -> None:
        self.adjustments: list[Adjustment] = []
        """The changes without which the endpoint refused a request, and with which it answered."""
        self.gives_finish_reasons: dict[tuple[str, bool], bool] = {}
        """Whether its answers have a finish reason, by the API's path and by whether they are streamed."""
        self.finding_out = asyncio.Lock()
        """Held while a call is repeated to fill in `gives_finish_reasons`, so that this is paid for once."""

    def learn(self, adjustments: Iterable[Adjustment]) -> None:
        for new in (it for it in adjustments if it.is_lasting):
            kept = [old for old in self.adjustments if old != new and not new.undoes(old)]
            self.adjustments = [*kept, new][-MAX_ADJUSTMENTS:]
