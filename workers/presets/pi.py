"""Pi, through the community's adapter."""

from typing import Any

from ...configs.presets import PiConfig
from .base import KEY_VARIABLE, PROVIDER, LaunchContext, LaunchPlan, Preset, merged
from .packages import Npm

_BUNDLE = "@earendil-works/pi-coding-agent/dist/bundle"


def models_file(launch: LaunchContext, config: PiConfig, key: str) -> dict[str, Any]:
    """Return the content of Pi's `models.json`, pointing at the gateway. Agents derived from Pi use it too."""
    # Pi tells providers apart by their URL, and sees only the gateway's. It would send `store`, which some refuse.
    ours = {"id": launch.model, "input": ["text", "image"], "compat": {"supportsStore": False}}
    model = merged(ours, config.model_settings or {})
    provider = {"baseUrl": launch.base_url, "api": "openai-completions", "apiKey": key, "models": [model]}
    return {"providers": {PROVIDER: provider}}


class Pi(Preset[PiConfig]):
    config_type = PiConfig
    program = "pi-acp"
    skills_folder = ".agents/skills"
    packages = Npm(
        "pi",
        "1.10.0",
        ["pi-acp@0.0.34", "@earendil-works/pi-coding-agent@1.10.0"],
        as_of="2026-12-25",
        compiled={
            "pi-acp": [".bin/pi-acp"],
            "pi": [f"{_BUNDLE}/cli-runtime.js", f"{_BUNDLE}/chunks/openai-completions-*.js"],
        },
    )
    tested = "run in CI"

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        settings = {"defaultProvider": PROVIDER, "defaultModel": launch.model, "quietStartup": True}
        servers = {name: server | {"exposure": "direct"} for name, server in launch.mcp_table().items()}
        return LaunchPlan(
            env={
                "PI_ACP_PI_COMMAND": launch.path(".pi/pi"),
                "PI_CODING_AGENT_DIR": launch.path(".pi/agent"),
                "PI_OFFLINE": "1",
                "PI_TELEMETRY": "0",
            },
            files={
                ".pi/pi": self.script(launch, "pi"),
                ".pi/agent/settings.json": self.settings(settings),
                ".pi/agent/models.json": models_file(launch, self.config, f"${KEY_VARIABLE}"),
                ".pi/agent/mcp.json": {"mcpServers": servers},
            },
            mcp_in_config=True,
        )
