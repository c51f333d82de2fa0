"""Waits for a condition, so that no test depends on a fixed sleep."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

PATIENCE_SECONDS = 60


async def eventually(condition: Callable[[], Any]) -> Any:
    """The first true value of the condition, which may be async. Raises TimeoutError."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            result = condition()
            if result := (await result if inspect.isawaitable(result) else result):
                return result
            await asyncio.sleep(0.01)
