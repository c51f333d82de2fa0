"""Builds the BoxPlan for a seat's box from the task, the task set and the harness."""

from dataclasses import replace
from pathlib import Path

from ...configs.taskset import TasksetConfig
from ...schemas.job import RunSpec
from ...schemas.task import Task
from ..runtimes.base import BoxPlan, Needs
from .harbor.tests import resolve


def plan_box(spec: RunSpec, taskset: TasksetConfig, task: Task, needs: Needs, is_primary: bool) -> BoxPlan:
    image = task.info.data.image
    for server in (taskset.mcp_servers or {}).values():
        needs += Needs.of_command(server.command or [])
    sources = [str(Path(spec.config_dir, name)) for name in spec.sources]
    task_files = spec.provenance.task_files if spec.provenance else ()
    plan = BoxPlan(
        needs=needs,
        # Hide the task set, the reward and flow sources, and the two likeliest folders for a separate sink's results.
        # `rollstream run` also hides its own output folder, wherever that is.
        hidden=[*filter(None, [taskset.path]), *task_files, *sources, f"{spec.config_dir}/runs", "runs"],
        image=image,
        build=task.build or (spec.build if is_primary and not image else None),
    )
    if not (harbor := task.harbor):
        return plan
    return replace(
        plan,
        hidden=[*plan.hidden, harbor.folder, str(Path(harbor.folder).parent)],
        build_seconds=harbor.build_seconds,
        env=resolve(harbor.env, taskset.forward_env or ()),
        workdir=harbor.workdir,
        last_workdir="/",
        user=harbor.agent_user,
        cpu=harbor.cpu,
        memory=harbor.memory,
        network=harbor.network,
        runs_entrypoint=True,
    )
