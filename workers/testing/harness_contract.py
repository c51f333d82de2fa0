"""What every harness must do, as tests."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncIterator
from typing import Any

import psutil
import pytest

from ...configs.endpoint import SCRIPTED_URL
from ...configs.run import GatewayConfig
from ...schemas.trace import Trace, WireTrace
from ..failures import Failure
from ..gateway.scripted import STALL
from ..gateway.server import Gateway
from ..harnesses.base import HarnessSession, SessionContext
from ..harnesses.transcript import Transcript
from ..local.solo import Agent, make_agent
from ..recording import NoEvents
from .waiting import PATIENCE_SECONDS, eventually

# The tests set this variable for the agent, and find its processes by it.
MARK = "ROLLSTREAM_CONTRACT_TEST"


class HarnessContract:
    """Define the fixture `harness_config`. The agent runs on the subprocess runtime, against the scripted model.

    For an agent that does not pass its prompt to a model, override the three texts below.
    """

    pytestmark = pytest.mark.asyncio

    prompt = "Say something."
    reply = "I am the scripted demo model"
    """What the reply to `prompt` contains, in any turn."""
    endless_prompt = f"{STALL}."
    """Keeps the agent busy until it is stopped."""

    @pytest.fixture
    def harness_config(self) -> dict[str, Any]:
        """The table `[env.agent.harness]`, as in `{"id": "my-agent"}`."""
        raise NotImplementedError("define the fixture harness_config in your subclass")

    @pytest.fixture
    def agent(self, harness_config: dict[str, Any]) -> Agent:
        harness = harness_config | {"env": harness_config.get("env", {}) | {MARK: uuid.uuid4().hex}}
        return make_agent({"harness": harness, "model": "scripted", "client": {"base_url": SCRIPTED_URL}})

    async def test_a_rollout_records_every_turn(self, agent: Agent) -> None:
        agent.check_host()
        trace = await agent.run_async({"prompt": self.prompt, "followups": [self.prompt]})
        assert trace.ok, trace.errors
        assert [(turn.prompt, turn.stop_reason) for turn in trace.turns] == [(self.prompt, "end_turn")] * 2
        assert [turn.reply.count(self.reply) for turn in trace.turns] == [1, 1]
        assert "teardown_errors" not in trace.info

    async def test_its_trace_loads_loose_and_strict_and_rebuilds_the_agent(self, agent: Agent) -> None:
        line = (await agent.run_async(self.prompt)).to_json()
        assert make_agent(WireTrace.model_validate_json(line).agent.config).config == agent.config
        assert Trace.model_validate_json(line).agent.config == agent.config

    async def test_close_may_be_called_twice_and_ends_the_agent(self, agent: Agent) -> None:
        async with _session_of(agent) as session:
            assert await session.turn(self.prompt) == "end_turn"
            await session.close()
            await session.close()
            await eventually(lambda: not _programs_of(agent))
            with pytest.raises(RuntimeError):
                await session.turn(self.prompt)

    async def test_close_stops_a_turn_that_was_cut_short(self, agent: Agent) -> None:
        """This is what happens at a timeout, and when a run is cancelled."""
        async with _session_of(agent) as session:
            turn = await self._start_endless_turn(agent, session)
            turn.cancel()
            await asyncio.wait([turn])
            assert turn.cancelled(), "the turn must let a cancellation pass"
            closing = asyncio.create_task(session.close())
            assert (await asyncio.wait([closing], timeout=PATIENCE_SECONDS))[0], "close must take bounded time"
            await closing
            await eventually(lambda: not _programs_of(agent))

    async def test_an_agent_that_is_killed_is_a_failure_and_not_an_answer(self, agent: Agent) -> None:
        """If the turn returned normally, a killed agent's empty reply would be scored."""
        async with _session_of(agent) as session:
            turn = await self._start_endless_turn(agent, session)
            for program in _programs_of(agent):
                program.kill()
            with pytest.raises(Failure):
                await asyncio.wait_for(turn, PATIENCE_SECONDS)

    async def _start_endless_turn(self, agent: Agent, session: HarnessSession) -> "asyncio.Task[str]":
        turn = asyncio.create_task(session.turn(self.endless_prompt))
        await eventually(lambda: turn.done() or (session.context.transcript.turns and _programs_of(agent)))
        assert not turn.done(), "endless_prompt must keep the agent busy"
        return turn


@contextlib.asynccontextmanager
async def _session_of(agent: Agent) -> AsyncIterator[HarnessSession]:
    """A session whose box outlives it, so that a test sees what the harness itself leaves running."""
    config = agent.config
    async with Gateway() as gateway, agent.open_box() as box:
        route = await gateway.open_route(config, GatewayConfig(), NoEvents(), "contract")
        env = config.harness.env | agent.forwarded_env() | route.environment(await box.reach(gateway))
        transcript = Transcript(NoEvents(), config.harness.metadata, None)
        session = await agent.harness.open_session(SessionContext(box, env, None, transcript))
        try:
            yield session
        finally:
            await box.end_processes()
            await session.close()
            gateway.close_route(route)


def _programs_of(agent: Agent) -> list[psutil.Process]:
    """Return the live programs that the harness started. Their children are left out, because the box kills those."""
    marked = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == agent.config.harness.env[MARK]:
                marked[process] = process.ppid()
    return [process for process, parent in marked.items() if parent == os.getpid()]
