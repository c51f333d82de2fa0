"""The config of a whole run."""

from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, field_validator, model_validator

from .agent import ClientConfig
from .base import Config, Dollars, Name, Omitted, Seconds
from .endpoint import EndpointConfig, secret_variables
from .env import EnvConfig, WireEnvConfig, narrow_env
from .resume import MayChange
from .rewards import JudgeArgs, ScoringConfig
from .taskset import TasksetConfig

MAX_GROUP_SIZE = 10_000
TRAINING_LAG_BYTES = 2**30


class LimitsConfig(Config):
    max_live: Omitted[PositiveInt] = None
    """The most sessions that may be live at once, over all workers."""
    pool: Omitted[Name] = None
    """Runs in one pool count each other's sessions against `max_live`."""
    max_cost: Omitted[Dollars] = None
    """The run stops once its model calls, of every attempt and judge, have cost this much."""
    lag_bytes: PositiveInt = 64 * 2**20
    """New rollouts are paused while the scorer, the sink or a feed is more than this many bytes behind."""
    tail_bytes: PositiveInt = 8 * 2**20
    """How many bytes of events, and of acknowledged traces, Redis keeps for readers that start late."""

    @model_validator(mode="after")
    def _pool_needs_a_cap(self) -> Self:
        if self.pool and not self.max_live:
            raise ValueError("the runs in a pool share the max_live cap; set max_live too")
        return self


class GatewayConfig(Config):
    timeout: Seconds = 600
    """How long the provider may send nothing, or only keep-alives, before the call fails."""
    retries: Annotated[int, Field(ge=0)] = 4
    """How often to retry a model call after a 429, a 5xx, a network error or a broken answer."""
    patience: Annotated[float, Field(ge=0)] = 900
    """How many seconds an outage is waited out before the run stops."""
    journal: Omitted[bool] = None
    """Whether to keep each answered call in Redis, so that a later attempt at the rollout need not pay for it."""


class _Run(ScoringConfig):
    misplaced: ClassVar[dict[str, str]] = {
        "sweep": "this takes one run's config, and only `run`, `submit` and `doctor` take a sweep; "
        "override `sweep` with null, and give its keys one value each"
    }

    name: MayChange[Name]
    rollouts: MayChange[Annotated[int, Field(gt=0, le=MAX_GROUP_SIZE)]] = 1
    """Rollouts per task. A resumed run may raise this number, but the producer refuses to lower it."""
    concurrency: MayChange[PositiveInt] = 32
    queue: MayChange[Name] = "rollouts"
    feeds: MayChange[list[Name]] = []
    limits: MayChange[LimitsConfig] = LimitsConfig()
    gateway: MayChange[GatewayConfig] = GatewayConfig()
    taskset: TasksetConfig = Field(default_factory=TasksetConfig)

    @field_validator("feeds")
    @classmethod
    def _refuse_feed_named_sink(cls, feeds: list[str]) -> list[str]:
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
    def _refuse_reward_named_judge(self) -> Self:
        if self.env.id == "agentic-judge" and "judge" in self.rewards:
            raise ValueError("agentic-judge adds its own reward named `judge`; rename rewards.judge")
        return self

    @model_validator(mode="after")
    def _make_room_for_a_batch(self) -> Self:
        """A trainer holds a whole batch before it acknowledges any of it."""
        if self.env.agent.trains and "lag_bytes" not in self.limits.model_fields_set:
            self.limits = self.limits.model_copy(update={"lag_bytes": TRAINING_LAG_BYTES})
        return self


class WireRunConfig(_Run):
    """A run's config, read without plugins."""

    env: WireEnvConfig

    def endpoints(self) -> dict[str, tuple[EndpointConfig, str]]:
        """Return the endpoint and the model of each seat and judge that has one, by the dotted key of its table."""
        found: dict[str, tuple[EndpointConfig, str]] = {}
        for role, seat in self.env.seats().items():
            if seat.model and seat.client:
                found[f"env.{role}.client"] = ClientConfig.model_validate(seat.client.model_dump()), seat.model
        for key, args in self.judges().items():
            found[f"{key}.args"] = JudgeArgs.model_validate(args), args["model"]
        return found

    def secret_variables(self) -> dict[str, str]:
        """Return the variables that a session worker reads secrets from, each with the config key that names it."""
        named, servers = [], self.taskset.mcp_servers or {}
        for role, seat in self.env.seats().items():
            client = secret_variables(seat.client.model_dump() if seat.client else {})
            named += [(name, f"env.{role}.client.{key}") for name, key in client.items()]
            named += [(name, f"env.{role}.harness.forward_env") for name in seat.harness.forward_env]
        named += [(name, "taskset.forward_env") for name in self.taskset.forward_env or ()]
        named += [(server.api_key_var, f"taskset.mcp_servers.{name}.api_key_var") for name, server in servers.items()]
        return {name: key for name, key in named if name}
