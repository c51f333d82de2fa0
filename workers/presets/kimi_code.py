"""Kimi Code."""

import tomli_w

from ...configs.presets import AskingPresetConfig
from .base import Launch, Preset, Site
from .packages import Npm


class KimiCode(Preset[AskingPresetConfig]):
    config_type = AskingPresetConfig
    program = "kimi"
    packages = Npm("kimi-code", "2.1.0", ["@moonshot-ai/kimi-code@2.1.0"])

    def declare(self, site: Site) -> Launch:
        return Launch(
            args=["acp"],
            env={
                "KIMI_CODE_HOME": site.path(".kimi-code"),
                "KIMI_MODEL_NAME": site.model,
                "KIMI_MODEL_API_KEY": site.key,
                "KIMI_MODEL_BASE_URL": site.base_url,
                "KIMI_MODEL_PROVIDER_TYPE": "openai",
                "KIMI_DISABLE_TELEMETRY": "1",
                "KIMI_CODE_NO_AUTO_UPDATE": "1",
            },
            files={".kimi-code/config.toml": tomli_w.dumps(self.settings({}))},
        )
