"""Hermes Agent."""

from ...configs.presets import PresetConfig
from ..harnesses.acp import Dialect
from .base import LaunchContext, LaunchPlan, Preset
from .packages import PyPi


class Hermes(Preset[PresetConfig]):
    config_type = PresetConfig
    program = "hermes-acp"
    needs_bash = True
    packages = PyPi("hermes", "0.19.0", ["hermes-agent[acp,mcp]==0.19.0"])

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        model = {"provider": "custom", "default": launch.model, "base_url": launch.base_url, "api_key": launch.key}
        config = {
            # Without `context_length`, Hermes asks the endpoint and OpenRouter for it.
            "model": model | {"context_length": 200_000},
            "auxiliary": {"title_generation": {"enabled": False}},
            # With approvals on, Hermes makes a model call to review each command that looks risky.
            "approvals": {"mode": "off"},
        }
        return LaunchPlan(
            env={"HERMES_HOME": launch.path(".hermes"), "HERMES_DISABLE_LAZY_INSTALLS": "1", "TIRITH_ENABLED": "false"},
            files={".hermes/config.yaml": self.settings(config), ".hermes/.no-bundled-skills": ""},
            dialect=Dialect(unadvertised_http_mcp=True),
        )
