"""The config of a seat: one agent, its model and where it runs.

The verifiers library, which can load our traces, refuses unknown keys in this table. A key that it does not know is
therefore left out of the record while it is unset, and `export` moves it aside.
"""

import difflib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, model_validator

from .base import Config, Dollars, Loose, Omitted, Seconds
from .endpoint import EndpointConfig
from .harness import BashHarnessConfig, HarnessConfig, WireHarnessConfig, narrow_harness
from .resume import MayChange
from .runtime import RuntimeConfig, SubprocessConfig, WireRuntimeConfig, narrow_runtime


class ClientConfig(EndpointConfig):
    type: Literal["eval", "train"] = "eval"
    routed_experts: Omitted[bool] = None
    """Whether to keep the experts that a mixture-of-experts model chose for each token."""

    @model_validator(mode="after")
    def _training_needs_chat(self) -> "ClientConfig":
        if self.type == "train" and self.api not in (None, "chat"):
            raise ValueError(f'the {self.api} API gives no token ids; set api = "chat", or type = "eval"')
        if self.routed_experts and self.type != "train":
            raise ValueError('routed experts are kept with the token ids; set type = "train"')
        return self


class SamplingConfig(Loose):
    """Parameters that override those of every model request. Unknown keys pass through, as providers have their own."""

    temperature: Omitted[Annotated[float, Field(ge=0)]] = None
    top_p: Omitted[Annotated[float, Field(ge=0, le=1)]] = None
    max_tokens: Omitted[PositiveInt] = None
    reasoning_effort: Omitted[str] = None

    @model_validator(mode="after")
    def _check_other_keys(self) -> "SamplingConfig":
        if taken := {"model", "messages", "stream", "tools"} & set(self.model_extra or {}):
            raise ValueError(f"{min(taken)!r} is not a sampling parameter; remove it")
        for key in self.model_extra or {}:
            if near := difflib.get_close_matches(key, type(self).model_fields, n=1, cutoff=0.88):
                raise ValueError(
                    f"{key!r} looks misspelled, and would be sent to the provider; did you mean {near[0]!r}?"
                )
        return self


class TimeoutConfig(Config):
    setup: MayChange[Seconds] = 120
    """The time allowed to boot the box, set up the task and open the session."""
    rollout: Seconds = 1800
    """The time allowed for the agent's own work, over all turns."""
    finalize: MayChange[Seconds] = 600
    """The time allowed for the verify command."""
    scoring: MayChange[Seconds] = 600
    """The time allowed for each reward function."""


class RetryConfig(Config):
    max_retries: Annotated[int, Field(ge=0)] = 2


class AgentConfig(Config):
    harness: Annotated[SerializeAsAny[HarnessConfig], BeforeValidator(narrow_harness)] = BashHarnessConfig()
    runtime: Annotated[SerializeAsAny[RuntimeConfig], BeforeValidator(narrow_runtime)] = SubprocessConfig()
    model: Omitted[Annotated[str, Field(min_length=1)]] = None
    client: MayChange[Omitted[ClientConfig]] = None
    sampling: SamplingConfig = SamplingConfig()
    max_turns: Omitted[PositiveInt] = None
    """The limit on model calls. The name follows verifiers, which counts each model call as a turn."""
    max_input_tokens: Omitted[PositiveInt] = None
    max_output_tokens: Omitted[PositiveInt] = None
    max_total_tokens: Omitted[PositiveInt] = None
    max_cost: Omitted[Dollars] = None
    timeout: TimeoutConfig = TimeoutConfig()
    retries: MayChange[RetryConfig] = RetryConfig()

    @model_validator(mode="before")
    @classmethod
    def _accept_wire_config(cls, data: Any) -> Any:
        return data.model_dump() if isinstance(data, WireAgentConfig) else data

    @property
    def trains(self) -> bool:
        return bool(self.client and self.client.type == "train")


class WireClientConfig(Loose):
    type: str = "eval"
    base_url: Omitted[str] = None
    api_key_var: Omitted[str] = None


class WireTimeoutConfig(TimeoutConfig, Loose):
    model_config = Loose.model_config


class WireRetryConfig(RetryConfig, Loose):
    model_config = Loose.model_config


class WireAgentConfig(Loose):
    """Any seat's config, read without plugins."""

    harness: WireHarnessConfig = WireHarnessConfig()
    runtime: WireRuntimeConfig = WireRuntimeConfig()
    model: Omitted[str] = None
    client: Omitted[WireClientConfig] = None
    sampling: SamplingConfig = SamplingConfig()
    max_turns: Omitted[int] = None
    max_input_tokens: Omitted[int] = None
    max_output_tokens: Omitted[int] = None
    max_total_tokens: Omitted[int] = None
    max_cost: Omitted[float] = None
    timeout: WireTimeoutConfig = WireTimeoutConfig()
    retries: WireRetryConfig = WireRetryConfig()

    @property
    def trains(self) -> bool:
        return bool(self.client and self.client.type == "train")
