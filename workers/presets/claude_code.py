"""Claude Code, through the ACP project's adapter."""

from ...configs.presets import AskingPresetConfig
from ..harnesses.acp import Dialect
from .base import LaunchContext, LaunchPlan, Preset
from .packages import Npm

# Claude Code needs an "ask" rule for each tool. Without one, it does not ask before what it thinks is read-only.
_TOOLS = ["Bash", "Edit", "Write", "NotebookEdit", "Read", "Glob", "Grep", "WebFetch", "WebSearch"]


class ClaudeCode(Preset[AskingPresetConfig]):
    config_type = AskingPresetConfig
    program = "claude-agent-acp"
    skills_folder = ".claude/skills"
    needs_bash = True
    packages = Npm("claude-code", "0.101.0", ["@agentclientprotocol/claude-agent-acp@0.101.0"], as_of="2026-12-25")

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        # Avoid the mode "auto", which asks another model about each command. The mode "plan" would use it too.
        permissions = {"defaultMode": "default", "ask": _TOOLS if self.config.permissions else []}
        settings = {"permissions": permissions, "useAutoModeDuringPlan": False}
        return LaunchPlan(
            env={
                "CLAUDE_CONFIG_DIR": launch.path(".claude"),
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
                "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
                # This header starts the system prompt and varies, which would defeat the endpoint's prefix cache.
                "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
                # Tool search leaves tools out of the request, and only Anthropic's own endpoint can load them later.
                "ENABLE_TOOL_SEARCH": "false",
                "DISABLE_AUTOUPDATER": "1",
            },
            files={".claude/settings.json": self.settings(settings)},
            # Name the session, so that the agent makes no model call to generate a title.
            dialect=Dialect(session_meta={"claudeCode": {"options": {"extraArgs": {"name": "rollout"}}}}),
        )
