"""A program that checks a run's reward functions. It reads the spec on stdin and prints its findings as JSON.

`pipeline/training/reward_check.py` runs it as a subprocess, because `pipeline/` must not import `workers/`.
"""

import asyncio
import json
import sys
from typing import Any

from ...configs.errors import UsageError
from ...schemas.job import RunSpec
from .scoring import Scoring


async def _check(spec: RunSpec) -> dict[str, Any]:
    async with Scoring() as scoring:
        try:
            return {"error": None, "missing": await scoring.check(spec)}
        except UsageError as error:
            return {"error": str(error), "missing": []}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_check(RunSpec.model_validate_json(sys.stdin.buffer.read())))))
