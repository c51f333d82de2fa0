"""The parts of a Harbor task's `task.toml` that rollstream reads."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ....schemas.task import Healthcheck

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NetworkMode = Literal["public", "no-network", "allowlist"]
_GIGABYTES = {"G": 1, "M": 2**-10, "K": 2**-20}


class _Table(BaseModel):
    # Unknown keys are allowed, because Harbor ignores them too.
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)

    def has(self, key: str) -> bool:
        return bool((self.model_extra or {}).get(key))


class _Phase(_Table):
    timeout_sec: Positive | None = None
    user: str | None = None
    network_mode: NetworkMode | None = None
    env: dict[str, str] = {}


class _Environment(_Table):
    docker_image: str | None = None
    build_timeout_sec: Positive = 600
    workdir: Annotated[str, Field(pattern="^/")] | None = None
    os: str = "linux"
    cpus: Positive | None = None
    memory_mb: Positive | None = None
    memory: str | None = None
    env: dict[str, str] = {}
    network_mode: NetworkMode = "public"
    allow_internet: bool | None = None
    healthcheck: Healthcheck | None = None

    @model_validator(mode="after")
    def _read_older_keys(self) -> Self:
        if self.allow_internet is False and "network_mode" not in self.model_fields_set:
            self.network_mode = "no-network"
        if self.memory and not self.memory_mb:
            if not (size := re.fullmatch(r"([\d.]+)([GMK])", self.memory.strip().upper())):
                raise ValueError(f"memory = {self.memory!r} is not a size such as '2G' or '512M'")
            self.memory_mb = float(size[1]) * _GIGABYTES[size[2]] * 1024
        return self


class Settings(_Table):
    metadata: dict[str, Any] = {}
    agent: _Phase = Field(default_factory=_Phase)
    verifier: _Phase = Field(default_factory=_Phase)
    solution: _Phase = Field(default_factory=_Phase)
    environment: _Environment = Field(default_factory=_Environment)

    def unsupported(self) -> Iterator[str]:
        """Yield each setting that rollstream does not support, and cannot ignore without changing the task."""
        environment, verifier = self.environment, self.verifier
        if self.has("steps"):
            yield "multi-step tasks ([[steps]])"
        if environment.os.lower() != "linux":
            yield f"environment.os = {environment.os!r}"
        yield from (
            f"environment.{key}" for key in ("gpus", "tpu", "mcp_servers", "skills_dir") if environment.has(key)
        )
        if environment.network_mode == "allowlist":
            yield "environment.network_mode = 'allowlist'"
        for name, phase in (("agent", self.agent), ("verifier", verifier)):
            if phase.network_mode not in (None, environment.network_mode):
                yield f"a separate {name}.network_mode"
        if verifier.has("environment") or (verifier.model_extra or {}).get("environment_mode") == "separate":
            yield "a separate verifier environment"
        if verifier.has("collect"):
            yield "verifier.collect"
