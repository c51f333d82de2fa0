"""Which config model each harness's id stands for."""

from typing import Any

from .harness import (
    AcpHarnessConfig,
    BashHarnessConfig,
    ChatHarnessConfig,
    CommandHarnessConfig,
    HarnessConfig,
    OracleHarnessConfig,
    WireHarnessConfig,
)
from .plugins import find_config_type
from .presets import PRESETS

BUILT_IN: dict[str, type[HarnessConfig]] = {
    "acp": AcpHarnessConfig,
    "command": CommandHarnessConfig,
    "bash": BashHarnessConfig,
    "chat": ChatHarnessConfig,
    "oracle": OracleHarnessConfig,
    **PRESETS,
}


def narrow_harness(value: Any) -> Any:
    """Validate a table with the model of the harness that it names."""
    if isinstance(value, WireHarnessConfig):
        value = value.model_dump()
    if not isinstance(value, dict):
        return value
    if "id" not in value and "command" in value:
        raise ValueError('a command needs an id: id = "acp" for an ACP agent, id = "command" for a one-shot program')
    name = str(value.get("id", "bash"))
    return find_config_type("harness", name, BUILT_IN).model_validate({**value, "id": name})
