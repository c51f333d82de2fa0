"""Where the tasks come from, and what is done in the box around the agent's work."""

from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from .base import Config, Omitted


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
    """Templates, written only after the agent has gone."""
    keep_processes: bool = False
    """Leave running what the agent started, such as a server."""


class TasksetConfig(Config):
    path: str
    limit: Omitted[PositiveInt] = None
    # Jinja templates over the row. Each defaults to the column of its name.
    id: Omitted[str] = None
    prompt: Omitted[str] = None
    system_prompt: Omitted[str] = None
    followups: Omitted[Texts] = None
    files: Omitted[dict[str, str]] = None
    image: Omitted[str] = None

    setup: Texts = []
    """Shell commands that run before the agent starts. They are never templated."""
    verify: Omitted[VerifyConfig] = None
    artifacts: Annotated[list[Annotated[str, AfterValidator(_check_glob)]], BeforeValidator(_listed)] = []
    artifact_max_bytes: Annotated[int, Field(gt=0, le=32 * 2**20)] = 2**20
    """For all of a rollout's artifacts together."""
