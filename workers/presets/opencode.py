"""OpenCode."""

import platform
import sys

from ...configs.presets import AskingPresetConfig
from .base import KEY_VARIABLE, PROVIDER, LaunchContext, LaunchPlan, Preset
from .packages import Npm

_SWITCHED_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


class OpenCode(Preset[AskingPresetConfig]):
    config_type = AskingPresetConfig
    program = "opencode"
    skills_folder = ".config/opencode/skills"
    packages = Npm("opencode", "1.19.5", ["opencode-ai@1.19.5"], as_of="2026-12-25")

    def argv(self, launch: LaunchContext, program: str) -> list[str]:
        if not self.installation:
            return super().argv(launch, program)
        # Run the platform's binary directly. The package's install script would link it, but we skip those scripts.
        box = launch.context.box
        system = "linux" if box.arch else sys.platform
        machine = "x64" if (box.arch or platform.machine()) in ("amd64", "x86_64") else "arm64"
        binary = self.installation.folder / f"node_modules/opencode-{system}-{machine}/bin/opencode"
        return [box.host_path(str(binary))]

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": launch.base_url, "apiKey": f"{{env:{KEY_VARIABLE}}}"},
            "models": {launch.model: {"modalities": {"input": ["text", "image"], "output": ["text"]}}},
        }
        config = {
            "model": f"{PROVIDER}/{launch.model}",
            "share": "disabled",
            "enabled_providers": [PROVIDER],
            "agent": {"title": {"disable": True}},
            "provider": {PROVIDER: provider},
            **({"permission": "ask"} if self.config.permissions else {}),
        }
        return LaunchPlan(
            args=["acp"],
            env={"OPENCODE_CONFIG": launch.path("opencode.json")}
            | {f"OPENCODE_DISABLE_{it}": "1" for it in _SWITCHED_OFF},
            files={"opencode.json": self.settings(config)},
        )
