"""Checks the user's reward functions before a program opens a run, so that a mistake wastes no rollouts."""

import json
import logging
import subprocess
import sys

from ...configs.errors import UsageError
from ...schemas.encoding import encode
from ...schemas.job import RunSpec

log = logging.getLogger(__name__)

# The scorer's own code does the check. It runs in a subprocess, so that the trainer's process does not import
# `workers/`.
CHECK_PROGRAM = "rollstream.workers.scorer.check"


def check_rewards(spec: RunSpec) -> None:
    """Raise UsageError for a function that does not load, or does not take its `args`.

    A module that is not installed here causes only a warning, since the scorers may be on other machines.
    """
    if not any(":" in function.fn or function.fn == "math" for function in spec.config.functions().values()):
        return
    request = encode(spec.model_dump(exclude={"build"}))
    done = subprocess.run([sys.executable, "-P", "-m", CHECK_PROGRAM], input=request, capture_output=True, check=False)
    if done.returncode:
        raise UsageError(f"the rewards could not be checked:\n{done.stderr.decode(errors='replace')[-2000:]}")
    found = json.loads(done.stdout)
    if found["error"]:
        raise UsageError(found["error"])
    for problem in found["missing"]:
        log.warning("%s", problem)
