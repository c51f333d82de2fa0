"""A whole run."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, field_validator, model_validator

from .base import Config, Name, Omitted, Seconds
from .env import EnvConfig, WireEnvConfig, narrow_env
from .resume import MayChange
from .rewards import ScoringConfig
from .taskset import TasksetConfig


class LimitsConfig(Config):
    max_live: Omitted[PositiveInt] = None
    """Live sessions over the whole fleet."""
    pool: Omitted[Name] = None
    """Runs in one pool count each other's sessions against `max_live`."""
    lag_bytes: PositiveInt = 64 * 2**20
    """Intake waits while the scorer, the sink or a feed is further behind than this."""
    tail_bytes: PositiveInt = 8 * 2**20
    """How much of the events and of the acknowledged traces stays for late readers."""

    @model_validator(mode="after")
    def _pool_needs_a_cap(self) -> Self:
        if self.pool and not self.max_live:
            raise ValueError("a pool shares a cap; set max_live too")
        return self


class GatewayConfig(Config):
    timeout: Seconds = 600
    """Of provider silence."""
    retries: Annotated[int, Field(ge=0)] = 4
    """For each model call that meets a 429, a 5xx or a network error."""


class _Run(ScoringConfig):
    name: MayChange[Name]
    rollouts: MayChange[Annotated[int, Field(gt=0, le=10_000)]] = 1
    """A resume may raise it. The producer refuses a lower number."""
    concurrency: MayChange[PositiveInt] = 32
    queue: MayChange[Name] = "rollouts"
    feeds: MayChange[list[Name]] = []
    limits: MayChange[LimitsConfig] = LimitsConfig()
    gateway: MayChange[GatewayConfig] = GatewayConfig()
    taskset: TasksetConfig = Field(default_factory=TasksetConfig)

    @field_validator("feeds")
    @classmethod
    def _sink_is_taken(cls, feeds: list[str]) -> list[str]:
        if "sink" in feeds:
            raise ValueError("'sink' is the name of rollstream's own reader; choose another")
        return feeds

    @model_validator(mode="after")
    def _verify_reward_needs_a_command(self) -> Self:
        for key, function in self.functions().items():
            if function.fn == "verify" and not self.taskset.verify:
                raise ValueError(f"{key} reads the result of a verify command; add [taskset.verify]")
        return self


class RunConfig(_Run):
    env: Annotated[SerializeAsAny[EnvConfig], BeforeValidator(narrow_env)]

    @model_validator(mode="after")
    def _judges_name_is_taken(self) -> Self:
        if self.env.id == "agentic-judge" and "judge" in self.rewards:
            raise ValueError("agentic-judge gives the reward `judge` itself; rename rewards.judge")
        return self


class WireRunConfig(_Run):
    """A run's config, read without plugins."""

    env: WireEnvConfig

    def secret_variables(self) -> dict[str, str]:
        """The variables that a session worker reads secrets from, each with the config's key that names it."""
        named, servers = [], self.taskset.mcp_servers or {}
        for role, seat in self.env.seats().items():
            named.append((seat.client and seat.client.api_key_var, f"env.{role}.client.api_key_var"))
            named += [(name, f"env.{role}.harness.forward_env") for name in seat.harness.forward_env]
        named += [(name, "taskset.forward_env") for name in self.taskset.forward_env or ()]
        named += [(server.api_key_var, f"taskset.mcp_servers.{name}.api_key_var") for name, server in servers.items()]
        return {name: key for name, key in named if name}
