"""Finds the harnesses, runtimes and envs that other packages register as entry points."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Literal

from .errors import suggest

Kind = Literal["harness", "runtime", "env"]
GROUPS: dict[Kind, str] = {
    "harness": "rollstream.harnesses",
    "runtime": "rollstream.runtimes",
    "env": "rollstream.envs",
}
DEFAULT_ENV = "single-agent"
RESERVED: dict[Kind, tuple[str, ...]] = {
    "harness": ("acp", "command", "bash"),
    "runtime": ("subprocess",),
    "env": (DEFAULT_ENV, "user-sim", "agentic-judge"),
}


@cache
def _installed(kind: Kind) -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=GROUPS[kind])}


def plugin_names(kind: Kind) -> list[str]:
    return sorted(_installed(kind).keys() - RESERVED[kind])


def find_plugin(kind: Kind, name: str, built_in: Collection[str]) -> Any:
    """What is registered under the name: a class with its `config_type`, or an env's flow. None for a built-in.

    A plugin keeps its name when a later release builds in one of the same name.
    """
    if name in RESERVED[kind]:
        return None
    installed = _installed(kind)
    if name not in installed:
        if name in built_in:
            return None
        raise ValueError(
            f"the {kind} plugin {name!r} is not installed: install the package that registers it "
            f"under {GROUPS[kind]!r}, or {suggest(name, [*built_in, *installed])}"
        )
    try:
        return installed[name].load()
    except Exception as error:
        raise ValueError(f"the {kind} plugin {name!r} failed to load ({error!r}); reinstall it") from error


def find_config_type(kind: Kind, name: str, built_in: Mapping[str, Any]) -> Any:
    """The config model of a harness or a runtime."""
    plugin = find_plugin(kind, name, built_in)
    return plugin.config_type if plugin else built_in[name]
