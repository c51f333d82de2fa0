"""Gemini CLI."""

import tomli_w

from ...configs.presets import AskingPresetConfig
from .base import LaunchContext, LaunchPlan, Preset
from .packages import Npm

# Web search runs at the provider, in a model call of its own that only Google's endpoint can answer.
_NO_WEB_SEARCH = {"toolName": "google_web_search", "decision": "deny", "priority": 999}
# Without these rules, Gemini CLI does not ask before what it thinks is read-only. For a command such as `ls`, it
# overrides any rule that has no pattern.
_ALWAYS_ASK = [
    {"toolName": "run_shell_command", "argsPattern": "command", "decision": "ask_user", "priority": 998},
    {"toolName": "*", "decision": "ask_user", "priority": 997},
]


class GeminiCli(Preset[AskingPresetConfig]):
    config_type = AskingPresetConfig
    program = "gemini"
    skills_folder = ".gemini/skills"
    needs_bash = True
    packages = Npm(
        "gemini-cli",
        "0.72.0",
        ["@google/gemini-cli@0.72.0"],
        as_of="2026-12-25",
        # The entry point imports the main module dynamically, under a name that each version changes.
        compiled={program: [".bin/gemini", "@google/gemini-cli/bundle/gemini-WZWZZYPL.js"]},
    )

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        settings = {
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            # Without these, it makes model calls to look for loops, choose who speaks next, mend edits and read pages.
            "model": {"disableLoopDetection": True, "skipNextSpeakerCheck": True},
            "tools": {"disableLLMCorrection": True},
            "experimental": {"directWebFetch": True},
        }
        rules = [_NO_WEB_SEARCH, *(_ALWAYS_ASK if self.config.permissions else ())]
        return LaunchPlan(
            args=["--acp", "--model", launch.model],
            env={
                "GEMINI_CLI_TRUST_WORKSPACE": "true",
                # Otherwise it starts a second Node.js process, only to raise its memory limit.
                "GEMINI_CLI_NO_RELAUNCH": "true",
            },
            files={
                ".gemini/settings.json": self.settings(settings),
                ".gemini/policies/rollstream.toml": tomli_w.dumps({"rule": rules}),
            },
        )
