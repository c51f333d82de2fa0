"""What `run` and `submit` do before they touch Redis."""

import json
from collections.abc import Mapping

from ..configs.agent import SCRIPTED_URL
from ..configs.errors import UsageError
from ..configs.loading import find_config, load_config
from ..pipeline.producer import Plan
from ..schemas.job import RunSpec
from ..workers.failures import NotInstalled
from ..workers.redaction import read_variable
from ..workers.scorer.scoring import Scoring
from .terminal import say, show


def make_plan(config: str, overrides: Mapping[str, str]) -> Plan:
    plan = Plan(load_config(config, overrides), find_config(config).parent)
    client = plan.spec.config.env.agent.client
    if client and client.base_url == SCRIPTED_URL:
        say("The model is scripted: a few fixed rules, not a language model. It gets some tasks wrong on purpose.")
    return plan


def show_plan(plan: Plan) -> None:
    show(json.dumps(plan.spec.config.model_dump(), indent=2))
    say(f"The config is valid: {plan.spec.tasks} tasks, {plan.total} rollouts.")


async def check_rewards(spec: RunSpec, scored_here: bool) -> None:
    async with Scoring() as scoring:
        for problem in (await scoring.check(spec)).values():
            if scored_here:
                raise UsageError(problem)
            say(f"warning: {problem}")


def check_variables(spec: RunSpec, with_agent: bool = True) -> None:
    """For a command that does the work itself: a missing key would fail every rollout."""
    functions = spec.config.functions().items()
    needed = [
        (item.args.get("api_key_var"), f"{key}.args.api_key_var") for key, item in functions if item.fn == "judge"
    ]
    if with_agent:
        agent = spec.config.env.agent
        needed.append((agent.client and agent.client.api_key_var, "env.agent.client.api_key_var"))
        needed += [(name, "env.agent.harness.forward_env") for name in agent.harness.forward_env]
    try:
        for name, key in needed:
            if name:
                read_variable(name, key)
    except NotInstalled as error:
        raise UsageError(str(error)) from None
