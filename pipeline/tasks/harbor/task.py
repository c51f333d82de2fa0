"""Turns one Harbor task's folder into a task."""

import hashlib
import json
import re
from pathlib import Path

from pydantic import ValidationError

from ....configs.errors import UsageError, describe
from ....configs.loading import read_text, read_toml
from ....configs.run import RunConfig
from ....schemas.task import VARIABLE, HarborParts, Task, TaskInfo, Tree, WireTaskData
from .. import packing
from ..answers.expected import check_columns
from .settings import Settings

_CANARY_LINES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE)
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")


class UnsupportedTask(UsageError):
    """A valid task that cannot be run the way Harbor would run it, or not with this config."""

    def __init__(self, folder: Path, causes: list[str]) -> None:
        super().__init__(f"{folder}: {'; '.join(causes)}")
        self.causes = causes
        """Each is a phrase with its remedy, if it has one. It is worded the same for every task that it fits."""


def read_task(folder: Path, config: RunConfig) -> Task:
    """Raises UnsupportedTask, or UsageError if the folder is not a valid task."""
    return _Reader(config)._read(folder)


class _Reader:
    def __init__(self, config: RunConfig) -> None:
        self._config = config

    def _read(self, folder: Path) -> Task:
        try:
            return self._build(folder)
        except ValidationError as error:
            raise UsageError(f"{folder / 'task.toml'}:\n  {describe(error.errors())}") from None
        except UnsupportedTask:
            raise
        except (ValueError, OSError) as error:
            raise UsageError(f"{folder}: {error}") from None

    def _build(self, folder: Path) -> Task:
        settings = Settings.model_validate_json(json.dumps(read_toml(folder / "task.toml")))
        _refuse_unsupported(folder, settings)
        self._check_variables(settings)
        if not (prompt := _CANARY_LINES.sub("", read_text(folder / "instruction.md"))).strip():
            raise ValueError("instruction.md is empty; fill it in or remove the task")
        files = packing.pack(folder / "environment", folder) if (folder / "environment").is_dir() else {}
        image, build = self._image(settings, files)
        parts = self._parts(folder, settings, {} if "Dockerfile" in files else files)
        given = {"id": folder.name, "prompt": prompt, "image": image}
        data = WireTaskData.from_row(settings.metadata, given)
        check_columns(data, self._config)
        packed = [packing.digest(tree) for tree in (parts.tests, parts.solution, parts.workspace, files)]
        # The hash leaves out the verifier's and the build's timeouts, so that they may change on a resume.
        decisive = parts.model_dump(
            exclude={"folder", "tests", "solution", "workspace", "verifier_seconds", "build_seconds"}
        )
        content = json.dumps([data.model_dump(), decisive, packed], sort_keys=True)
        info = TaskInfo(
            type="HarborTask", key=folder.name, hash=hashlib.sha256(content.encode()).hexdigest(), data=data
        )
        return Task(info=info, harbor=parts, build=build)

    def _image(self, settings: Settings, files: Tree) -> tuple[str | None, Tree | None]:
        """Return the task's image and the files to build it from.

        bwrap builds no image, but it reads the Dockerfile, so it gets the files whenever the task has a Dockerfile.
        """
        config, has_dockerfile = self._config, "Dockerfile" in files
        named = config.taskset.image or settings.environment.docker_image
        if config.env.agent.runtime.type == "bwrap":
            return named, files if has_dockerfile else None
        return (packing.image_name(files), files) if has_dockerfile and not named else (named, None)

    def _parts(self, folder: Path, settings: Settings, workspace: Tree) -> HarborParts:
        environment, seat = settings.environment, self._config.env.agent
        ours = seat.timeout.model_fields_set
        return HarborParts(
            folder=str(folder.resolve()),
            tests=_pack_with_script(folder, "tests", "test.sh"),
            solution=_pack_with_script(folder, "solution", "solve.sh") if seat.harness.id == "oracle" else {},
            workspace=workspace,
            agent_seconds=None if "rollout" in ours else settings.agent.timeout_sec,
            verifier_seconds=None if "finalize" in ours else settings.verifier.timeout_sec,
            build_seconds=environment.build_timeout_sec,
            agent_user=settings.agent.user,
            verifier_user=settings.verifier.user,
            env=environment.env,
            verifier_env=settings.verifier.env,
            solution_env=settings.solution.env,
            workdir=environment.workdir,
            cpu=environment.cpus,
            memory=environment.memory_mb and environment.memory_mb / 1024,
            network=environment.network_mode == "public",
            healthcheck=environment.healthcheck,
        )

    def _check_variables(self, settings: Settings) -> None:
        """Raise ValueError if the task needs a worker's variable that `taskset.forward_env` does not list.

        This keeps a third-party task from reading the worker's secrets.
        """
        tables = [settings.environment, settings.verifier]
        tables += [settings.solution] if self._config.env.agent.harness.id == "oracle" else []
        for value in (value for table in tables for value in table.env.values()):
            wanted = VARIABLE.fullmatch(value)
            if wanted and wanted["default"] is None and wanted["name"] not in (self._config.taskset.forward_env or ()):
                raise ValueError(f"the task reads {wanted['name']} from the worker; allow that in taskset.forward_env")


def _refuse_unsupported(folder: Path, settings: Settings) -> None:
    found = list(settings.unsupported())
    found += [
        f"docker compose (environment/{name})" for name in _COMPOSE_FILES if (folder / "environment" / name).exists()
    ]
    found += ["earlier context (trajectory.json)"] if (folder / "trajectory.json").exists() else []
    if found:
        raise UnsupportedTask(folder, [f"{it} is not supported" for it in found])


def _pack_with_script(task: Path, folder: str, script: str) -> Tree:
    if not (path := task / folder / script).is_file():
        raise ValueError(f"{folder}/{script} is missing; add it, or move this task out of the folder")
    with path.open("rb") as file:
        first_line = file.readline(4096)
    if first_line.endswith(b"\r\n") or first_line.startswith((b"\xef\xbb\xbf", b"\xff\xfe")):
        raise ValueError(f"{folder}/{script} has Windows line ends or a BOM; save it as UTF-8 with LF and no BOM")
    tree = packing.pack(task / folder, task)
    return tree | {script: packing.file_entry(path, executable=True)}
