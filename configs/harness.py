"""The config of a harness, which selects the program that acts as the agent."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .base import Config, Loose, Omitted, Seconds, VariableName
from .registry import find_config_type
from .resume import MayChange


class EndOfTurn(Config):
    """The metadata event with which an agent says that its turn is really over."""

    namespace: str
    match: dict[str, Any] = {}
    """Fields that the event must have, with these values."""
    unless: Omitted[dict[str, Any]] = None
    """Fields of an event which says that no end-of-turn event will follow. Such an event also ends the wait."""


class MetadataConfig(Config):
    grace: Annotated[float, Field(ge=0)] = 1.0
    """The longest that a turn stays open for updates after the prompt's response."""
    settle: Annotated[float, Field(ge=0)] = 0.05
    """Once metadata has followed the turn's text, the wait ends after this many seconds without an update."""
    end_of_turn: Omitted[EndOfTurn] = None
    max_bytes: Annotated[int, Field(gt=0)] = 16 * 2**20


Decision = Literal["allow", "deny"]


class PermissionsConfig(Config):
    """How to answer an agent that asks for permission to use a tool, for each of ACP's tool kinds."""

    default: Decision = "allow"
    read: Omitted[Decision] = None
    edit: Omitted[Decision] = None
    delete: Omitted[Decision] = None
    move: Omitted[Decision] = None
    search: Omitted[Decision] = None
    execute: Omitted[Decision] = None
    think: Omitted[Decision] = None
    fetch: Omitted[Decision] = None
    switch_mode: Omitted[Decision] = None
    other: Omitted[Decision] = None

    def allows(self, kind: str) -> bool:
        named = getattr(self, kind if kind in type(self).model_fields else "other")
        return (named or self.default) == "allow"


class HarnessConfig(Config):
    """The keys of every harness. A plugin subclasses this to add its own."""

    misplaced: ClassVar[dict[str, str]] = {
        "runtime": "the runtime belongs to the seat: move it to env.agent.runtime",
        "model": "the model belongs to the seat: move it to env.agent.model",
    }

    id: str
    env: dict[VariableName, str] = {}
    forward_env: MayChange[list[VariableName]] = []
    """Variables to pass to the agent from the worker's environment. Their values are never recorded."""
    mounts: list[str] = []
    """Host paths that an isolating runtime shows to the agent, read-only."""
    metadata: MetadataConfig = MetadataConfig()
    permissions: Omitted[PermissionsConfig] = None


def _check_option_value(value: Any) -> Any:
    if not isinstance(value, str | bool):
        raise ValueError('an option takes a string, true or false; write a number in quotes, as in "5"')
    return value


class AcpSessionConfig(HarnessConfig):
    """The keys of the `acp` harness and the presets that say how to open the ACP session."""

    auth_method: Omitted[Annotated[str, Field(min_length=1)]] = None
    """The id of one of the agent's methods of authentication, to sign in by before the session opens."""
    mode: Omitted[Annotated[str, Field(min_length=1)]] = None
    """The id of one of the agent's session modes."""
    config_options: Omitted[dict[str, Annotated[str | bool, BeforeValidator(_check_option_value)]]] = None
    """Values for the agent's session config options, by their id."""


class AcpHarnessConfig(AcpSessionConfig):
    id: str = "acp"
    command: Annotated[list[str], Field(min_length=1)]


class CommandHarnessConfig(HarnessConfig):
    id: str = "command"
    command: Annotated[list[str], Field(min_length=1)]

    @model_validator(mode="after")
    def _refuse_permissions(self) -> Self:
        if self.permissions:
            raise ValueError("a one-shot program cannot ask for permission; remove permissions")
        return self


class PunctualMetadataConfig(MetadataConfig):
    """Metadata settings for an agent that is known to send nothing after its response, so `grace` defaults to 0."""

    grace: Annotated[float, Field(ge=0)] = 0


class BashHarnessConfig(HarnessConfig):
    id: str = "bash"
    metadata: PunctualMetadataConfig = PunctualMetadataConfig()  # pyright: ignore[reportIncompatibleVariableOverride]
    tool_timeout: Seconds = 600
    """How long one shell command may run."""


class ChatHarnessConfig(HarnessConfig):
    id: str = "chat"
    metadata: PunctualMetadataConfig = PunctualMetadataConfig()  # pyright: ignore[reportIncompatibleVariableOverride]


class OracleHarnessConfig(HarnessConfig):
    id: str = "oracle"


class WireHarnessConfig(Loose):
    """Any harness's config, read without its plugin."""

    id: str = "bash"
    env: dict[str, str] = {}
    forward_env: list[str] = []


def narrow_harness(value: Any) -> Any:
    """Validate a table with the model of the harness that it names."""
    if isinstance(value, WireHarnessConfig):
        value = value.model_dump()
    if not isinstance(value, dict):
        return value
    if "id" not in value and "command" in value:
        raise ValueError('a command needs an id: id = "acp" for an ACP agent, id = "command" for a one-shot program')
    name = str(value.get("id", "bash"))
    return find_config_type("harness", name).model_validate({**value, "id": name})
