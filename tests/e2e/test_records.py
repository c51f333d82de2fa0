"""Who can read our traces: with and without plugins, verifiers, and later versions of ourselves."""

import json
import shutil
import subprocess
import sys

import pytest

from rollstream.schemas import Trace, WireAgentConfig, WireTrace
from rollstream.workers import make_agent

from ..support.model import Raw
from ..support.world import PUPPET, ROOT, require

PLUGIN = f"""
from rollstream.configs import HarnessConfig
from rollstream.workers import AcpHarness

class ParrotConfig(HarnessConfig):
    word: str

class Parrot(AcpHarness):
    config_type = ParrotConfig

    def command(self, context):
        context.env["WORD"] = self.config.word
        return {PUPPET!r}
"""


def test_a_plugins_trace_loads_loose_without_it_and_strict_with_it(project):
    project.write("site/parrot.py", PLUGIN)
    project.write("site/parrot-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: parrot\nVersion: 1\n")
    project.write("site/parrot-1.dist-info/entry_points.txt", "[rollstream.harnesses]\nparrot = parrot:Parrot\n")
    project.config(["say(os.environ['WORD'])"], agent={"harness": {"id": "parrot", "command": None, "word": "ok"}})
    installed = {"PYTHONPATH": str(project.path / "site")}
    project.run("run", "run.toml", **installed)
    line = (project.path / "runs/run/traces.jsonl").read_text()

    trace = WireTrace.model_validate_json(line)
    assert (trace.reward, trace.agent.config.harness.model_extra["word"]) == (1, "ok")
    assert trace.to_json().decode() == line.strip()
    with pytest.raises(ValueError, match="the harness plugin 'parrot' is not installed"):
        Trace.model_validate_json(line)
    project.run("replay", "runs/run", "--out", "again")
    strict = "from rollstream.schemas import Trace; print([Trace.model_validate_json(input()).agent.config.harness])"
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", strict], input=line, text=True, env=project.env | installed
    )
    assert output.startswith("[ParrotConfig(")


def test_the_folder_of_trace_version_3_still_opens(project):
    shutil.copytree(ROOT / "tests/fixtures/trace-v3", project.path / "old")
    lines = (project.path / "old/traces.jsonl").read_bytes().splitlines()
    for line in lines:
        for read in (Trace, WireTrace, Trace[WireAgentConfig]):
            trace = read.model_validate_json(line)
            assert json.loads(trace.to_json()) == json.loads(line)
            agent = make_agent(trace.agent.config)
            assert agent.config.model_dump() == json.loads(line)["agent"]["config"]
            assert agent.runtime_config.type == trace.runtime.type == "subprocess"
    figures = json.loads(project.run("report", "old", "--json").stdout)
    assert json.loads((project.path / "old/summary.json").read_text()).items() <= figures.items()
    project.run("replay", "old", "--out", "new", code=1)
    assert project.summary("trace-v3", "new") == project.summary("old", ".")


READ_WITH_VERIFIERS = """
import json, sys
from verifiers.v1 import WireTrace
for line in sys.stdin:
    trace = WireTrace.model_validate_json(line)
    usage = trace.usage and [trace.usage.input_tokens, trace.usage.completion_tokens]
    print(json.dumps([trace.ok, trace.reward, trace.last_reply, usage, trace.num_output_tokens, len(trace.branches)]))
"""


@pytest.mark.slow
def test_verifiers_reads_the_same_reward_reply_and_usage(project, model):
    python = ROOT / ".venv-verifiers/bin/python"
    require(python.exists(), "verifiers' environment; run `make test-slow`")
    usage = {"prompt_tokens": 10, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 6}}
    odd = {"content": "model's words", "finish_reason": "content_filter", "usage": usage}
    model.answer = lambda request: odd if request["messages"][-1]["content"] else Raw(400, "empty")
    reserved = {
        "id": 5,
        "timeout": 30,
        "idx": "x",
        "name": 1,
        "artifacts": "a",
        "skills": 3,
        "resources": [],
        "image": None,
    }
    tasks = [
        {"prompt": "chat('hi'); say('ok')", "answer": "ok", **reserved},
        {"prompt": "update('tool_call', toolCallId='t'); meta(1); say('wrong')", "answer": "ok", "id": "b"},
        {"prompt": "chat('')", "answer": "ok", "id": "c"},
    ]
    project.config(tasks, agent=model.seat, rewards={"correct": {"weight": 0.5}, "more": {"fn": "contains"}})
    project.run("run", "run.toml", code=1)
    project.config(["ok"], name="command", agent={"harness": {"id": "command", "command": ["cat"]}})
    project.run("run", "command.toml")
    project.run("run", "demo", "--rollouts", 1)
    files = [*project.path.glob("runs/*/traces.jsonl"), ROOT / "tests/fixtures/trace-v3/traces.jsonl"]
    lines = "".join(path.read_text() for path in files)

    theirs = subprocess.run([python, "-P", "-c", READ_WITH_VERIFIERS], input=lines, capture_output=True, text=True)
    assert theirs.returncode == 0, theirs.stderr
    ours = []
    for trace in map(WireTrace.model_validate_json, lines.splitlines()):
        total = trace.usage
        counted = [total.input_tokens, total.completion_tokens] if total.completion_tokens else None
        ours.append(
            [
                trace.ok,
                trace.reward or 0,
                trace.last_reply.strip(),
                counted,
                total.completion_tokens,
                int(bool(trace.nodes)),
            ]
        )
    assert list(map(json.loads, theirs.stdout.splitlines())) == ours
    assert [True, 1.5, "ok", [10, 4], 4, 1] in ours
