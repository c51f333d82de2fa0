"""One rollout in this process, with no Redis."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...configs.errors import UsageError
from ...configs.loading import read_sources
from ...configs.run import RunConfig, WireRunConfig
from ...pipeline.tasks.checks import name_the_image
from ...pipeline.tasks.taskset import TaskSet, group_of
from ...schemas.job import Job, RunSpec
from ...schemas.task import Task
from ...schemas.trace import WireTrace
from ..gateway.server import Gateway
from ..recording import NoEvents
from ..redaction import Redactor
from ..rollout.agent import Agent
from ..rollout.rollout import Rollout
from ..runtimes.base import Runtime
from ..scorer.scoring import Scoring


def solo_spec(config: RunConfig) -> RunSpec:
    config, build = name_the_image(config)
    wire, sources = WireRunConfig.model_validate(config.model_dump()), read_sources(config, Path.cwd())
    return RunSpec(uid=uuid.uuid4().hex, config=wire, config_dir=str(Path.cwd()), sources=sources, tasks=1, build=build)


async def run_alone(spec: RunSpec, task: Task, agent: Agent, box: Runtime | None = None) -> WireTrace:
    """Its scored trace. A box that is given is borrowed."""
    job = Job.first(spec, f"{group_of(task.info.key)}-0")
    async with Gateway() as gateway, Scoring() as scoring:
        rollout = Rollout(spec, job, task, gateway, NoEvents(), Redactor())
        await rollout.run(agent, box)
        await scoring.score(spec, rollout.traces[0])
    return rollout.traces[0]


async def run_row(config: RunConfig, row: str | Mapping[str, Any], agent: Agent, box: Runtime | None) -> WireTrace:
    try:
        task = TaskSet(config.taskset, config).from_memory(row)
    except ValueError as error:
        raise UsageError(f"the task: {error}") from None
    return await run_alone(solo_spec(config), task, agent, box)
