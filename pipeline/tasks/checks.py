"""Checks that a run's tasks, harness and runtime are compatible, before anything is enqueued."""

from pathlib import Path

from ...configs.env import PRIMARY
from ...configs.errors import UsageError
from ...configs.run import RunConfig
from ...configs.runtime import ContainerConfig, ImageConfig, KubernetesConfig
from ...schemas.task import Task
from ...schemas.tree import Tree
from . import packing
from .harbor.folders import require_tasks
from .selection import SELECTION_KEYS

_ROW_TEMPLATES = (
    *("id", "prompt", "system_prompt", "followups", "files"),
    *("prompt_images", "messages", "choices", "answer"),
)
_FILE_SETTINGS = ("rows", "columns", "quotes")


def check_fit(config: RunConfig, is_harbor: bool, fed: bool) -> None:
    seat, taskset = config.env.agent, config.taskset
    for key in (key for key in SELECTION_KEYS if fed and getattr(taskset, key) is not None):
        raise UsageError(f"taskset.{key} chooses among stored tasks, and here a program submits them; remove it")
    if fed and taskset.skip_unsupported:
        raise UsageError(
            "taskset.skip_unsupported leaves out stored tasks, and here a program submits them; "
            "remove it, and catch the UsageError that submitting an unsupported task raises"
        )
    if taskset.path:
        refuse_mounting(config, Path(taskset.path), "the tasks")
    for role, other in config.env.seats().items():
        if role != PRIMARY and isinstance(other.runtime, ImageConfig) and other.runtime.dockerfile:
            raise UsageError(f"env.{role}.runtime.image: only env.agent can use a Dockerfile; name an image")
    if not is_harbor:
        needs_harbor = {
            "the oracle harness": seat.harness.id == "oracle",
            "taskset.forward_env": taskset.forward_env,
            "taskset.allow_host": taskset.allow_host,
            "taskset.skip_unsupported": taskset.skip_unsupported,
            "the verify reward's args.key": any(it.fn == "verify" and it.args for it in config.functions().values()),
        }
        for what in (what for what, used in needs_harbor.items() if used):
            raise UsageError(f"{what} is for Harbor tasks; point taskset.path at a folder of them, or remove it")
        return
    require_tasks(Path(taskset.path))
    for key in (key for key in _FILE_SETTINGS if getattr(taskset, key) is not None):
        raise UsageError(f"taskset.{key} is for a task file, and {taskset.path} is a folder of Harbor tasks; remove it")
    templates = [key for key in _ROW_TEMPLATES if getattr(taskset, key) is not None]
    for key in templates + (["verify.files"] if taskset.verify and taskset.verify.files else []):
        raise UsageError(
            f"taskset.{key} is a template over rows, and {taskset.path} is a folder of Harbor tasks; remove it"
        )
    if seat.runtime.type == "subprocess":
        raise UsageError(
            f"{taskset.path} is a folder, so it is read as Harbor tasks, which need their own /tests and /logs; "
            "set env.agent.runtime.type to docker, podman or bwrap"
        )


def refuse_mounting(config: RunConfig, path: Path, what: str) -> None:
    """Raise UsageError if `path`, a folder that no agent may see, is one of any seat's `harness.mounts`.

    A box can hide a folder inside a mount, but not the mount itself.
    """
    if not path.is_dir():
        return
    for role, seat in config.env.seats().items():
        if seat.runtime.type != "subprocess" and path.resolve() in {Path(it).resolve() for it in seat.harness.mounts}:
            raise UsageError(
                f"env.{role}.harness.mounts would show {what} in {path} to the agent; give them a folder of their own"
            )


def name_the_image(config: RunConfig) -> tuple[RunConfig, Tree | None]:
    """Return a copy of the config with a Dockerfile's path replaced by its image's name, and the files to build.

    If the config names no Dockerfile, the copy is unchanged and the files are None.
    """
    config = config.model_copy(deep=True)
    runtime = config.env.agent.runtime
    if not isinstance(runtime, ImageConfig) or not runtime.dockerfile:
        return config, None
    if isinstance(runtime, KubernetesConfig):
        raise UsageError("env.agent.runtime.image: Kubernetes builds no Dockerfile; push the image, and give its name")
    path = Path(runtime.dockerfile)
    try:
        build = packing.pack_build(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"env.agent.runtime.image: {error}") from None
    if (
        len(build) > 1
        and config.taskset.path
        and Path(config.taskset.path).is_relative_to(path if path.is_dir() else path.parent)
    ):
        raise UsageError(f"{path} copies files from a folder that holds the tasks too; give it a folder of its own")
    runtime.image = packing.image_name(build)
    return config, build


def missing_image(task: Task, config: RunConfig) -> str | None:
    """If the runtime needs an image and the task has none, say so in words that follow the task's name."""
    runtime = config.env.agent.runtime
    is_composed = task.harbor and task.harbor.environment.compose_defines_main
    if isinstance(runtime, ContainerConfig) and not (task.info.data.image or runtime.image or is_composed):
        return f"has no image for {runtime.type}; set env.agent.runtime.image"
    return None


def check_image(task: Task, config: RunConfig) -> None:
    if problem := missing_image(task, config):
        raise UsageError(f"task {task.info.key!r} {problem}")
