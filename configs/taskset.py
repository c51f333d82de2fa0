"""The config of a task set: where the tasks come from, and what runs in the box before and after the agent."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from .base import Config, Name, Omitted, VariableName
from .endpoint import check_url
from .resume import MayChange


def check_workspace_path(path: str) -> str:
    pure = PurePosixPath(path)
    if pure.is_absolute() or ".." in pure.parts or not pure.parts or "\0" in path:
        raise ValueError(f"{path!r} is not inside the workspace; use a relative path without '..'")
    return path


def _check_glob(pattern: str) -> str:
    if any("**" in part and part != "**" for part in pattern.split("/")):
        raise ValueError(f"in {pattern!r}, '**' must be a whole part of the path, as in '**/*.py'")
    return check_workspace_path(pattern)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Texts = Annotated[list[str], BeforeValidator(_listed)]


class VerifyConfig(Config):
    command: Annotated[str, Field(min_length=1)]
    """A shell command. It is never templated: row text reaches it through `files`."""
    files: dict[str, str] = {}
    """Templates for files, by path. They are written only after the agent has exited."""
    keep_processes: bool = False
    """Whether processes that the agent started, such as a server, keep running during the verify command."""


class McpServerConfig(Config):
    command: Omitted[Annotated[list[str], Field(min_length=1)]] = None
    """A stdio server, which the agent starts in its box."""
    env: dict[VariableName, str] = {}
    url: MayChange[Omitted[Annotated[str, AfterValidator(check_url)]]] = None
    """A streamable HTTP server, which the agent reaches through the gateway."""
    api_key_var: MayChange[Omitted[VariableName]] = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command`, for a stdio server, or `url`, for an HTTP one")
        if self.command and self.api_key_var:
            raise ValueError("the agent starts a stdio server, and would see its key; serve it over HTTP instead")
        if self.url and self.env:
            raise ValueError("`env` is for a server that has a `command`; remove it")
        return self


class TasksetConfig(Config):
    """The keys that produce tasks may change on a resume, because the producer compares the tasks themselves."""

    path: MayChange[str] = ""
    """The task file, or the folder of Harbor tasks. Empty if a program submits the tasks."""
    limit: MayChange[Omitted[PositiveInt]] = None
    # Jinja templates over the row. Each defaults to the column of its name.
    id: MayChange[Omitted[str]] = None
    prompt: MayChange[Omitted[str]] = None
    system_prompt: MayChange[Omitted[str]] = None
    followups: MayChange[Omitted[Texts]] = None
    files: MayChange[Omitted[dict[str, str]]] = None
    image: MayChange[Omitted[str]] = None
    prompt_images: MayChange[Omitted[Texts]] = None
    """Templates that each give a picture, as a data URL or a path relative to the task file's folder.

    Unlike the templates above, this one does not default to a column.
    """

    forward_env: MayChange[Omitted[list[VariableName]]] = None
    """The worker's environment variables that Harbor tasks may read."""
    mcp_servers: Omitted[dict[Name, McpServerConfig]] = None
    setup: Texts = []
    """Shell commands that run before the agent starts. They are never templated."""
    verify: Omitted[VerifyConfig] = None
    artifacts: Annotated[list[Annotated[str, AfterValidator(_check_glob)]], BeforeValidator(_listed)] = []
    artifact_max_bytes: Annotated[int, Field(gt=0, le=32 * 2**20)] = 2**20
    """The limit on the total size of one rollout's artifacts."""
