"""`rollstream debug`"""

import logging
from collections.abc import Mapping, Sequence

from ..configs.env import WireEnvConfig
from ..configs.errors import UsageError
from ..configs.loading import find_config, load_source
from ..pipeline.files.base import Location
from ..pipeline.files.opening import open_files
from ..pipeline.plan import Plan
from ..pipeline.results.folder import RunFolder
from ..pipeline.results.segments import TRACES
from ..schemas.job import RunSpec
from ..schemas.task import Task
from ..schemas.trace import WireTrace
from ..workers.failures import NotInstalled
from ..workers.harnesses.debug import DebugHarness
from ..workers.local.checks import box_warnings, check_rewards, check_variables, warn
from ..workers.local.solo import make_agent, run_alone
from ..workers.runtimes.mounts import hide
from .exits import exit_status
from .logs import set_up_logging
from .startup import run_with_children
from .terminal import say

log = logging.getLogger(__name__)

# In effect no time limit, since a person is working in the box.
DEBUG_TIMEOUT_SECONDS = 7 * 24 * 3600


def debug(config: str, overrides: Mapping[str, str], task_id: str, out: Location, command: Sequence[str]) -> int:
    set_up_logging()
    plan = Plan(*load_source(config, overrides), only=task_id)
    assert plan.first
    for warning in plan.first.harbor.warnings if plan.first.harbor else ():
        log.warning("%s", warning)
    spec, task = _without_the_agent(plan.spec, plan.first)
    agent = make_agent(spec.config.env.agent)
    agent.harness = DebugHarness(agent.harness, command)
    check_variables(spec)
    try:
        agent.check_host()
    except NotInstalled as error:
        raise UsageError(str(error)) from None
    warn(box_warnings(plan))
    (files := open_files(out)).prepare()
    hide(files.location, find_config(config))

    async def work() -> WireTrace:
        await check_rewards(spec, scored_here=True)
        say(f"Booting the box of task {task_id}." + ("" if command else " Exit the shell to run the verify step."))
        trace = await run_alone(spec, task, agent)
        trace.agent.name, trace.agent.trainable = "debug", False
        trace.info.setdefault("image_cached", None)
        return trace

    trace = run_with_children(work())
    folder = _save(spec, trace, RunFolder(files / spec.name))
    if verify := trace.info.get("verify"):
        say(f"{verify['stdout']}{verify['stderr']}".rstrip() or "The verify command printed nothing.")
    error = trace.errors[-1] if trace.errors else None
    say(f"{error.type}: {error.message}" if error else f"Reward: {trace.reward}")
    say(f"Trace: {folder.traces_path}")
    return exit_status(failures=not trace.ok)


def _without_the_agent(spec: RunSpec, task: Task) -> tuple[RunSpec, Task]:
    """Return copies of the spec and task with no follow-ups, no model, no MCP servers and a week's time limit."""
    spec, task = spec.model_copy(deep=True, update={"tasks": 1}), task.model_copy(deep=True)
    config, seat = spec.config, spec.config.env.agent
    config.name, config.rollouts, config.taskset.mcp_servers = f"{config.name[:94]}-debug", 1, None
    seat.model, seat.client, seat.timeout.rollout = None, None, DEBUG_TIMEOUT_SECONDS
    config.env = WireEnvConfig(agent=seat)
    task.info.data.followups = []
    if task.harbor:
        task.harbor.mcp_servers = []
        for step in task.harbor.steps:
            step.agent.seconds = None
    return spec, task


def _save(spec: RunSpec, trace: WireTrace, folder: RunFolder) -> RunFolder:
    if folder.files.exists():
        with folder.files.lock("run"):
            folder.move_aside()
    with folder.files.drafting() as draft:
        RunFolder(draft).write_spec(spec)
        (draft / TRACES).write_bytes(trace.to_json() + b"\n")
        RunFolder(draft).summarise(spec.uid)
    return folder
