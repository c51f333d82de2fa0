"""Looks up harnesses, presets, runtimes and envs by name, both built-in ones and those that plugins register."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal

from .errors import suggest

Kind = Literal["harness", "runtime", "env"]
GROUPS: dict[Kind, str] = {
    "harness": "rollstream.harnesses",
    "runtime": "rollstream.runtimes",
    "env": "rollstream.envs",
}
DEFAULT_ENV = "single-agent"
CHAT_API = "chat completions"


@dataclass(frozen=True)
class BuiltIn:
    """A built-in harness, runtime or env.

    Its config model and its code are named as text and imported on first use, so that reading a config or a trace
    imports nothing from `workers/`.
    """

    config: str
    """The config model, as "module:Class" under `configs/`."""
    code: str
    """The harness class, runtime class or flow function, as "module:name" under `workers/`."""
    reserved: bool = False
    """Whether plugins are barred from using this name.

    Otherwise a plugin overrides the built-in, so that the plugin keeps working if a later release adds a built-in with
    its name.
    """
    api: str = CHAT_API
    """The model API that a harness speaks."""

    def config_type(self) -> Any:
        return _import("configs", self.config)

    def load(self) -> Any:
        return _import("workers", self.code)


BUILT_IN: dict[Kind, dict[str, BuiltIn]] = {
    "harness": {
        "acp": BuiltIn("harness:AcpHarnessConfig", "harnesses.acp:ConfiguredAcpHarness", reserved=True),
        "command": BuiltIn("harness:CommandHarnessConfig", "harnesses.command:CommandHarness", reserved=True),
        "bash": BuiltIn("harness:BashHarnessConfig", "harnesses.bash:BashHarness", reserved=True),
        "chat": BuiltIn("harness:ChatHarnessConfig", "harnesses.bash:ChatHarness"),
        "oracle": BuiltIn("harness:OracleHarnessConfig", "harnesses.oracle:OracleHarness"),
        "claude-code": BuiltIn("presets:AskingPresetConfig", "presets.claude_code:ClaudeCode", api="Messages"),
        "codex": BuiltIn("presets:PresetConfig", "presets.codex:Codex", api="Responses"),
        "pi": BuiltIn("presets:PiConfig", "presets.pi:Pi"),
        "gemini-cli": BuiltIn("presets:AskingPresetConfig", "presets.gemini_cli:GeminiCli", api="Gemini"),
        "qwen-code": BuiltIn("presets:AskingPresetConfig", "presets.qwen_code:QwenCode"),
        "kimi-code": BuiltIn("presets:AskingPresetConfig", "presets.kimi_code:KimiCode"),
        "hermes": BuiltIn("presets:PresetConfig", "presets.hermes:Hermes"),
        "openclaw": BuiltIn("presets:PiConfig", "presets.openclaw:OpenClaw"),
        "opencode": BuiltIn("presets:AskingPresetConfig", "presets.opencode:OpenCode"),
        "rlm": BuiltIn("presets:PresetConfig", "presets.rlm:Rlm"),
        "prime-agent": BuiltIn("presets:PrimeAgentConfig", "presets.prime_agent:PrimeAgent"),
        "pool": BuiltIn("presets:PoolConfig", "presets.pool:Pool"),
    },
    "runtime": {
        "subprocess": BuiltIn("runtime:SubprocessConfig", "runtimes.subprocess:SubprocessRuntime", reserved=True),
        "bwrap": BuiltIn("runtime:BwrapConfig", "runtimes.bwrap:BwrapRuntime"),
        "docker": BuiltIn("runtime:ContainerConfig", "runtimes.container:ContainerRuntime"),
        "podman": BuiltIn("runtime:ContainerConfig", "runtimes.container:ContainerRuntime"),
        "prime": BuiltIn("runtime:PrimeConfig", "runtimes.remote.runtime:RemoteRuntime"),
        "modal": BuiltIn("runtime:ModalConfig", "runtimes.remote.runtime:RemoteRuntime"),
        "kubernetes": BuiltIn("runtime:KubernetesConfig", "runtimes.remote.runtime:RemoteRuntime"),
    },
    "env": {
        DEFAULT_ENV: BuiltIn("env:EnvConfig", "rollout.flows:single_agent", reserved=True),
        "user-sim": BuiltIn("env:UserSimConfig", "rollout.flows:user_sim", reserved=True),
        "agentic-judge": BuiltIn("env:AgenticJudgeConfig", "rollout.flows:agentic_judge", reserved=True),
    },
}
REMOTE_RUNTIMES = [name for name, it in BUILT_IN["runtime"].items() if it.code.startswith("runtimes.remote.")]
PRESETS: Mapping[str, BuiltIn] = {
    name: it for name, it in BUILT_IN["harness"].items() if it.code.startswith("presets.")
}


@cache
def _import(package: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"..{package}.{module}", __package__), attribute)


@cache
def _entry_points(kind: Kind) -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=GROUPS[kind]) if not _is_reserved(kind, entry.name)}


def _is_reserved(kind: Kind, name: str) -> bool:
    return name in BUILT_IN[kind] and BUILT_IN[kind][name].reserved


def plugin_names(kind: Kind) -> list[str]:
    return sorted(_entry_points(kind))


def find_plugin(kind: Kind, name: str) -> Any:
    """Return the class or flow that a plugin registers under the name, or None if the name is a built-in's.

    Raises ValueError if the name is unknown or the plugin fails to load.
    """
    # Listing entry points is slow, and a reserved name does not need it.
    installed = {} if _is_reserved(kind, name) else _entry_points(kind)
    if name not in installed:
        if name in BUILT_IN[kind]:
            return None
        raise ValueError(
            f"the {kind} plugin {name!r} is not installed: install the package that registers it "
            f"under {GROUPS[kind]!r}, or {suggest(name, [*BUILT_IN[kind], *installed])}"
        )
    try:
        return installed[name].load()
    except Exception as error:
        raise ValueError(f"the {kind} plugin {name!r} failed to load ({error!r}); reinstall it") from error


def find_code(kind: Kind, name: str) -> Any:
    """Return the harness class, runtime class or flow with that name. Raises ValueError."""
    return find_plugin(kind, name) or BUILT_IN[kind][name].load()


def find_config_type(kind: Kind, name: str) -> Any:
    """Return the config model of a harness or a runtime. Raises ValueError."""
    plugin = find_plugin(kind, name)
    if plugin and not hasattr(plugin, "config_type"):
        raise ValueError(f"the {kind} plugin {name!r} has no config_type; set it on the class, to its config model")
    return plugin.config_type if plugin else BUILT_IN[kind][name].config_type()


def api_of(harness_id: str) -> str:
    """Return the model API that a preset uses. Any other harness is assumed to use chat completions."""
    return PRESETS[harness_id].api if harness_id in PRESETS else CHAT_API
