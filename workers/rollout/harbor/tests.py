"""Runs the tests of a Harbor task's step, and reads what they leave in /logs/verifier.

The result is stored in the trace's `info.verify`, and `scorer/rewards.py` turns its verdict into the reward.
"""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ....schemas.encoding import decode
from ....schemas.tree import Tree, unpack
from ...redaction import head, tail
from ...runtimes.base import OUTPUT_TAIL_BYTES, Runtime
from ...supervisor.files import Entries
from ..workspace import describe_result
from . import ctrf
from .task_box import LOGS, TaskBox

TESTS = "/tests"
VERDICTS = f"{LOGS}/verifier"
OUTPUT_FILE = "test-stdout.txt"
MAX_VERDICT_BYTES = 2**20
MAX_REPORT_BYTES = 16 * 2**20
# What a shell or Python says when a script under /tests calls a program that is not installed.
_MISSING_RUNNER = re.compile(
    r"^(?:/tests/\S+|(?:ba)?sh): (?:line )?(?:\d+: )?(?:exec: )?(?:[^\s/]+|/(?:usr/|opt/|s?bin/|root/\.)\S+): "
    r"(?:(?:command )?not found|No such file or directory|cannot execute: required file not found)$"
    r"|^\S*python[\d.]*: No module named \S+$|^.*/tests/test\.sh: (?:\S+: bad interpreter|cannot execute|not found).*$",
    re.MULTILINE,
)


async def run_tests(
    box: TaskBox, tests: Tree | None, command: str, seconds: float, env: Mapping[str, str]
) -> dict[str, Any]:
    """Copy the tests into the box, unless its image has them, and run them. Return the keys of `info.verify`.

    The test and verdict folders are emptied first, so that no file the agent left is taken for a test or a verdict.
    """
    if tests is None:
        command = f"[ -x {TESTS}/test.sh ] || chmod +x {TESTS}/test.sh\n{command}"
    else:
        await box.box.write_entries(TESTS, unpack(tests), emptied=True)
    await box.empty(VERDICTS)
    result, output = await box.run(f"exec >{VERDICTS}/{OUTPUT_FILE} 2>&1\n{command}", seconds, env), b""
    with contextlib.suppress(OSError):
        output = await box.box.read_file(f"{VERDICTS}/{OUTPUT_FILE}", OUTPUT_TAIL_BYTES + 4) or b""
    result = replace(result, stdout=tail(output.decode(errors="replace"), OUTPUT_TAIL_BYTES))
    verify = describe_result(result) | await _read_verdict(box.box)
    with contextlib.suppress(OSError):
        verify |= ctrf.read_report(await box.box.read_file(f"{VERDICTS}/ctrf.json", MAX_REPORT_BYTES) or b"")
    has_nothing = not verify.get("tests") and not any(verify.get("verdict", {}).values())
    if has_nothing and (missing := _MISSING_RUNNER.findall(result.stdout)):
        verify["not_started"] = head(missing[-1], 300)
    return verify


async def read_files(box: Runtime, room: int) -> Entries:
    """Return the files that the tests wrote, without their output if `info.verify.stdout` has all of that."""
    entries = await box.read_tree(VERDICTS, (), room)
    files = {name.partition("/")[2]: entry for name, entry in entries.items()}
    mode, output = files.pop(OUTPUT_FILE, (1, b""))
    return files | ({OUTPUT_FILE: (mode, output)} if not mode or len(output) > OUTPUT_TAIL_BYTES else {})


async def _read_verdict(box: Runtime) -> dict[str, Any]:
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
