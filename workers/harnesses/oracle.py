"""Runs a Harbor task's reference solution instead of an agent, to show that the task can be solved."""

import asyncio

from ...configs.harness import OracleHarnessConfig
from ..failures import Unsupported
from ..host.process import LiveProcess, Tail, describe_exit
from ..redaction import tail
from ..runtimes.base import in_bash
from .base import Harness, HarnessSession, SessionContext

OUTPUT_TAIL_BYTES = 16 * 2**10


class OracleSession(HarnessSession):
    _process: LiveProcess | None = None

    async def answer(self, prompt: str) -> str:
        context, output = self.context, Tail(OUTPUT_TAIL_BYTES)
        assert context.solution
        env = {"DEBIAN_FRONTEND": "noninteractive"} | context.env | context.solution.env
        self._process = await context.box.open_process(in_bash("/solution/solve.sh"), env, output, output)
        self._process.close_stdin()
        # A failing exit status is not an error. As in Harbor, only the tests decide whether the solution worked.
        status = await asyncio.shield(self._process.exited)
        text = f"{output}\n[solve.sh {describe_exit(status)}]".lstrip()
        context.transcript.add_text(text)
        if status:
            context.transcript.reports.setdefault("oracle", {"exit_code": status, "output": tail(str(output), 2000)})
        return "end_turn"

    async def shut_down(self) -> None:
        if self._process:
            await self._process.interrupt(patience=0.5)


class OracleHarness(Harness[OracleHarnessConfig]):
    config_type = OracleHarnessConfig

    async def open_session(self, context: SessionContext) -> HarnessSession:
        if not context.solution:
            raise Unsupported("the oracle runs a Harbor task's solution/solve.sh, but this is not a Harbor task")
        await context.box.write_entries("/solution", context.solution.files, emptied=True)
        return OracleSession(context)
