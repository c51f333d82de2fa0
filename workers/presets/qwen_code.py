"""Qwen Code."""

from ...configs.presets import AskingPresetConfig
from .base import LaunchContext, LaunchPlan, Preset
from .packages import Npm

# Qwen Code needs an "ask" rule for each tool. Without one, it does not ask before what it thinks is read-only.
_TOOLS = ["Bash", "Edit", "Read", "WebFetch"]


class QwenCode(Preset[AskingPresetConfig]):
    config_type = AskingPresetConfig
    program = "qwen"
    skills_folder = ".qwen/skills"
    needs_bash = True
    packages = Npm("qwen-code", "0.24.4", ["@qwen-code/qwen-code@0.24.4"], as_of="2026-12-25")

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        settings = {
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "preventSystemSleep": False},
            "security": {"auth": {"selectedType": "openai"}},
            # It takes a model whose name it does not know for one that reads only text, and leaves pictures out.
            "model": {"generationConfig": {"modalities": {"image": True}}},
            # Avoid the mode "auto", which asks the model about each command. Tool search would hide the MCP tools.
            "tools": {"approvalMode": "default", "toolSearch": {"enabled": False}},
            "permissions": {"ask": _TOOLS if self.config.permissions else []},
            # Each of these makes model calls of its own.
            "ui": {"enableFollowupSuggestions": False},
            "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False, "enableAutoSkill": False},
            "experimental": {"emitToolUseSummaries": False},
        }
        return LaunchPlan(
            args=["--acp"],
            # Otherwise it connects to MCP servers in the background, and starts the first turn without their tools.
            env={"QWEN_CODE_LEGACY_MCP_BLOCKING": "1"},
            files={".qwen/settings.json": self.settings(settings)},
        )
