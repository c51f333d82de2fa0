"""Builds the BoxPlan for a seat's box from the task, the task set and the harness."""

from pathlib import Path

from ...configs.paths import git_cache
from ...configs.taskset import TasksetConfig
from ...schemas.job import RunSpec
from ...schemas.task import Task
from ..runtimes.base import BoxPlan, Needs
from .harbor.plans import agent_plan


def plan_box(spec: RunSpec, taskset: TasksetConfig, task: Task, needs: Needs, is_primary: bool) -> BoxPlan:
    image, harbor = task.info.data.image, task.harbor
    for server in (taskset.mcp_servers or {}).values():
        needs += Needs.of_command(server.command or [])
    sources = [str(Path(spec.config_dir, name)) for name in spec.sources]
    tasks = [*filter(None, [taskset.path]), *(spec.provenance.task_files if spec.provenance else ())]
    tasks += [harbor.folder, str(Path(harbor.folder).parent)] if harbor else []
    tasks += [str(git_cache())] if spec.provenance and spec.provenance.revision else []
    plan = BoxPlan(
        needs=needs,
        # Hide the task set, the reward and flow sources, and the two likeliest folders for a separate sink's results.
        # `rollstream run` also hides its own output folder, wherever that is.
        hidden=[*tasks, *sources, f"{spec.config_dir}/runs", "runs"],
        image=image,
        run=spec.name,
        seconds=_seconds(spec, task),
        build=task.build or (spec.build if is_primary and not image else None),
    )
    return agent_plan(plan, harbor, taskset) if harbor else plan


def _seconds(spec: RunSpec, task: Task) -> float:
    """A box stays open while the other seats work, so their limits count too."""
    limits = [seat.timeout for seat in spec.config.env.seats().values()]
    of_seats = sum(limit.setup + limit.rollout + limit.finalize for limit in limits)
    steps = task.harbor.steps if task.harbor else []
    return of_seats * max(1, len(steps)) + sum((it.agent.seconds or 0) + (it.verifier.seconds or 0) for it in steps)
