"""The `bash` and `chat` harnesses. Both run rollstream's own small agent, `workers/agent`; `chat` has no shell."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...configs.harness import BashHarnessConfig, ChatHarnessConfig
from ..runtimes.base import Needs
from .acp import AcpHarness
from .base import ConfigT, HarnessSession, SessionContext

AGENT_FOLDER = Path(__file__).parent.parent / "agent"
SYSTEM_PROMPT_FILE = ".system-prompt"


class _OwnAgent(AcpHarness[ConfigT]):
    def _launch(self, context: SessionContext, *options: str) -> list[str]:
        # -S skips `site`, which cuts start-up to a third. The agent needs only the standard library.
        python, folder = context.box.host_program(sys.executable), context.box.host_path(str(AGENT_FOLDER))
        return [python, "-S", "-E", folder, *options, *(["--ask"] if self.config.permissions else [])]

    def needs(self) -> Needs:
        return Needs(code=(str(AGENT_FOLDER),))

    async def open_session(self, context: SessionContext) -> HarnessSession:
        if context.system_prompt:
            await context.box.write_files(context.box.home, {SYSTEM_PROMPT_FILE: context.system_prompt})
            env = context.env | {"SYSTEM_PROMPT_FILE": f"{context.box.home}/{SYSTEM_PROMPT_FILE}"}
            context = replace(context, env=env, system_prompt=None)
        return await super().open_session(context)


class BashHarness(_OwnAgent[BashHarnessConfig]):
    config_type = BashHarnessConfig

    def command(self, context: SessionContext) -> Sequence[str]:
        return self._launch(context, str(self.config.tool_timeout))


class ChatHarness(_OwnAgent[ChatHarnessConfig]):
    config_type = ChatHarnessConfig
    executes_code = False

    def command(self, context: SessionContext) -> Sequence[str]:
        return self._launch(context, str(BashHarnessConfig().tool_timeout), "--chat")
