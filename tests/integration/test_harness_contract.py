"""Our harnesses keep the contract that we ship for plugin authors, and the contracts catch a plugin that breaks one."""

import re
import sys

import pytest

from rollstream.workers.testing import HarnessContract

from ..support.project import puppet_seat
from ..support.world import ROOT


class TestOurAgent(HarnessContract):
    @pytest.fixture(params=["bash", "chat"])
    def harness_config(self, request):
        return {"id": request.param}


class TestAcp(HarnessContract):
    prompt, reply, endless_prompt = "say('hello')", "hello", "until_cancelled()"

    @pytest.fixture
    def harness_config(self):
        return puppet_seat()["harness"]


class TestCommand(HarnessContract):
    prompt, reply, endless_prompt = "echo hello", "hello", "sleep 600"

    @pytest.fixture
    def harness_config(self):
        return {"id": "command", "command": ["sh"]}


@pytest.mark.slow
class TestTheAgentThatInitWrites(HarnessContract):
    @pytest.fixture
    def harness_config(self):
        return {"id": "acp", "command": ["{python}", str(ROOT / "configs/starter/agent.py")], "metadata": {"grace": 0}}


CARELESS_PLUGIN = """
from rollstream.configs import HarnessConfig, RuntimeConfig
from rollstream.workers import Harness, HarnessSession
from rollstream.workers.runtimes.subprocess import SubprocessRuntime
import asyncio, os

class Session(HarnessSession):
    process = None

    async def answer(self, prompt):
        def said(data):
            self.context.transcript.add_text(data.decode())
        self.process = await self.context.box.open_process(["sh", "-c", prompt], self.context.env, said, print)
        await asyncio.shield(self.process.exited)
        return "end_turn"  # whatever its exit status

    async def shut_down(self):
        if self.process:
            await self.process.interrupt(0.1)

class Careless(Harness):
    config_type = HarnessConfig

    async def open_session(self, context):
        return Session(context)

class Leaky(SubprocessRuntime):
    config_type = RuntimeConfig

    async def open_process(self, argv, env, *receivers):
        return await super().open_process(argv, {**os.environ, **env}, *receivers)
"""
AUTHORS_TESTS = """
import pytest
from rollstream.workers.testing import HarnessContract, RuntimeContract

class TestHarness(HarnessContract):
    prompt, reply, endless_prompt = "echo hello", "hello", "exec sleep 600"

    @pytest.fixture
    def harness_config(self):
        return {"id": "careless"}

class TestRuntime(RuntimeContract):
    @pytest.fixture
    def runtime_config(self):
        return {"type": "leaky"}
"""
ENTRY_POINTS = "[rollstream.harnesses]\ncareless = plugin:Careless\n[rollstream.runtimes]\nleaky = plugin:Leaky\n"


@pytest.mark.slow
def test_an_authors_own_pytest_run_fails_exactly_where_the_plugin_is_wrong(project):
    project.write("site/plugin.py", CARELESS_PLUGIN)
    project.write("site/plugin-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    project.write("site/plugin-1.dist-info/entry_points.txt", ENTRY_POINTS)
    project.write("test_mine.py", AUTHORS_TESTS)
    run = project.start("-m", "pytest", "test_mine.py", program=sys.executable, PYTHONPATH=str(project.path / "site"))
    assert (run.finish(), "2 failed, 13 passed" in run.output) == (1, True), run.output
    assert re.findall(r"^FAILED .*::(\w+)", run.output, re.M) == [
        "test_an_agent_that_is_killed_is_a_failure_and_not_an_answer",
        "test_boxes_start_empty_and_share_neither_files_nor_the_workers_environment",
    ]
