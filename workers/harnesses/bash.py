"""Our own small agent, `workers/agent`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...configs.harness import BashHarnessConfig
from .acp import AcpHarness
from .base import HarnessSession, SessionContext

AGENT_FOLDER = Path(__file__).parent.parent / "agent"
SYSTEM_PROMPT_FILE = ".system-prompt"


class BashHarness(AcpHarness[BashHarnessConfig]):
    config_type = BashHarnessConfig

    def command(self, context: SessionContext) -> Sequence[str]:
        # Without `site` it starts in a third of the time, and it needs only the standard library.
        return [sys.executable, "-S", "-E", str(AGENT_FOLDER), str(self.config.tool_timeout)]

    async def open_session(self, context: SessionContext) -> HarnessSession:
        if context.system_prompt:
            await context.box.write_files(context.box.home, {SYSTEM_PROMPT_FILE: context.system_prompt})
            env = context.env | {"SYSTEM_PROMPT_FILE": f"{context.box.home}/{SYSTEM_PROMPT_FILE}"}
            context = replace(context, env=env, system_prompt=None)
        return await super().open_session(context)
