"""Sets up the task in the box before the agent starts, and verifies and collects its work after it has ended."""

import re
from typing import Any

from ...configs.taskset import TasksetConfig, VerifyConfig
from ...schemas.task import Task
from ..failures import NotInstalled, SetupError
from ..host.process import describe_exit
from ..redaction import tail
from ..runtimes.base import Finished, Runtime
from .reply_files import reply_files

COMMAND_NOT_FOUND = 127


async def set_up(box: Runtime, task: Task, config: TasksetConfig, env: dict[str, str]) -> None:
    if files := task.info.data.files:
        await box.write_files(box.workspace, files)
    for command in config.setup:
        result = await box.run(["sh", "-c", command], env=env)
        if result.exit_code:
            output = tail(result.stdout + result.stderr, 2000).strip()
            raise SetupError(f"the setup command {command!r} {describe_exit(result.exit_code)}:\n{output}")


async def gather_evidence(
    box: Runtime, task: Task, config: TasksetConfig, timeout: float, reply: str
) -> dict[str, Any]:
    """Run the verify command and collect the artifacts. Return `verify` and `artifacts` for the trace's `info`."""
    evidence: dict[str, Any] = {}
    await end_agent_processes(box, config)
    if config.verify:
        if files := reply_files(config.verify, reply):
            await box.write_files(box.workspace, files)
        await box.write_files(box.workspace, task.hidden_files)
        evidence["verify"] = await _verify(box, config.verify, timeout)
    if config.artifacts:
        evidence["artifacts"] = await collect_artifacts(box, task, config)
    return evidence


async def end_agent_processes(box: Runtime, config: TasksetConfig) -> None:
    """End what the agent left running, unless the config keeps that, and make sure that the tests can start."""
    if not (config.verify and config.verify.keep_processes):
        await box.end_processes()
    await box.make_room()


async def collect_artifacts(box: Runtime, task: Task, config: TasksetConfig) -> dict[str, Any]:
    if not config.artifacts:
        return {}
    # End all processes first, so that none can replace a file with a symlink while we read it.
    await box.end_processes()
    return await box.collect(config.artifacts, config.artifact_max_bytes, task.hidden_files)


async def _verify(box: Runtime, config: VerifyConfig, timeout: float) -> dict[str, Any]:
    result = await box.run(["sh", "-c", config.command], timeout)
    # Fail if the verify command's program is missing. Otherwise every agent would score zero on this worker.
    if result.exit_code == COMMAND_NOT_FOUND and (program := _missing_program(config.command, result.stderr)):
        raise NotInstalled(f"the verify command needs {program!r}, which this worker lacks; install it")
    return describe_result(result)


def describe_result(result: Finished) -> dict[str, Any]:
    timed_out = result.exit_code is None
    return {"exit_code": result.exit_code, "timed_out": timed_out, "stdout": result.stdout, "stderr": result.stderr}


def _missing_program(command: str, stderr: str) -> str | None:
    """Return a program that the command names and that the shell did not find, or None.

    A relative path such as ./solution does not count, because the agent was meant to create that file.
    """
    words = re.split(r"""[\s;&|()'"`]+""", command)
    reported = re.findall(r"^sh: (?:(?:line )?\d+: )?(\S+): (?:command not found|not found|No such file)", stderr, re.M)
    return next((name for name in reported if name in words and (name.startswith("/") or "/" not in name)), None)
