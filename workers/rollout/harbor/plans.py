"""Adds what a Harbor task asks of its boxes to their plans."""

from collections.abc import Iterable
from dataclasses import replace

from ....configs.taskset import TasksetConfig
from ....schemas.harbor import Environment, HarborParts, Phase
from ...redaction import read_variable
from ...runtimes.base import BoxPlan, Compose, Needs
from .variables import resolve


def agent_plan(plan: BoxPlan, task: HarborParts, taskset: TasksetConfig) -> BoxPlan:
    phases = [step.agent for step in task.steps] + [it.verifier for it in task.steps if it.verifier_box is None]
    return _plan(plan, task, task.environment, phases, taskset)


def verifier_plans(agents: BoxPlan, task: HarborParts, taskset: TasksetConfig) -> list[BoxPlan]:
    """Return a plan for each of the task's `verifier_boxes`, given the plan of the agent's box."""
    plans = []
    for index, box in enumerate(task.verifier_boxes):
        plan = replace(agents, image=box.image, build=box.build) if box.has_own_image else agents
        phases = [step.verifier for step in task.steps if step.verifier_box == index]
        plans.append(_plan(replace(plan, needs=Needs()), task, box, phases, taskset))
    return plans


def _plan(
    plan: BoxPlan, task: HarborParts, box: Environment, phases: Iterable[Phase], taskset: TasksetConfig
) -> BoxPlan:
    allowed, phases = taskset.forward_env or (), list(phases)
    env, is_connected, compose = resolve(box.env, allowed), box.network.mode == "public", None
    if box.compose:
        variables = {name: read_variable(name, "taskset.forward_env") for name in allowed} | env
        compose = Compose(f"{task.folder}/{box.folder}", variables, taskset.allow_host or ())
    return replace(
        plan,
        build_seconds=task.build_seconds,
        env=env,
        workdir=box.workdir,
        last_workdir="/",
        user=phases[0].user,
        cpu=box.cpu,
        memory=box.memory,
        disk=box.disk,
        gpus=box.gpus,
        network=is_connected,
        network_changes=any((phase.network.mode == "public") != is_connected for phase in phases),
        compose=compose,
        runs_entrypoint=True,
    )
