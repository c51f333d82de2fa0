"""The configs of presets: harnesses for third-party agents that rollstream knows how to launch."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from .base import Omitted
from .harness import AcpSessionConfig, EndOfTurn, MetadataConfig, PunctualMetadataConfig

PRIME_AGENT_NAMESPACE = "ai.primeintellect.prime-agent"


class PresetConfig(AcpSessionConfig):
    asks_before: ClassVar[tuple[str, ...]] = ()
    """The tool kinds, out of "execute" and "edit", for which the agent can be made to ask permission every time."""

    metadata: PunctualMetadataConfig = PunctualMetadataConfig()  # pyright: ignore[reportIncompatibleVariableOverride]
    program: Omitted[Annotated[str, Field(min_length=1)]] = None
    """The user's own copy of the agent's program, to run instead of the one that rollstream installed."""
    args: list[str] = []
    settings: dict[str, Any] = {}
    """Values that are merged over the config that rollstream writes for the agent."""

    @model_validator(mode="after")
    def _check_permissions_enforceable(self) -> Self:
        for kind in ("execute", "edit"):
            if self.permissions and not self.permissions.allows(kind) and kind not in self.asks_before:
                raise ValueError(
                    f"{self.id} uses {kind!r} tools without asking, so permissions cannot deny them; "
                    "allow them, and confine the agent with a runtime"
                )
        return self


class AskingPresetConfig(PresetConfig):
    asks_before: ClassVar[tuple[str, ...]] = ("execute", "edit")


class PiConfig(PresetConfig):
    """The config of Pi, and of the agents that are built on it."""

    model_settings: Omitted[dict[str, Any]] = None
    """Values that are merged over the model's entry in the agent's list of models, such as `contextWindow`."""

    @model_validator(mode="after")
    def _keep_the_gateway(self) -> Self:
        for key, ours in (("id", "model"), ("baseUrl", "client.base_url")):
            if key in (self.model_settings or {}):
                raise ValueError(f"model_settings.{key} would lead the agent past the gateway; set the seat's {ours}")
        return self


class PrimeAgentMetadataConfig(MetadataConfig):
    end_of_turn: Omitted[EndOfTurn] = EndOfTurn(
        namespace=PRIME_AGENT_NAMESPACE,
        match={"phase": "terminalQuiescence"},
        unless={"terminalQuiescenceExpected": False},
    )


class PrimeAgentConfig(PiConfig):
    metadata: PrimeAgentMetadataConfig = PrimeAgentMetadataConfig()  # pyright: ignore[reportIncompatibleVariableOverride]
    autonomous: bool = False
    gates: list[Annotated[str, Field(min_length=1)]] = []
    """Shell commands that must pass before an autonomous turn ends."""
    max_continuations: Omitted[Annotated[int, Field(gt=0)]] = None
    kernel_python: Omitted[str] = None

    @model_validator(mode="after")
    def _gates_need_autonomy(self) -> Self:
        if (self.gates or self.max_continuations) and not self.autonomous:
            raise ValueError("gates and max_continuations work only in autonomous mode; set autonomous = true")
        return self


class PoolConfig(PresetConfig):
    metadata: MetadataConfig = MetadataConfig()  # pyright: ignore[reportIncompatibleVariableOverride]
