"""Kimi Code."""

import tomli_w

from ...configs.presets import AskingPresetConfig
from .base import LaunchContext, LaunchPlan, Preset
from .packages import Npm


class KimiCode(Preset[AskingPresetConfig]):
    config_type = AskingPresetConfig
    program = "kimi"
    packages = Npm(
        "kimi-code",
        "2.1.0",
        ["@moonshot-ai/kimi-code@2.1.0"],
        as_of="2026-12-25",
        compiled={program: [f".bin/{program}"]},
    )

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        return LaunchPlan(
            args=["acp"],
            env={
                "KIMI_CODE_HOME": launch.path(".kimi-code"),
                "KIMI_MODEL_NAME": launch.model,
                "KIMI_MODEL_API_KEY": launch.key,
                "KIMI_MODEL_BASE_URL": launch.base_url,
                "KIMI_MODEL_PROVIDER_TYPE": "openai",
                "KIMI_DISABLE_TELEMETRY": "1",
                "KIMI_CODE_NO_AUTO_UPDATE": "1",
            },
            files={".kimi-code/config.toml": tomli_w.dumps(self.settings({}))},
        )
