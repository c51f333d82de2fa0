"""`--dry-run`, of `run` and `submit`."""

import json

from ..pipeline.producer import Plan
from ..workers.local.checks import check_rewards
from .exits import Exit
from .startup import run_with_children
from .terminal import say, show


def check_and_show(plan: Plan) -> int:
    run_with_children(check_rewards(plan.spec, scored_here=False))
    show(json.dumps(plan.spec.config.model_dump(), indent=2))
    say(f"The config is valid: {plan.spec.tasks} tasks, {plan.total} rollouts.")
    return Exit.OK
