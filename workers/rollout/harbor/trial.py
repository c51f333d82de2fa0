"""Takes a seat's box through a Harbor task: its set-up, and for each step the preparation, artifacts and tests."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from ....configs.taskset import TasksetConfig
from ....schemas.harbor import HarborParts, Step
from ....schemas.tree import unpack
from ...failures import BoxError, SetupError
from ...harnesses.base import SessionContext, Solution
from ...host.process import describe_exit, uninterrupted
from ...redaction import tail
from ...runtimes.base import Runtime
from ..agent import BaseAgent
from ..reply_files import reply_files
from ..soundness import require_sound_box
from ..workspace import end_agent_processes
from . import artifacts, tests
from .mcp_servers import describe_server
from .plans import verifier_plans
from .results import StepResult, as_info
from .skills import give_skills
from .task_box import LOGS, TaskBox
from .variables import resolve


class Trial:
    def __init__(self, task: HarborParts, taskset: TasksetConfig, agent: BaseAgent, box: Runtime) -> None:
        self._task, self._taskset, self._agent = task, taskset, agent
        self._allowed = taskset.forward_env or ()
        self._main = TaskBox(box, task.environment, taskset)
        self._index = 0
        self._results: list[StepResult] = []
        self._refused_hosts: dict[str, None] = {}

    @property
    def step(self) -> Step:
        return self._task.steps[self._index]

    @property
    def has_more_steps(self) -> bool:
        """Whether another step follows the present one, as far as is known."""
        return self._index + 1 < len(self._task.steps) and not (self._results and self._results[-1].gate)

    @property
    def network_env(self) -> dict[str, str]:
        return self._main.env

    async def prepare(self) -> None:
        """Build the verifiers' images now, so that no agent's work is paid for and then cannot be judged."""
        for plan in verifier_plans(self._main.box.plan, self._task, self._taskset):
            await self._agent.new_box(plan).prepare()

    async def set_up(self) -> None:
        await self._main.set_up()

    async def begin_step(self) -> None:
        """Put the step's files in place, and run its set-up. Raises SetupError."""
        main, step = self._main, self.step
        if self._index:
            # The agent must not see the tests of the step before, nor be judged by what that step left.
            await main.box.write_entries(tests.TESTS, {}, emptied=True)
            for name in ("agent", "verifier", "artifacts"):
                await main.empty(f"{LOGS}/{name}")
            await main.enter(step.agent.user)
        if step.files:
            await main.box.write_entries(main.box.workspace, unpack(step.files))
        if "setup.sh" in step.files:
            script = shlex.quote(f"{main.box.workspace.rstrip('/')}/setup.sh")
            if status := (result := await main.run(f'"$(command -v bash || echo sh)" {script}')).exit_code:
                output = tail(result.stdout + result.stderr, 2000).strip()
                raise SetupError(f"the setup.sh of the step {step.name} {describe_exit(status)}:\n{output}")
        await main.wait_until_healthy(step.healthcheck)

    async def equip(self, context: SessionContext) -> SessionContext:
        """Give the box the network of the agent's phase, and return the context with what the task gives the agent."""
        task, main, step = self._task, self._main, self.step
        await main.enter(step.agent.user, step.agent.network)
        context = replace(context, env=context.env | main.env)
        if files := step.solution or task.solution:
            return replace(context, solution=Solution(unpack(files), resolve(task.solution_env, self._allowed)))
        servers = [await describe_server(main, server, self._allowed) for server in task.mcp_servers]
        skills = task.skills_dir and await give_skills(main.box, task.skills_dir, self._agent.harness.skills_folder)
        system_prompt = "\n\n".join(filter(None, (context.system_prompt, skills))) or None
        return replace(context, mcp_servers=[*context.mcp_servers, *servers], system_prompt=system_prompt)

    async def advance(self) -> bool:
        """After `verify`, begin the next step. Return False if there is none to run."""
        if not self.has_more_steps:
            return False
        self._index += 1
        try:
            await self.begin_step()
        except SetupError as error:
            # A set-up may build on the work of the step before. If that work was right, the fault is not the agent's.
            if min((self._results[-1].verdict or {}).values()) >= 1:
                raise
            self._index -= 1
            self._results[-1].gate = f"the next step could not start: {error}"
            return False
        return True

    async def verify(self, reply: str, stop_condition: str) -> None:
        """Collect the present step's artifacts and run its tests, unless that has been done."""
        if len(self._results) > self._index:
            return
        main, step, room = self._main, self.step, self._taskset.artifact_max_bytes
        result, is_separate = StepResult(step, stop_condition), step.verifier_box is not None
        await end_agent_processes(main.box, self._taskset)
        await main.enter(step.agent.user)
        collector = artifacts.Collector(main, step, artifacts.MAX_TRANSFER_BYTES if is_separate else room)
        await collector.collect(from_main=True)
        if is_separate and not self.has_more_steps:
            await main.box.end_processes()  # So that nothing of the agent's changes what the other services report.
        await collector.collect(from_main=False)
        if step.verifier_box is None:
            await self._run_tests(main, result, reply)
        else:
            async with self._verifier_box(step.verifier_box) as verifier:
                await artifacts.hand_over(collector.taken, verifier)
                await self._run_tests(verifier, result, reply)
                await require_sound_box(verifier.box, result.verify)
        result.verify |= {"failed_collect": collector.failed_commands} if collector.failed_commands else {}
        taken = {path: entry for it in collector.taken for path, entry in it.by_path().items()}
        result.artifacts = artifacts.within(taken, room)
        result.gate = result.failed_gate() if self.has_more_steps else None
        self._results.append(result)

    def info(self, kept: dict[str, Any]) -> dict[str, Any]:
        """Return the keys for the trace's `info`. `kept` has the files that `taskset.artifacts` names."""
        used = sum(file["size"] for file in kept.values() if "skipped" not in file)
        info = as_info(self._task, self._results, self._taskset.artifact_max_bytes - used)
        if self._taskset.artifacts:
            info["artifacts"] = kept | info.get("artifacts", {})
        refused = list(self._main.proxy.refused | self._refused_hosts)
        return info | ({"refused_hosts": refused} if refused else {})

    async def close(self) -> None:
        await self._main.proxy.close()

    async def _run_tests(self, box: TaskBox, result: StepResult, reply: str) -> None:
        step, config = self.step, self._taskset.verify
        if not config:
            return
        if files := reply_files(config, reply):
            await box.box.write_files(box.box.workspace, files)
        await box.enter(step.verifier.user, step.verifier.network)
        seconds = step.verifier.seconds or self._agent.config.timeout.finalize
        given = None if step.tests is None else self._task.tests | step.tests
        env = resolve(step.verifier.env, self._allowed)
        result.verify = await tests.run_tests(box, given, config.command, seconds, env)
        result.files = await tests.read_files(box.box, self._taskset.artifact_max_bytes)

    @contextlib.asynccontextmanager
    async def _verifier_box(self, index: int) -> AsyncIterator[TaskBox]:
        box = self._agent.new_box(verifier_plans(self._main.box.plan, self._task, self._taskset)[index])
        verifier, seconds = (
            TaskBox(box, self._task.verifier_boxes[index], self._taskset),
            self._agent.config.timeout.setup,
        )
        try:
            await box.prepare()
            try:
                async with asyncio.timeout(seconds + box.extra_start_seconds):
                    await box.start()
                async with asyncio.timeout(seconds):
                    await verifier.set_up()
            except OSError as error:
                reason = str(error) or f"it took over {seconds:g} s (env.agent.timeout.setup)"
                raise BoxError(f"the verifier's box did not start: {reason}") from None
            yield verifier
        finally:
            self._refused_hosts |= verifier.proxy.refused
            await uninterrupted(asyncio.gather(verifier.proxy.close(), box.close()))
