"""`--dry-run`, of `run` and `submit`."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from ..configs.run import RunConfig
from ..pipeline.plan import Plan
from ..pipeline.sweep import Plans
from ..pipeline.tasks.answers.expected import expected_answers
from ..schemas.task import Task
from ..workers.local.checks import check_rewards
from .exits import Exit
from .formatting import counted
from .startup import run_with_children
from .terminal import say, show, table

MAX_TEXT_CHARACTERS = 4000


def check_and_show(plans: Plans) -> int:
    run_with_children(check_rewards(*(plan.spec for plan in plans.runs), scored_here=False))
    if plans.is_sweep:
        _show_sweep(plans)
    else:
        _show_run(plans.runs[0])
    return Exit.OK


def _resolved(plan: Plan) -> dict[str, Any]:
    return plan.spec.config.model_dump() | {"taskset": plan.config.taskset.model_dump()}


def _show_sweep(plans: Plans) -> None:
    show(json.dumps({"sweep": plans.name, "runs": [_resolved(plan) for plan in plans.runs]}, indent=2))
    labels = [plan.spec.sweep.values if plan.spec.sweep else {} for plan in plans.runs]
    rows = [(it.spec.name, *its.values(), it.spec.tasks, it.total) for it, its in zip(plans.runs, labels, strict=True)]
    say(table([("run", *labels[0], "tasks", "rollouts"), *rows]))
    say(f"The sweep is valid: {counted(len(rows), 'run')}, {counted(plans.total, 'rollout')}.")


def _show_run(plan: Plan) -> None:
    show(json.dumps(_resolved(plan), indent=2))
    if plan.first:
        say(f"The first task is {plan.first.info.key}.")
        for heading, parts in (("The agent gets:", _given), ("It is judged by:", _judged_by)):
            if found := list(parts(plan.first, plan.config)):
                say("\n".join([heading, *(_part(label, text) for label, text in found)]))
    say(f"The config is valid: {counted(plan.spec.tasks, 'task')}, {counted(plan.total, 'rollout')}.")


def _given(task: Task, config: RunConfig) -> Iterator[tuple[str, str]]:
    data = task.info.data
    yield from ((f"file {path}", text) for path, text in data.files.items())
    yield from [("system", data.system_prompt)] if data.system_prompt else []
    yield from ((message["role"], message["content"]) for message in data.earlier_messages)
    yield "the simulated user's situation" if config.env.id == "user-sim" else "user", data.prompt
    for url in task.images:
        kind, _, encoded = url.removeprefix("data:").partition(";base64,")
        yield "picture", f"{kind}, {len(encoded.rstrip('=')) * 3 // 4:,} bytes"
    yield from (("user, after a reply", text) for text in data.followups)


def _judged_by(task: Task, config: RunConfig) -> Iterator[tuple[str, str]]:
    yield from ((f"{key} expects", answer) for key, answer in expected_answers(task.info.data, config).items())
    yield from ((f"verify file {path}", text) for path, text in task.hidden_files.items())
    yield from [("verify command", config.taskset.verify.command)] if config.taskset.verify else []


def _part(label: str, text: str) -> str:
    if (extra := len(text) - MAX_TEXT_CHARACTERS) > 0:
        half = MAX_TEXT_CHARACTERS // 2
        text = f"{text[:half]}\n[{extra:,} characters are not shown here]\n{text[-half:]}"
    text = text.replace("\r\n", "\n").rstrip("\n")
    return f"  {label}:\n{textwrap.indent(text, '    ')}" if "\n" in text else f"  {label}: {text}"
