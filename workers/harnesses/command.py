"""A one-shot program, launched again for each turn: the prompt on stdin, the reply on stdout."""

import asyncio
import codecs

from ...configs.harness import CommandHarnessConfig
from ...schemas.encoding import encode
from ..failures import AgentCrashed, LimitExceeded
from ..process import Process, describe_exit
from .base import Harness, HarnessSession, SessionContext

CONVERSATION_FILE = ".conversation.json"
STOP_SECONDS = 0.5


class CommandSession(HarnessSession):
    def __init__(self, context: SessionContext, argv: list[str]) -> None:
        super().__init__(context)
        self._argv = argv
        self._process: Process | None = None

    async def answer(self, prompt: str) -> str:
        box, transcript = self.context.box, self.context.transcript
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        overflow: asyncio.Future[LimitExceeded] = asyncio.get_running_loop().create_future()

        def on_stdout(data: bytes) -> None:
            if not overflow.done() and (text := decoder.decode(data, final=not data)):
                content = {"type": "text", "text": text}
                try:
                    transcript.add_update({"sessionUpdate": "agent_message_chunk", "content": content})
                except LimitExceeded as error:
                    overflow.set_result(error)

        await box.write_files(box.home, {CONVERSATION_FILE: self._conversation()})
        env = self.context.env | {"ROLLSTREAM_CONVERSATION": f"{box.home}/{CONVERSATION_FILE}"}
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
            await self._process.stop(STOP_SECONDS)

    def _conversation(self) -> str:
        """The messages so far, ending with this turn's prompt."""
        messages = [("system", self.context.system_prompt)] if self.context.system_prompt else []
        for turn in self.context.transcript.turns:
            messages += [("user", turn.prompt), ("assistant", turn.reply)]
        return encode([{"role": role, "content": content} for role, content in messages[:-1]]).decode()


class CommandHarness(Harness[CommandHarnessConfig]):
    config_type = CommandHarnessConfig

    async def open_session(self, context: SessionContext) -> HarnessSession:
        return CommandSession(context, self.config.command)
