"""A seat: one agent, its model and where it runs.

verifiers refuses unknown keys in this table, so a new knob of a seat goes under `harness`.
"""

import difflib
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SerializeAsAny, model_validator

from .base import Config, Loose, Omitted, Seconds, VariableName
from .harness import BashHarnessConfig, HarnessConfig, WireHarnessConfig, narrow_harness
from .resume import MayChange
from .runtime import RuntimeConfig, SubprocessConfig, WireRuntimeConfig, narrow_runtime

SCRIPTED_URL = "builtin:scripted"
"""In place of an endpoint, selects the scripted model of the demo."""


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give the endpoint's full URL, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("the URL is recorded, so it takes no credentials or query; name the key in api_key_var")
    return url


Endpoint = Annotated[str, AfterValidator(lambda url: url if url == SCRIPTED_URL else check_url(url).rstrip("/"))]


class ClientConfig(Config):
    type: Literal["eval", "train"] = "eval"
    base_url: Endpoint
    api_key_var: Omitted[VariableName] = None


class SamplingConfig(Loose):
    """Laid over every request. Providers have their own parameters, so unknown keys pass through."""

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
                raise ValueError(f"{key!r} would be sent to the provider as it is; did you mean {near[0]!r}?")
        return self


class TimeoutConfig(Config):
    setup: MayChange[Seconds] = 120
    """To boot the box, set up the task and open the session."""
    rollout: Seconds = 1800
    """The agent's own time, over all turns."""
    finalize: MayChange[Seconds] = 600
    """For the verify command."""
    scoring: MayChange[Seconds] = 600
    """For each reward."""


class RetryConfig(Config):
    max_retries: Annotated[int, Field(ge=0)] = 2


class AgentConfig(Config):
    harness: Annotated[SerializeAsAny[HarnessConfig], BeforeValidator(narrow_harness)] = BashHarnessConfig()
    runtime: Annotated[SerializeAsAny[RuntimeConfig], BeforeValidator(narrow_runtime)] = SubprocessConfig()
    model: Omitted[Annotated[str, Field(min_length=1)]] = None
    client: MayChange[Omitted[ClientConfig]] = None
    sampling: SamplingConfig = SamplingConfig()
    max_turns: Omitted[PositiveInt] = None
    """Model calls, as verifiers counts turns."""
    max_input_tokens: Omitted[PositiveInt] = None
    max_output_tokens: Omitted[PositiveInt] = None
    max_total_tokens: Omitted[PositiveInt] = None
    timeout: TimeoutConfig = TimeoutConfig()
    retries: MayChange[RetryConfig] = RetryConfig()

    @model_validator(mode="before")
    @classmethod
    def _accept_wire_config(cls, data: Any) -> Any:
        return data.model_dump() if isinstance(data, WireAgentConfig) else data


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
    timeout: WireTimeoutConfig = WireTimeoutConfig()
    retries: WireRetryConfig = WireRetryConfig()
