"""A whole run."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from .agent import AgentConfig, WireAgentConfig
from .base import Config, Name, Omitted, Seconds
from .rewards import ScoringConfig
from .taskset import TasksetConfig

DEFAULT_QUEUE = "rollouts"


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


class EnvConfig(Config):
    agent: AgentConfig

    @field_validator("agent")
    @classmethod
    def _model_and_endpoint_come_together(cls, agent: AgentConfig) -> AgentConfig:
        if agent.model and not agent.client:
            raise ValueError('a model needs an endpoint; set client = { base_url = "http://127.0.0.1:8000/v1" }')
        if not agent.model and (agent.client or agent.harness.id == "bash"):
            raise ValueError("set `model`: a client needs one, and so does the bash harness (the default)")
        return agent


class WireEnvConfig(Config):
    agent: WireAgentConfig


class _Run(ScoringConfig):
    name: Name
    rollouts: Annotated[int, Field(gt=0, le=10_000)] = 1
    concurrency: PositiveInt = 32
    queue: Name = DEFAULT_QUEUE
    feeds: list[Name] = []
    limits: LimitsConfig = LimitsConfig()
    gateway: GatewayConfig = GatewayConfig()
    taskset: TasksetConfig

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
    env: EnvConfig


class WireRunConfig(_Run):
    """A run's config, read without plugins."""

    env: WireEnvConfig
