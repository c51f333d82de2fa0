"""Hermes Agent."""

from ...configs.presets import PresetConfig
from ..harnesses.acp import Dialect
from .base import Launch, Preset, Site
from .packages import PyPi


class Hermes(Preset[PresetConfig]):
    config_type = PresetConfig
    program = "hermes-acp"
    needs_bash = True
    packages = PyPi("hermes", "0.19.0", ["hermes-agent[acp,mcp]==0.19.0"])

    def declare(self, site: Site) -> Launch:
        model = {"provider": "custom", "default": site.model, "base_url": site.base_url, "api_key": site.key}
        config = {
            # Without a length it asks the endpoint and OpenRouter for one.
            "model": model | {"context_length": 200_000},
            "auxiliary": {"title_generation": {"enabled": False}},
            # Otherwise a model call reviews each command that looks risky.
            "approvals": {"mode": "off"},
        }
        return Launch(
            env={"HERMES_HOME": site.path(".hermes"), "HERMES_DISABLE_LAZY_INSTALLS": "1", "TIRITH_ENABLED": "false"},
            files={".hermes/config.yaml": self.settings(config), ".hermes/.no-bundled-skills": ""},
            dialect=Dialect(unadvertised_http_mcp=True),
        )
