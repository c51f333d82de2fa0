"""`rollstream doctor`"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, NamedTuple

from ..configs.agent import AgentConfig
from ..configs.endpoint import SCRIPTED_URL
from ..configs.errors import UsageError
from ..configs.registry import BUILT_IN, PRESETS, REMOTE_RUNTIMES
from ..pipeline.plan import Plan
from ..pipeline.redis.status import list_workers
from ..pipeline.redis.store import connect
from ..pipeline.sweep import Plans
from ..workers.failures import Failure
from ..workers.gateway.probe import probe_model
from ..workers.local.checks import check_rewards, check_variables, path_warnings, warn
from ..workers.local.harness_check import open_and_close
from ..workers.local.private_redis import find_server, private_redis
from ..workers.local.solo import make_agent
from ..workers.presets.base import default_preset
from ..workers.rollout.agent import agents_of
from ..workers.rollout.flow_loading import find_flow
from ..workers.runtimes.limits.chosen import KEYS
from ..workers.runtimes.namespace import unshare_command
from ..workers.runtimes.supervised import Supervised
from .exits import Exit
from .formatting import counted
from .logs import set_up_logging
from .startup import run_with_children
from .terminal import show

OK, WARNING, FAILED, ABSENT = "ok", "warning", "FAILED", "-"


class Check(NamedTuple):
    mark: str
    what: str
    detail: str


def doctor(config: str | None, overrides: Mapping[str, str], url: str | None) -> int:
    if overrides and not config:
        raise UsageError(
            f"--{next(iter(overrides))} overrides a config's key; name a config, as in `rollstream doctor demo`"
        )

    async def examine() -> bool:
        healthy = True
        for checks in (_redis(url), _config(config, overrides) if config else _host()):
            async for check in checks:
                detail = check.detail.strip().replace("\n", "\n" + " " * 24)
                show(f"{check.mark:<8}{check.what:<15} {detail}")
                healthy &= check.mark != FAILED
        return healthy

    set_up_logging()
    return Exit.OK if run_with_children(examine()) else Exit.FAILURES


async def _redis(url: str | None) -> AsyncIterator[Check]:
    try:
        if url:
            async with connect(url) as store:
                stages = [worker.stage for worker in await list_workers(store)]
            counts = ", ".join(f"{stages.count(stage)} {stage}" for stage in ("session", "scorer", "sink"))
            yield Check(OK, "Redis", f"{store.label} answers; its workers: {counts}")
        elif server := find_server():
            async with private_redis(server) as (address, _), connect(address):
                pass
            yield Check(OK, "Redis", f"`run` starts its own from {server}; for a fleet, set REDIS_URL")
        else:
            yield Check(ABSENT, "Redis", "`run` uses fakeredis; to watch live or add workers, install redis-server")
    except UsageError as problem:
        yield Check(FAILED, "Redis", str(problem))


async def _host() -> AsyncIterator[Check]:
    """Check every built-in runtime and preset. Without a config none is required, so a missing one is not a failure."""
    for name in BUILT_IN["runtime"]:
        try:
            box = make_agent({"harness": {"id": "oracle"}, "runtime": {"type": name}}).new_box()
            box.check_host()
            if name in REMOTE_RUNTIMES:
                yield Check(OK, name, "has its SDK and credentials; to boot a box, run `rollstream doctor CONFIG`")
            elif name == "subprocess" and not unshare_command():
                yield Check(OK, name, "works, but with no PID namespaces; see the manual's clean-up")
            else:
                yield Check(OK, name, "works")
            if isinstance(box, Supervised):
                for check in _limits(box):
                    yield check
        except Failure as problem:
            yield Check(ABSENT, name, str(problem))
    for name in PRESETS:
        try:
            default_preset(name).check_host()
            yield Check(OK, name, "installed")
        except Failure as problem:
            yield Check(ABSENT, name, str(problem))
    yield Check(ABSENT, "model", "to check an endpoint, tasks and an agent too, run `rollstream doctor CONFIG`")


def _limits(box: Supervised[Any]) -> Iterator[Check]:
    what, obstacles = f"{box.config.type} limits", box.obstacles()
    if enforced := [key for key in KEYS if key not in obstacles]:
        yield Check(OK, what, f"enforces {', '.join(enforced)}")
    yield from (Check(ABSENT, what, f"cannot enforce {key}: {reason}") for key, reason in obstacles.items())


async def _config(config: str, overrides: Mapping[str, str]) -> AsyncIterator[Check]:
    try:
        plans = Plans.load(config, overrides)
    except UsageError as problem:
        yield Check(FAILED, "config", str(problem))
        return
    for plan in plans.runs:
        if plans.is_sweep:
            yield Check(ABSENT, "run", plan.spec.name)
        async for check in _run(plan):
            yield check


async def _run(plan: Plan) -> AsyncIterator[Check]:
    try:
        warn(path_warnings(plan))
        await check_rewards(plan.spec, scored_here=True)
        check_variables(plan.spec, with_agent=False)
        find_flow(plan.spec)
    except (UsageError, Failure) as problem:
        yield Check(FAILED, "config", str(problem))
        return
    yield Check(OK, "config", f"{counted(plan.spec.tasks, 'task')}, {counted(plan.total, 'rollout')}")
    for role, agent in agents_of(plan.spec.config.env).items():
        try:
            agent.check_host()
            problem, protocol = await open_and_close(plan.spec, next(iter(plan.tasks)), role)
        except Failure as failure:
            problem, protocol = str(failure), None
        started = f"{agent.config.harness.id} starts in a {agent.config.runtime.type} box"
        yield Check(FAILED if problem else OK, role, problem or started)
        if not problem and isinstance(box := agent.new_box(), Supervised):
            for check in _limits(box):
                yield check
        if protocol and protocol.messages:
            yield Check(WARNING if protocol.departures else OK, f"{role}'s ACP", "\n".join(protocol.lines()))
        has_tools = agent.config.harness.id != "chat" or bool(plan.spec.config.taskset.mcp_servers)
        for url in agent.config.client.urls if agent.config.client else [""]:
            yield await _model(role, agent.config, url, has_tools)


async def _model(role: str, seat: AgentConfig, url: str, has_tools: bool) -> Check:
    what = f"{role}'s model" + (f" at {url}" if seat.client and seat.client.replicas else "")
    if not seat.client or not seat.model:
        return Check(ABSENT, what, "the seat has none, so the agent brings its own")
    if seat.client.base_url == SCRIPTED_URL:
        return Check(OK, what, "scripted")
    started = asyncio.get_running_loop().time()
    try:
        api, called_tool = await probe_model(seat, url, has_tools)
    except Failure as problem:
        return Check(
            FAILED,
            what,
            f"{problem}\nCheck that the server is running, and check env.{role}.model and env.{role}.client.",
        )
    answered = f"{seat.model} answered over {api} in {asyncio.get_running_loop().time() - started:.1f} s"
    if has_tools and not called_tool:
        remedy = "Check that the model can call tools, and that the server's tool parser is on."
        return Check(WARNING, what, f"{answered}, but did not call the tool that it was asked to\n{remedy}")
    return Check(OK, what, answered + (", called a tool and took its result" if called_tool else ""))
