"""The `bash` and `chat` harnesses. Both run rollstream's own small agent, `workers/agent`; `chat` has no shell."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...configs.harness import BashHarnessConfig, ChatHarnessConfig
from ...schemas.encoding import encode
from ..runtimes.base import Needs
from .acp import AcpHarness
from .base import ConfigT, HarnessSession, SessionContext

AGENT_FOLDER = Path(__file__).parent.parent / "agent"


class _OwnAgent(AcpHarness[ConfigT]):
    takes_history = True

    def _launch(self, context: SessionContext, *options: str) -> list[str]:
        # -S skips `site`, which cuts start-up to a third. The agent needs only the standard library.
        python, folder = context.box.host_program(sys.executable), context.box.host_path(str(AGENT_FOLDER))
        return [python, "-S", "-E", folder, *options, *(["--ask"] if self.config.permissions else [])]

    def needs(self) -> Needs:
        return Needs(code=(str(AGENT_FOLDER),))

    async def open_session(self, context: SessionContext) -> HarnessSession:
        # ACP has no place for either of these, so each goes in a file that a variable names.
        history = encode(context.earlier_messages).decode() if context.earlier_messages else None
        given = {("SYSTEM_PROMPT_FILE", ".system-prompt"): context.system_prompt, ("HISTORY_FILE", ".history"): history}
        if files := {name: text for (_, name), text in given.items() if text}:
            await context.box.write_files(context.box.home, files)
            env = {variable: f"{context.box.home}/{name}" for variable, name in given if name in files}
            context = replace(context, env=context.env | env, system_prompt=None)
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
