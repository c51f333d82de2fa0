"""Checks a run before it starts, for mistakes that would fail or mislead every rollout."""

import logging
import os
from collections.abc import Iterable, Iterator

from ...configs.endpoint import SCRIPTED_URL
from ...configs.errors import UsageError
from ...pipeline.files.base import Files
from ...pipeline.files.local import LocalFiles
from ...pipeline.plan import Plan
from ...pipeline.redis.progress import OnNote
from ...pipeline.sweep import Plans
from ...pipeline.tasks.checks import refuse_mounting
from ...schemas.job import RunSpec
from ..failures import NotInstalled, Unsupported
from ..redaction import read_variable
from ..rollout.agent import BaseAgent, agents_of, warnings_of
from ..rollout.flow_loading import find_flow
from ..scorer.scoring import Scoring

log = logging.getLogger(__name__)


def check_settings(plans: Plans, on_note: OnNote) -> None:
    """Raise UsageError if the agent cannot take the tasks' earlier turns, and warn of likely mistakes."""
    for plan in plans.runs:
        with plans.naming(plan.spec.name):
            try:
                if plan.first_with_history:
                    BaseAgent(plan.config.env.agent).check_task(plan.first_with_history, plan.config.taskset)
            except Unsupported as error:
                raise UsageError(str(error)) from None
    warn(text for plan in plans.runs for text in (*plan.warnings, *box_warnings(plan), *path_warnings(plan)))
    clients = [plan.spec.config.env.agent.client for plan in plans.runs]
    if any(client and client.base_url == SCRIPTED_URL for client in clients):
        on_note("The model is scripted: a few fixed rules, not a language model. It gets some tasks wrong on purpose.")


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)


def check_out_folder(plan: Plan, out: Files) -> None:
    """Raise an error if an agent would see the results, or if an object store would not take them."""
    if isinstance(out, LocalFiles):
        refuse_mounting(plan.config, out.path, "the results")
    else:
        (out / plan.spec.name).prepare()


def path_warnings(plan: Plan) -> Iterator[str]:
    for seat in plan.config.env.seats().values():
        for word in getattr(seat.harness, "command", ())[1:]:
            # Use os.path, because Path.is_file raises an error if the word is too long for a file name.
            if os.path.isfile(f"{plan.spec.config_dir}/{word}"):  # noqa: PTH113
                yield f'the agent starts in an empty workspace; to use your file, write "{{config_dir}}/{word}"'


def box_warnings(plan: Plan) -> Iterator[str]:
    yield from warnings_of(plan.spec.config.env)
    seat, verify = plan.config.env.agent, plan.config.taskset.verify
    if verify and verify.code_file and seat.runtime.type == "subprocess":
        yield (
            "the subprocess runtime protects nothing: the code in taskset.verify.code_file can read and change all "
            "that the worker can. For a sandbox, set env.agent.runtime.type to bwrap."
        )
    if plan.is_harbor and plan.config.env.agent.runtime.type == "bwrap":
        yield (
            "on bwrap the host's programs are used instead of each task's image, so scores may differ from Harbor's. "
            "bwrap applies only a Dockerfile's WORKDIR, ENV and COPY, and ignores the task's users. "
            "A task gets the public network only if the config sets runtime.network."
        )


async def check_rewards(*specs: RunSpec, scored_here: bool) -> None:
    """Raise UsageError for a broken reward function.

    A missing module is only a warning unless `scored_here`, because the scorers' hosts may have it.
    """
    async with Scoring() as scoring:
        problems = [problem for spec in specs for problem in await scoring.check(spec)]
    if problems and scored_here:
        raise UsageError(problems[0])
    warn(problems)


def check_host(spec: RunSpec) -> None:
    """Raise UsageError if this host lacks a variable, flow, agent or runtime that every rollout needs.

    Only commands that run the agent on this host call this.
    """
    check_variables(spec)
    try:
        find_flow(spec)
        for agent in agents_of(spec.config.env).values():
            agent.check_host()
    except NotInstalled as error:
        raise UsageError(str(error)) from None


def check_variables(spec: RunSpec, with_agent: bool = True) -> None:
    """Raise UsageError if a judge's key variable is unset, or, with `with_agent`, one that a seat or task needs.

    Only commands that do the work on this host call this, since a missing key would fail every rollout.
    """
    needed = spec.config.judges_variables() | (spec.config.secret_variables() if with_agent else {})
    try:
        for name, key in needed.items():
            read_variable(name, key)
    except NotInstalled as error:
        raise UsageError(str(error)) from None
