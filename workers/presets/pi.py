"""Pi, through the community's adapter."""

from typing import Any

from ...configs.presets import PresetConfig
from .base import KEY_VARIABLE, PROVIDER, Launch, Preset, Site
from .packages import Npm


def models_file(site: Site, key: str) -> dict[str, Any]:
    """Also for the agents that descend from Pi."""
    model = {"id": site.model, "input": ["text", "image"]}
    provider = {"baseUrl": site.base_url, "api": "openai-completions", "apiKey": key, "models": [model]}
    return {"providers": {PROVIDER: provider}}


class Pi(Preset[PresetConfig]):
    config_type = PresetConfig
    program = "pi-acp"
    packages = Npm("pi", "1.10.0", ["pi-acp@0.0.34", "@earendil-works/pi-coding-agent@1.10.0"])
    tested = "run in CI"

    def declare(self, site: Site) -> Launch:
        settings = {"defaultProvider": PROVIDER, "defaultModel": site.model, "quietStartup": True}
        servers = {name: server | {"exposure": "direct"} for name, server in site.mcp_table().items()}
        return Launch(
            env={
                "PI_ACP_PI_COMMAND": site.path(".pi/pi"),
                "PI_CODING_AGENT_DIR": site.path(".pi/agent"),
                "PI_OFFLINE": "1",
                "PI_TELEMETRY": "0",
            },
            files={
                ".pi/pi": self.script(site, "pi"),
                ".pi/agent/settings.json": self.settings(settings),
                ".pi/agent/models.json": models_file(site, f"${KEY_VARIABLE}"),
                ".pi/agent/mcp.json": {"mcpServers": servers},
            },
            mcp_in_config=True,
        )
