"""Codex, through the ACP project's adapter."""

import tomli_w

from ...configs.presets import PresetConfig
from ..harnesses.acp import Dialect
from .base import KEY_VARIABLE, PROVIDER, LaunchContext, LaunchPlan, Preset
from .packages import Npm


class Codex(Preset[PresetConfig]):
    config_type = PresetConfig
    program = "codex-acp"
    skills_folder = ".agents/skills"
    packages = Npm("codex", "2.13.0", ["@agentclientprotocol/codex-acp@2.13.0"], as_of="2026-12-25")

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        provider = {"name": PROVIDER, "base_url": launch.base_url, "env_key": KEY_VARIABLE, "wire_api": "responses"}
        config = {
            "model": launch.model,
            "model_provider": PROVIDER,
            "check_for_update_on_startup": False,
            # Web search runs at the provider, and most endpoints refuse a request that offers it.
            "web_search": "disabled",
            "analytics": {"enabled": False},
            "features": {"apps": False, "plugins": False},
            # Codex need not retry, because the gateway already does.
            "model_providers": {PROVIDER: provider | {"request_max_retries": 0}},
            # Codex does not wait for MCP servers that are given in `session/new`, and would start the first turn
            # without their tools. It does wait for servers that its config marks as required.
            "mcp_servers": {name: server | {"required": True} for name, server in launch.mcp_table().items()},
        }
        return LaunchPlan(
            env={"CODEX_HOME": launch.path(".codex"), "NO_BROWSER": "1", "INITIAL_AGENT_MODE": "agent-full-access"},
            files={".codex/config.toml": tomli_w.dumps(self.settings(config))},
            # Set a title, so that the agent makes no model call to generate one.
            dialect=Dialect(opening_requests={"session/set_title": {"title": "rollout"}}),
            mcp_in_config=True,
        )
