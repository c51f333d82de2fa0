"""Runs one rollout in this process, without Redis."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...configs.agent import AgentConfig, WireAgentConfig
from ...configs.errors import UsageError, describe
from ...configs.run import RunConfig, WireRunConfig
from ...configs.user_files import read_sources
from ...pipeline.loop_thread import LoopThread
from ...pipeline.prices import require_prices
from ...pipeline.tasks.checks import name_the_image
from ...pipeline.tasks.taskset import TaskSet, group_of
from ...schemas.job import Job, RunSpec
from ...schemas.task import Task
from ...schemas.trace import WireTrace
from ..gateway.server import Gateway
from ..host.process import uninterrupted
from ..recording import NoEvents
from ..redaction import Redactor
from ..rollout.agent import BaseAgent
from ..rollout.rollout import Rollout
from ..runtimes.base import BoxPlan, Runtime
from ..scorer.scoring import Scoring


def solo_spec(config: RunConfig) -> RunSpec:
    """Return the spec of a one-task run, with the current directory as the config's folder."""
    config, build = name_the_image(config)
    wire, sources = WireRunConfig.model_validate(config.model_dump()), read_sources(config, Path.cwd())
    require_prices(wire)
    return RunSpec(uid=uuid.uuid4().hex, config=wire, config_dir=str(Path.cwd()), sources=sources, tasks=1, build=build)


async def run_alone(spec: RunSpec, task: Task, agent: BaseAgent, box: Runtime | None = None) -> WireTrace:
    """Run one rollout and return its scored trace. If `box` is given, the rollout borrows it and leaves it open."""
    job = Job.first(spec, f"{group_of(task.info.key)}-0")
    async with Gateway() as gateway, Scoring() as scoring:
        rollout = Rollout(spec, job, task, gateway, NoEvents(), Redactor())
        await rollout.run(agent, box)
        await scoring.score(spec, rollout.traces[0])
    return rollout.traces[0]


class Agent(BaseAgent):
    """A seat's harness, runtime and model, which a Python program can run on single tasks without Redis.

    Create one with `make_agent`. `run` and `run_async` each run one rollout in this process and return its trace. To
    run several rollouts in one box, open it with `open_box` and pass it to `run_async`.
    """

    @contextlib.asynccontextmanager
    async def open_box(self, *guests: "Agent") -> AsyncIterator[Runtime]:
        """Start a box of this agent's runtime, yield it, and close it afterwards.

        `guests` are other agents that will run in the box, so that it also has the host files that they need.
        """
        config, build = name_the_image(self._as_a_run())
        needs = sum((guest.needs() for guest in guests), self.needs())
        box = Agent(config.env.agent).new_box(BoxPlan(needs, build=build))
        try:
            await box.prepare()
            await box.start()
            yield box
        finally:
            await uninterrupted(box.close())

    async def run_async(self, task: str | Mapping[str, Any], *, box: Runtime | None = None, **tables: Any) -> WireTrace:
        """Run one rollout of `task`, which is a prompt or a task row, and return its scored trace.

        `tables` are other tables of a run's config, such as `rewards` and `taskset`. With `box`, the agent runs in that
        box, with its own HOME, and leaves it open. A failed rollout is recorded in the trace's `errors`; an invalid
        task or table raises UsageError.
        """
        config = self._as_a_run(**tables)
        try:
            built = TaskSet(config.taskset, config).from_memory(task)
        except ValueError as error:
            raise UsageError(f"the task: {error}") from None
        return await run_alone(solo_spec(config), built, self, box)

    def run(self, task: str | Mapping[str, Any], **tables: Any) -> WireTrace:
        """Like `run_async`, but blocking. It also works where an event loop is already running, as in a notebook."""
        with contextlib.closing(LoopThread()) as thread:
            return thread.call(self.run_async(task, **tables))

    def _as_a_run(self, **tables: Any) -> RunConfig:
        try:
            return RunConfig.model_validate({"name": "solo", **tables, "env": {"agent": self.config}})
        except ValidationError as error:
            raise UsageError(describe(error.errors())) from None


def make_agent(config: AgentConfig | WireAgentConfig | Mapping[str, Any]) -> Agent:
    """Return the Agent for a seat's config: an `[env.agent]` table as a dict or a model, or `trace.agent.config`."""
    return Agent(AgentConfig.model_validate(config))
