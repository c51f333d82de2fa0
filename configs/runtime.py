"""Where programs run."""

from typing import Any

from .base import Config, Loose
from .plugins import load_plugin


class RuntimeConfig(Config):
    """The keys of every runtime. A plugin subclasses this to add its own."""

    type: str


class SubprocessConfig(RuntimeConfig):
    type: str = "subprocess"


class WireRuntimeConfig(Loose):
    """Any runtime's config, read without its plugin."""

    type: str = "subprocess"


BUILT_IN: dict[str, type[RuntimeConfig]] = {"subprocess": SubprocessConfig}


def narrow_runtime(value: Any) -> Any:
    """Validate a table with the model of the runtime that it names."""
    if isinstance(value, WireRuntimeConfig):
        value = value.model_dump()
    if not isinstance(value, dict):
        return value
    name = str(value.get("type", "subprocess"))
    config_type = BUILT_IN.get(name) or load_plugin("runtime", name, BUILT_IN).config_type
    return config_type.model_validate({**value, "type": name})
