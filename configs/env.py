"""The config of an env: the seats of a rollout, and the flow (the function that decides which seat acts when)."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from .agent import AgentConfig, WireAgentConfig
from .base import Config, Loose, Name, Omitted
from .errors import suggest
from .presets import PresetConfig
from .registry import BUILT_IN, DEFAULT_ENV, find_plugin

PRIMARY = "agent"
"""The seat that is given the task and the rewards, in every env."""


def _check_model(agent: AgentConfig) -> AgentConfig:
    harness = agent.harness.id
    if agent.model and not agent.client:
        raise ValueError(
            'a model needs an endpoint; set client.provider, or client = { base_url = "http://127.0.0.1:8000/v1" }'
        )
    if not agent.model and isinstance(agent.harness, PresetConfig):
        raise ValueError(
            f"{harness} needs a model and an endpoint; set `model` and `client.provider` or `client.base_url`"
        )
    if not agent.model and (agent.client or harness in ("bash", "chat")):
        raise ValueError(
            "set `model`: it is required with a `client`, and by the harnesses bash (the default) and chat"
        )
    return agent


Seat = Annotated[AgentConfig, AfterValidator(_check_model)]


def _chat_by_default(seat: Any) -> Any:
    return {"harness": {"id": "chat"}} | seat if isinstance(seat, dict) else seat


class _Env(Config):
    id: Omitted[str] = None

    @property
    def file(self) -> str | None:
        """The path of the file that defines the flow, or None if `id` names no file. The file is sent with the run."""
        module = (self.id or "").rpartition(":")[0]
        return module if module.endswith(".py") else None


class EnvConfig(_Env):
    misplaced: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("assistant", "solver"), "the seat that does the task is env.agent, in every env"),
        "user": 'that seat needs env.id = "user-sim"',
        "judge": 'that seat needs env.id = "agentic-judge"',
    }

    agent: Seat

    def seats(self) -> dict[str, AgentConfig]:
        return {role: seat for role, seat in self if isinstance(seat, AgentConfig)}


class UserSimConfig(EnvConfig):
    user: Annotated[Seat, BeforeValidator(_chat_by_default)]
    persona: str = (
        "You play a person who has come to an assistant for help. Write only what that person would say next, "
        "and give details when you are asked for them."
    )
    max_rounds: PositiveInt = 8


class AgenticJudgeConfig(EnvConfig):
    judge: Seat
    criteria: Annotated[str, Field(min_length=1)] = "The task was done fully and correctly."
    field: Omitted[str] = None
    """The task's column with a reference that the judge may see."""
    weight: float = 1.0

    @model_validator(mode="after")
    def _check_shared_box(self) -> Self:
        if self.agent.runtime.type == "subprocess":
            raise ValueError(
                "a judge runs commands in the solver's box, among files that the solver wrote, so that box must be "
                "a sandbox; set env.agent.runtime.type to bwrap, docker or podman"
            )
        if self.judge.runtime.type not in ("subprocess", self.agent.runtime.type):
            raise ValueError("the judge runs in the solver's box; remove env.judge.runtime")
        return self


class FlowConfig(EnvConfig):
    """The config of a custom flow. Every table other than `args` is a seat."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[Name, Seat] = Field(init=False)  # pyright: ignore[reportIncompatibleVariableOverride]

    args: dict[str, Any] = {}


class WireEnvConfig(_Env, Loose):
    """Any env's config, read without plugins."""

    model_config = Loose.model_config

    agent: WireAgentConfig

    def seats(self) -> dict[str, WireAgentConfig]:
        others = {
            role: table
            for role, table in (self.model_extra or {}).items()
            if isinstance(table, dict) and role != "args"
        }
        return {PRIMARY: self.agent} | {role: WireAgentConfig.model_validate(table) for role, table in others.items()}

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the flow: `args` if present, or else every extra key that is not a table."""
        extra = self.model_extra or {}
        return extra["args"] if "args" in extra else {key: it for key, it in extra.items() if not isinstance(it, dict)}


def narrow_env(value: Any) -> Any:
    """Validate a table with the model of the env that it names."""
    if not isinstance(value, dict):
        return value
    name = str(value.get("id") or DEFAULT_ENV)
    if name == DEFAULT_ENV:
        return EnvConfig.model_validate(value | {"id": None})
    built_in = BUILT_IN["env"]
    module, colon, function = name.rpartition(":")
    if colon and not (module and function.isidentifier()):
        raise ValueError(
            f'name a flow as "file.py:function" or "package.module:function", or {suggest(name, built_in)}'
        )
    return (FlowConfig if colon or find_plugin("env", name) else built_in[name].config_type()).model_validate(value)
