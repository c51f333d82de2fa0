"""The config of a task set: where the tasks come from, and what runs in the box before and after the agent."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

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


def _check_columns(columns: list[str]) -> list[str]:
    if not (named := list(filter(None, columns))) or len(set(named)) < len(named):
        raise ValueError('give each column a name of its own, or "" to leave it out')
    return columns


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _listed_ids(value: Any) -> Any:
    return [str(item) if type(item) is int else item for item in (value if isinstance(value, list) else [value])]


NonEmpty = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Ids = Annotated[list[str], BeforeValidator(_listed_ids)]
WorkspacePath = Annotated[str, AfterValidator(check_workspace_path)]


class VerifyConfig(Config):
    command: NonEmpty
    """A shell command. It is never templated: row text reaches it through `files`."""
    files: dict[str, str] = {}
    """Templates for files, by path. They are written only after the agent has exited."""
    keep_processes: bool = False
    """Whether processes that the agent started, such as a server, keep running during the verify command."""
    reply_file: Omitted[WorkspacePath] = None
    """Where to write the last reply before the command runs."""
    code_file: Omitted[WorkspacePath] = None
    """Where to write the last reply's last fenced code block, or all of the reply if it has none."""

    @model_validator(mode="after")
    def _paths_differ(self) -> Self:
        taken = [PurePosixPath(path) for path in self.files]
        for path in map(PurePosixPath, filter(None, (self.reply_file, self.code_file))):
            if any(path.is_relative_to(other) or other.is_relative_to(path) for other in taken):
                raise ValueError(f"{str(path)!r} clashes with another of the verify files; give each a path of its own")
            taken.append(path)
        return self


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
    """A task file, a glob, a saved data set, an hf:// path, a git URL or a folder of Harbor tasks.

    Empty if a program submits the tasks.
    """
    rows: MayChange[Omitted[NonEmpty]] = None
    """The key of a JSON object that holds the rows."""
    columns: MayChange[Omitted[Annotated[list[str], AfterValidator(_check_columns)]]] = None
    """The names of the columns of a table that has no header."""
    quotes: MayChange[Omitted[bool]] = None
    """Whether a quote at the start of a table's cell encloses the cell. If false, every quote is text."""

    # The selection, in the order in which it applies.
    include: MayChange[Omitted[Annotated[Ids, Field(min_length=1)]]] = None
    exclude: MayChange[Omitted[Ids]] = None
    where: MayChange[Omitted[NonEmpty]] = None
    """A Jinja expression over the row."""
    shuffle: MayChange[Omitted[int]] = None
    """A seed."""
    limit: MayChange[Omitted[PositiveInt]] = None
    skip_unsupported: MayChange[Omitted[bool]] = None
    """Whether to leave out those of the chosen Harbor tasks that are valid but cannot be run."""

    messages: MayChange[Omitted[NonEmpty]] = None
    """The column that holds a conversation, or a Jinja expression that gives one."""
    choices: MayChange[Omitted[NonEmpty]] = None
    """A Jinja expression that makes the column `choices`."""
    answer: MayChange[Omitted[NonEmpty]] = None
    """A template that makes the column `answer`."""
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
    allow_host: MayChange[Omitted[list[Literal["files", "network", "privileges"]]]] = None
    """What a Harbor task's compose file may ask of the worker's host."""
    mcp_servers: Omitted[dict[Name, McpServerConfig]] = None
    setup: Texts = []
    """Shell commands that run before the agent starts. They are never templated."""
    verify: Omitted[VerifyConfig] = None
    artifacts: Annotated[list[Annotated[str, AfterValidator(_check_glob)]], BeforeValidator(_listed)] = []
    artifact_max_bytes: Annotated[int, Field(gt=0, le=32 * 2**20)] = 2**20
    """The limit on the total size of one rollout's artifacts."""
