"""Compares two runs by the settings that affect a score. `configs/resume.py` marks the settings that do not."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ..configs.agent import AgentConfig
from ..configs.loading import CONFIG_DIR, replace_text
from ..configs.registry import BUILT_IN
from ..configs.resume import fixed_settings
from ..configs.rewards import BUILT_IN_ARGS
from ..configs.run import WireRunConfig
from ..configs.taskset import McpServerConfig
from ..configs.user_files import imports_of


def score_settings(config: WireRunConfig, config_dir: str, sources: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that affect a score, by dotted key.

    A file of user code is represented by its text and not its path, so that a project can be moved.
    """
    settings = fixed_settings(WireRunConfig, replace_text(config.model_dump(), config_dir, CONFIG_DIR))
    env, taskset = settings.pop("env"), settings.pop("taskset")
    env |= {role: fixed_settings(AgentConfig, env[role]) for role in config.env.seats()}
    for role, seat in config.env.seats().items():
        if built_in := BUILT_IN["runtime"].get(seat.runtime.type):
            env[role]["runtime"] = fixed_settings(built_in.config_type(), env[role]["runtime"])
    if file := config.env.file:
        env["id"], env["source"] = env["id"].rpartition(":")[2], sources.get(file)
        env["imports"] = _imported(file, sources)
    # Every key of an HTTP server may change, but adding or removing the server is a change, so keep a placeholder.
    taskset["mcp_servers"] = {
        name: fixed_settings(McpServerConfig, server) if "command" in server else "HTTP"
        for name, server in taskset.get("mcp_servers", {}).items()
    }
    for key, function in config.functions().items():
        kind, _, name = key.partition(".")
        table = settings[kind][name]
        if function.file:
            table["fn"], table["source"] = table["fn"].rpartition(":")[2], sources[function.file]
            table["imports"] = _imported(function.file, sources)
        if function.fn in BUILT_IN_ARGS:
            table["args"] = fixed_settings(BUILT_IN_ARGS[function.fn], table["args"])
    return _flatten({"env": env, "taskset": taskset, **settings})


def _imported(file: str, sources: Mapping[str, str]) -> dict[str, dict[str, str]]:
    return {name: {"source": text} for name, text in imports_of(file, sources).items()}


def describe_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return one line of text for each key whose value differs."""
    return [
        f"{key.removesuffix('.source')}: its file was {_file_change(old.get(key), new.get(key))}"
        if key.endswith(".source")
        else f"{key}: {_brief(old.get(key))} is now {_brief(new.get(key))}"
        for key in old | new
        # A run folder may have no record of a file's imports. A new import shows as an edit of the file that has it.
        if old.get(key) != new.get(key) and (key in old or not (".imports." in key and key.endswith(".py.source")))
    ]


def _file_change(old: str | None, new: str | None) -> str:
    return "added" if old is None else "removed" if new is None else "edited"


def _brief(value: Any) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()[:120]


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat
