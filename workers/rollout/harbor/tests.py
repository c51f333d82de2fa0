"""Sets up a Harbor task in the box, runs its tests after the agent, and reads their verdict.

`read_verdict` reads the verdict from reward.json or reward.txt in /logs/verifier. It is stored in the trace's
`info.verify`, and `scorer/rewards.py` turns it into the reward.
"""

import asyncio
import contextlib
import math
import stat
import time
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from ....schemas.encoding import decode
from ....schemas.task import VARIABLE, HarborParts, Healthcheck, unpack
from ...failures import SetupError
from ...harnesses.base import Solution
from ...redaction import head, read_variable, tail
from ...runtimes.base import OUTPUT_TAIL_BYTES, Finished, Runtime, in_bash

LOGS = "/logs"
VERDICTS = f"{LOGS}/verifier"
TEST_OUTPUT = f"{VERDICTS}/test-stdout.txt"
MAX_VERDICT_BYTES = 2**20
_OPEN_FOLDER = (stat.S_IFDIR | 0o777, b"")


def resolve(env: Mapping[str, str], allowed: Container[str]) -> dict[str, str]:
    """Return `env` with each value of the form `${NAME}` or `${NAME:-default}` filled in.

    The worker's variable is used only if its name is in `allowed`, the config's `taskset.forward_env`.
    """
    resolved = dict(env)
    for key, value in env.items():
        if wanted := VARIABLE.fullmatch(value):
            name, default = wanted.group("name", "default")
            resolved[key] = read_variable(name, "taskset.forward_env") if name in allowed else default
    return resolved


def solution(task: HarborParts | None, allowed: Container[str]) -> Solution | None:
    return Solution(unpack(task.solution), resolve(task.solution_env, allowed)) if task and task.solution else None


async def set_up(box: Runtime, task: HarborParts) -> None:
    await box.write_entries(LOGS, dict.fromkeys(("agent", "verifier", "artifacts"), _OPEN_FOLDER))
    if task.workspace:
        await box.write_entries(box.workspace, unpack(task.workspace))
    if task.healthcheck:
        await _wait_until_healthy(box, task.healthcheck)


async def _wait_until_healthy(box: Runtime, check: Healthcheck) -> None:
    start_period_end, failures = time.monotonic() + check.start_period_sec, 0
    while (result := await box.run(in_bash(check.command), check.timeout_sec)).exit_code != 0:
        starting = time.monotonic() < start_period_end
        if not starting and (failures := failures + 1) >= check.retries:
            raise SetupError(f"the task's healthcheck never passed:\n{tail(result.stdout + result.stderr, 2000)}")
        await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)


async def run_tests(box: Runtime, task: HarborParts, command: str, seconds: float, allowed: Container[str]) -> Finished:
    """Copy the tests into the box, run them, and return the result with the end of their output.

    The test and verdict folders are emptied first, so that no file the agent left is taken for a test or a verdict.
    """
    await box.become(task.verifier_user)
    await box.write_entries("/tests", unpack(task.tests), emptied=True)
    await box.write_entries(LOGS, {"verifier": _OPEN_FOLDER})
    await box.write_entries(VERDICTS, {}, emptied=True)
    argv = in_bash(f"exec >{TEST_OUTPUT} 2>&1\n{command}")
    result = await box.run(argv, task.verifier_seconds or seconds, resolve(task.verifier_env, allowed))
    output = b""
    with contextlib.suppress(OSError):
        output = await box.read_file(TEST_OUTPUT, OUTPUT_TAIL_BYTES + 4) or b""
    return replace(result, stdout=tail(output.decode(errors="replace"), OUTPUT_TAIL_BYTES))


async def read_verdict(box: Runtime) -> dict[str, Any]:
    """Read the verdict that the tests wrote, from reward.json or, if that is missing, reward.txt.

    Return the keys to add to `info.verify`: `verdict` with the scores by name, or `no_verdict` with the reason.
    """
    for name, parse in (("reward.json", decode), ("reward.txt", lambda data: {"reward": float(data)})):
        data = None
        try:
            if (data := await box.read_file(f"{VERDICTS}/{name}", MAX_VERDICT_BYTES)) is None:
                continue
            verdict = parse(data)
            if verdict and all(math.isfinite(value) for value in verdict.values()):
                return {"verdict": {key: float(value) for key, value in verdict.items()}}
        except (OSError, ValueError, TypeError, AttributeError, OverflowError):
            pass
        wanted = "one finite number" if name.endswith("txt") else "an object of finite numbers"
        found = "it cannot be read" if data is None else f"it holds {head(data.decode(errors='replace'), 200)!r}"
        return {"no_verdict": f"{name} must hold {wanted}, and {found}"}
    return {"no_verdict": f"the tests wrote neither reward.json nor reward.txt in {VERDICTS}"}
