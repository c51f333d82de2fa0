"""Checks a run before it starts, for mistakes that would fail or mislead every rollout."""

import logging
import os

from ...configs.agent import SCRIPTED_URL
from ...configs.errors import UsageError
from ...pipeline.producer import Plan
from ...pipeline.redis.progress import OnNote
from ...schemas.job import RunSpec
from ..failures import NotInstalled
from ..redaction import read_variable
from ..rollout.agent import agents_of, warnings_of
from ..rollout.flow_loading import find_flow
from ..scorer.scoring import Scoring

log = logging.getLogger(__name__)


def warn_of_settings(plan: Plan, on_note: OnNote) -> None:
    client = plan.spec.config.env.agent.client
    if client and client.base_url == SCRIPTED_URL:
        on_note("The model is scripted: a few fixed rules, not a language model. It gets some tasks wrong on purpose.")
    warn_of_the_box(plan)
    warn_of_relative_paths(plan)


def warn_of_relative_paths(plan: Plan) -> None:
    for seat in plan.config.env.seats().values():
        for word in getattr(seat.harness, "command", ())[1:]:
            # Path.is_file raises for a word that is too long to be a name.
            if os.path.isfile(f"{plan.spec.config_dir}/{word}"):  # noqa: PTH113
                log.warning('the agent starts in an empty workspace; for your file, write "{config_dir}/%s"', word)


def warn_of_the_box(plan: Plan) -> None:
    for warning in warnings_of(plan.spec.config.env):
        log.warning("%s", warning)
    if plan.is_harbor and plan.config.env.agent.runtime.type == "bwrap":
        log.warning(
            "on bwrap the host's programs stand in for each task's image, so scores may differ from Harbor's. "
            "Of a Dockerfile only WORKDIR, ENV and COPY apply, and the task's user, limits and network do not."
        )


async def check_rewards(spec: RunSpec, scored_here: bool) -> None:
    async with Scoring() as scoring:
        for problem in await scoring.check(spec):
            if scored_here:
                raise UsageError(problem)
            log.warning("%s", problem)


def check_host(spec: RunSpec) -> None:
    """For a command that runs the agent itself: what is missing here would fail every rollout."""
    check_variables(spec)
    try:
        find_flow(spec)
        for agent in agents_of(spec.config.env).values():
            agent.check_host()
    except NotInstalled as error:
        raise UsageError(str(error)) from None


def check_variables(spec: RunSpec, with_agent: bool = True) -> None:
    """For a command that does the work itself: a missing key would fail every rollout."""
    functions = spec.config.functions().items()
    needed = [
        (item.args.get("api_key_var"), f"{key}.args.api_key_var") for key, item in functions if item.fn == "judge"
    ]
    if with_agent:
        needed += spec.config.secret_variables().items()
    try:
        for name, key in needed:
            if name:
                read_variable(name, key)
    except NotInstalled as error:
        raise UsageError(str(error)) from None
