"""Turns one Harbor task's folder into a task."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from ....configs.errors import UsageError, describe
from ....configs.loading import read_toml
from ....configs.run import RunConfig
from ....schemas.harbor import INNER_VARIABLE, MAIN_SERVICE, VARIABLE, HarborParts, McpServer
from ....schemas.task import Task, TaskInfo, WireTaskData
from ..answers.expected import check_columns
from .boxes import Boxes
from .files import TaskFiles
from .findings import Findings
from .settings import Settings
from .steps import Steps
from .task_hash import hash_task


class UnsupportedTask(UsageError):
    """A valid task that cannot be run the way Harbor would run it, or not with this config."""

    def __init__(self, folder: Path, causes: list[str]) -> None:
        super().__init__(f"{folder}: {'; '.join(dict.fromkeys(causes))}")
        self.causes = causes
        """Each is a phrase with its remedy, if it has one. It is worded the same for every task that it fits."""


def read_task(folder: Path, config: RunConfig) -> Task:
    """Raises UnsupportedTask, or UsageError if the folder is not a valid task."""
    try:
        return _build(folder, config)
    except ValidationError as error:
        raise UsageError(f"{folder / 'task.toml'}:\n  {describe(error.errors())}") from None
    except UnsupportedTask:
        raise
    except (ValueError, OSError) as error:
        raise UsageError(f"{folder}: {error}") from None


def _build(folder: Path, config: RunConfig) -> Task:
    # Going through JSON turns TOML's dates into text, as a column needs.
    settings = Settings.model_validate_json(json.dumps(read_toml(folder / "task.toml")))
    if settings.environment.os == "windows":  # Such a task has other scripts, so it would seem to be invalid.
        raise UnsupportedTask(folder, ["Windows is not supported"])
    files, findings = TaskFiles(folder), Findings()
    environment_files, boxes = files.pack("environment"), Boxes(files, config, findings)
    box, reader = boxes.of_agent(settings.environment, environment_files), Steps(files, settings, config, boxes)
    steps = reader.read(box, environment_files)
    image, build, box.image, box.build = box.image, box.build, None, None
    prompt, steps[0].prompt = steps[0].prompt, ""
    parts = HarborParts(
        folder=str(folder.resolve()),
        environment=box,
        verifier_boxes=reader.verifier_boxes,
        build_seconds=settings.environment.build_timeout_sec,
        steps=steps,
        strategy=settings.multi_step_reward_strategy,
        tests=reader.tests,
        solution=reader.solution,
        solution_env=settings.solution.env,
        mcp_servers=_mcp_servers(settings),
        skills_dir=settings.environment.skills_dir,
        warnings=findings.warnings,
    )
    _check_services(parts)
    _find_refusals(parts, files, config, findings)
    if findings.refusals:
        raise UnsupportedTask(folder, findings.refusals)
    data = WireTaskData.from_row(settings.metadata, {"id": folder.name, "prompt": prompt, "image": image})
    check_columns(data, config)
    digest = hash_task(data, parts, settings, environment_files)
    return Task(info=TaskInfo(type="HarborTask", key=folder.name, hash=digest, data=data), harbor=parts, build=build)


def _mcp_servers(settings: Settings) -> list[McpServer]:
    by_name = {server.name: server for server in settings.environment.mcp_servers}
    return [
        McpServer(name=name, transport=it.transport, command=[it.command, *it.args])
        if it.transport == "stdio"
        else McpServer(name=name, transport=it.transport, url=it.url, headers=it.headers)
        for name, it in by_name.items()
    ]


def _check_services(parts: HarborParts) -> None:
    for step in parts.steps:
        for service in (it.service for it in (*step.artifacts, *step.collect)):
            if service not in (MAIN_SERVICE, *parts.environment.sidecars):
                raise ValueError(f"task.toml names the service {service!r}, which docker-compose.yaml lacks")


def _find_refusals(parts: HarborParts, files: TaskFiles, config: RunConfig, findings: Findings) -> None:
    prefixes = ["", *(f"steps/{step.name}/" for step in parts.steps if step.name)]
    if any(files.has(f"{prefix}trajectory.json") for prefix in prefixes):
        findings.refusals.append("earlier context (trajectory.json) is not supported")
    if parts.has_steps and config.env.id == "user-sim":
        findings.refusals.append("under user-sim the user writes every turn, so it cannot run [[steps]]")
    networks = [parts.environment.network, *(step.agent.network for step in parts.steps)]
    if parts.environment.sidecars and any(network.mode == "allowlist" for network in networks):
        findings.warnings.append("under an allowlist, only the main service can reach the allowed hosts")
    for name in (server.name for server in parts.mcp_servers if server.name in (config.taskset.mcp_servers or {})):
        findings.refusals.append(f"the task has its own MCP server {name!r}; rename the one in taskset.mcp_servers")
    # A third party's task must not be able to read the worker's secrets.
    for name in _required_variables(parts, is_oracle=config.env.agent.harness.id == "oracle"):
        if name not in (config.taskset.forward_env or ()):
            findings.refuse_variable(name)


def _required_variables(parts: HarborParts, is_oracle: bool) -> Iterator[str]:
    tables = [box.env for box in (parts.environment, *parts.verifier_boxes)]
    tables += [step.verifier.env for step in parts.steps] + ([parts.solution_env] if is_oracle else [])
    found = [VARIABLE.fullmatch(value) for table in tables for value in table.values()]
    for server in () if is_oracle else parts.mcp_servers:
        found += [it for text in (server.url, *server.headers.values()) for it in INNER_VARIABLE.finditer(text)]
    return (wanted["name"] for wanted in found if wanted and wanted["default"] is None)
