"""The `command` harness. It launches a program for each turn, with the prompt on stdin and the reply on stdout."""

import asyncio
import codecs
from typing import Any

from ...configs.harness import CommandHarnessConfig
from ...schemas.encoding import encode
from ...schemas.messages import with_images
from ..failures import AgentCrashed, LimitExceeded
from ..host.process import LiveProcess, describe_exit
from ..runtimes.base import Needs
from .base import Harness, HarnessSession, SessionContext

CONVERSATION_FILE = ".conversation.json"
STOP_SECONDS = 0.5


class CommandSession(HarnessSession):
    def __init__(self, context: SessionContext, argv: list[str]) -> None:
        super().__init__(context)
        self._argv = argv
        self._process: LiveProcess | None = None

    async def answer(self, prompt: str) -> str:
        box, transcript = self.context.box, self.context.transcript
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        overflow: asyncio.Future[LimitExceeded] = asyncio.get_running_loop().create_future()

        def on_stdout(data: bytes) -> None:
            if not overflow.done() and (text := decoder.decode(data, final=not data)):
                try:
                    transcript.add_text(text)
                except LimitExceeded as error:
                    overflow.set_result(error)

        await box.write_files(box.home, {CONVERSATION_FILE: self._conversation()})
        env = self.context.env | {"ROLLSTREAM_CONVERSATION": f"{box.home}/{CONVERSATION_FILE}"}
        env |= {"ROLLSTREAM_MCP_SERVERS": encode(servers).decode()} if (servers := self.context.mcp_servers) else {}
        process = self._process = await box.open_process(self._argv, env, on_stdout, transcript.stderr)
        process.write(prompt.encode())
        process.close_stdin()
        await asyncio.wait([process.exited, overflow], return_when=asyncio.FIRST_COMPLETED)
        on_stdout(b"")
        if overflow.done():
            raise overflow.result()
        if status := process.exited.result():
            raise AgentCrashed(transcript.with_stderr(f"the agent {describe_exit(status)}"))
        return "end_turn"

    async def shut_down(self) -> None:
        if self._process:
            await self._process.interrupt(STOP_SECONDS)

    def _conversation(self) -> str:
        """Return the messages so far as JSON, ending with this turn's prompt."""
        context = self.context
        messages: list[tuple[str, Any]] = [("system", context.system_prompt)] if context.system_prompt else []
        messages += [(message["role"], message["content"]) for message in context.earlier_messages]
        for index, turn in enumerate(context.transcript.turns[context.first_turn :]):
            messages += [("user", with_images(turn.prompt, () if index else context.images)), ("assistant", turn.reply)]
        return encode([{"role": role, "content": content} for role, content in messages[:-1]]).decode()


class CommandHarness(Harness[CommandHarnessConfig]):
    config_type = CommandHarnessConfig
    takes_images = takes_history = True

    async def open_session(self, context: SessionContext) -> HarnessSession:
        return CommandSession(context, context.box.command(self.config.command))

    def needs(self) -> Needs:
        return Needs.of_command(self.config.command)
