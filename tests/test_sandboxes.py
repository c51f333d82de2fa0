"""What bwrap and containers add to the contract: what a box sees, and what it does not."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import AgentConfig
from rollstream.workers.supervisor import frames

from .support.director import Director
from .support.model import KEY
from .support.project import merge, puppet_seat
from .support.redis_server import free_port
from .support.rollouts import BASH, Attempt
from .support.world import ROOT, STOCK_SERVER, accepts, eventually, program, wait_for

SEARCH = """
import glob, socket
def reachable(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0
def texts():
    for folder, folders, names in os.walk('/'):
        folders[:] = [it for it in folders if it not in ('proc', 'sys', 'dev', 'usr', 'lib', 'bin', 'node_modules')]
        yield from (os.path.join(folder, name) for name in names)
    yield from glob.glob('/proc/[0-9]*/environ') + glob.glob('/proc/[0-9]*/cmdline')
def holds(path):
    try:
        with open(path, 'rb') as file:
            data = file.read(2**20) if os.path.isfile(path) else b''
    except OSError:
        return False
    return any(word[::-1].encode() in data for word in WORDS)
say(json.dumps({
    'files': [path for path in texts() if holds(path)],
    'paths': [path for path in PATHS if os.path.isdir(path) and os.listdir(path) or holds(path)],
    'ports': [port for port in PORTS if reachable(socket.AF_INET, ('127.0.0.1', port))],
    'socket': reachable(socket.AF_UNIX, SOCKET),
    'processes': len(glob.glob('/proc/[0-9]*')),
    'beside': open(BESIDE).read(),
    'model': chat('reached'),
}))
"""


def test_an_agent_that_looks_finds_no_answer_key_redis_home_or_other_rollout(fleet, model, isolated):
    """Its whole project is mounted, and the folder of Redis's socket. The next test shows that the search works."""
    fleet.redis.client.config_set("appendonly", "no", "bind", "127.0.0.1", "port", port := free_port())
    assert accepts(port)
    answer, mark = "the-answer-7391", "left-by-another-rollout"
    words = [word[::-1] for word in (answer, KEY, mark, fleet.redis.url)]
    facts = {
        "WORDS": words,
        "PATHS": [str(fleet.path / name) for name in ("runs", "run.jsonl", "run.toml")] + [str(Path.home() / ".cache")],
        "PORTS": [port, int(model.url.split(":")[2].split("/")[0])],
        "SOCKET": str(fleet.redis.socket),
        "BESIDE": str(fleet.write("beside.txt", "mounted")),
    }
    other = f"[write(it, {mark!r}) for it in ('mark', '/tmp/mark', os.environ['HOME'] + '/mark')]; chat('wait')"
    search = f"globals().update({facts}); chat('ready')\n{SEARCH}"

    def answer_in_turn(request):
        text = request["messages"][-1]["content"]
        awaited = {"ready": "wait", "wait": "reached"}.get(text, text)
        wait_for(lambda: any(it["messages"][-1]["content"] == awaited for it in model.requests))
        return text

    model.answer = answer_in_turn
    seat = merge(
        model.seat,
        {
            "client": {"api_key_var": "MY_KEY"},
            "runtime": isolated,
            "harness": {"mounts": ["{config_dir}", str(Path(fleet.redis.socket).parent)]},
        },
    )
    fleet.config([{"prompt": prompt, "answer": answer} for prompt in (search, other)], agent=seat)
    result = fleet.run("run", "run.toml", MY_KEY=KEY)
    assert "protects nothing" not in result.output
    found = json.loads(fleet.traces()["0-0"]["turns"][0]["reply"])
    assert found.pop("processes") == 2
    assert found == {"files": [], "paths": [], "ports": [], "socket": False, "beside": "mounted", "model": "reached"}


async def test_the_search_finds_what_is_mounted_by_name(model, tmp_path, start_redis):
    program("bwrap")
    (tmp_path / "answers").write_text("the-answer")
    redis, port = start_redis(), int(model.url.split(":")[2].split("/")[0])
    answers, socket = str(tmp_path / "answers"), str(redis.socket)
    facts = {"WORDS": ["the-answer"[::-1]], "PATHS": [answers], "PORTS": [port], "SOCKET": socket, "BESIDE": answers}
    seat = model.seat | {"runtime": {"type": "bwrap", "network": True}, "harness": {"mounts": [answers, socket]}}
    found = json.loads((await Attempt(f"globals().update({facts})\n{SEARCH}", agent=seat)).replies[0])
    assert (answers in found["files"], found["paths"], found["ports"], found["socket"]) == (
        True,
        [answers],
        [port],
        True,
    )


async def test_the_users_home_shows_only_the_interpreter(isolated, tmp_path):
    code = f"say([os.path.exists(path) for path in {[str(tmp_path), str(ROOT / 'README.md'), '/etc/shadow']}])"
    assert (await Attempt(code, agent={"runtime": isolated})).replies == ["[False, False, False]"]


async def test_an_agent_can_change_no_mount_and_can_neither_kill_nor_speak_for_the_supervisor(isolated, tmp_path):
    script = (
        f"touch {tmp_path}/new || echo read-only; kill -9 1; kill -INT 1; echo forged > /proc/1/fd/1 || echo shut out"
    )
    code = f"import subprocess; say(subprocess.run({script!r}, shell=True, capture_output=True, text=True).stdout)"
    agent = {"runtime": isolated, "harness": {"mounts": [str(tmp_path)]}}
    attempt = await Attempt(code, agent=agent, taskset={"verify": {"command": "true"}})
    assert (attempt.replies, attempt.trace.info["verify"]["exit_code"]) == (["read-only\nshut out\n"], 0)


@pytest.mark.slow
async def test_the_bash_agent_reaches_its_model_and_both_kinds_of_mcp_server(isolated, model, stock_url):
    Director(model)
    prompts = ['[[tool:near_count_stock {"item": "nuts"}]]', '[[tool:far_count_stock {"item": "bolts"}]]', "[[sh:pwd]]"]
    servers = {"near": {"command": ["{python}", STOCK_SERVER]}, "far": {"url": stock_url}}
    attempt = await Attempt(*prompts, agent=model.seat | BASH | {"runtime": isolated}, taskset={"mcp_servers": servers})
    assert attempt.replies == ["Got 97", "Got 412", "Got /workspace\n"]


async def test_large_and_simultaneous_calls_pass_whole_and_a_hang_up_reaches_the_provider(isolated, model):
    code = (
        "from concurrent.futures import ThreadPoolExecutor; texts = [str(n) * 10**6 for n in range(8)];"
        "say(list(ThreadPoolExecutor(8).map(chat, texts)) == texts)"
    )
    assert (await Attempt(code, agent=model.seat | {"runtime": isolated})).replies == ["True"]
    model.answer = model.stay_silent
    code = "import socket; socket.setdefaulttimeout(0.3)\ntry: chat('hi')\nexcept OSError: time.sleep(0.3)"
    attempt = await Attempt(code, agent=model.seat | {"runtime": isolated})
    assert "the call was dropped after 0." in attempt.error.message


@pytest.mark.parametrize("moment", ["the agent", "verify"])
async def test_a_box_that_is_killed_is_a_retryable_error_not_a_score(isolated, moment):
    sleep = f"sleep {os.getpid()}{len(moment)}"
    code, verify = (f"os.system({sleep!r})", "true") if moment == "the agent" else ("say('ok')", sleep)
    attempt = asyncio.ensure_future(Attempt(code, agent={"runtime": isolated}, taskset={"verify": {"command": verify}}))
    [sleeper] = await eventually(
        lambda: [it for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"] == sleep.split()]
    )
    next(it for it in sleeper.parents() if "/supervisor" in it.cmdline()[-1]).kill()
    assert ((await attempt).error.type, attempt.result().remedy) == ("BoxError", "retry")


@pytest.mark.parametrize(
    ("kind", "script", "words"),
    [
        ("bwrap", None, "install the package bubblewrap"),
        ("bwrap", "echo 'No permissions' >&2; exit 1", "(No permissions); allow unprivileged user namespaces"),
        ("podman", None, "needs the program podman"),
        ("docker", "echo 'Cannot connect' >&2; exit 1", "(Cannot connect); start its engine"),
    ],
)
def test_a_runtime_that_the_host_cannot_provide_fails_at_once(project, kind, script, words):
    if script:
        project.write(f"bin/{kind}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    project.config(["say('ok')"], agent={"runtime": {"type": kind} | ({} if kind == "bwrap" else {"image": "any"})})
    assert words in project.run("run", "run.toml", code=2, PATH=str(project.path / "bin")).stderr
    assert not (project.path / "runs").exists()


async def test_a_mount_that_the_worker_lacks_stops_the_run():
    program("bwrap")
    attempt = await Attempt("say('ok')", agent={"runtime": {"type": "bwrap"}, "harness": {"mounts": ["/no/such"]}})
    assert (attempt.remedy, "cannot mount /no/such" in attempt.error.message) == ("stop", True)


@pytest.mark.slow
def test_the_subprocess_runtime_says_once_that_it_protects_nothing(fleet):
    fleet.config(["say('ok')"] * 3)
    session, *_ = fleet.workers()
    assert fleet.run("submit", "run.toml", "--wait").output.count("protects nothing") == 1
    assert session.output.count("protects nothing") == 1
    assert fleet.run("run", "run.toml", "--name", "here").output.count("protects nothing") == 1


@pytest.mark.parametrize("network", [True, False, None])
def test_a_containers_config_reads_back_from_a_trace(network):
    runtime = {"type": "podman", "image": "a", "memory": 0.5} | ({} if network is None else {"network": network})
    config = AgentConfig.model_validate(puppet_seat(runtime=runtime))
    assert "network" not in config.model_dump()["runtime"]
    assert AgentConfig.model_validate(config.model_dump()).runtime.network is network


PLUGIN = """
from rollstream.configs import RuntimeConfig
from rollstream.workers import Process, Runtime
import os, pathlib, shutil, tempfile


async def twice(rollout):
    agent = await rollout.open("agent")
    await agent.turn(rollout.task.prompt)
    await agent.turn(rollout.task.prompt)


class FolderConfig(RuntimeConfig):
    greeting: str = "hello"


class FolderRuntime(Runtime):
    config_type = FolderConfig

    async def start(self):
        self.id = self.workspace = self.home = tempfile.mkdtemp()
        self.processes = []

    async def open_process(self, argv, env, on_stdout, on_stderr):
        env = {"PATH": os.defpath, "GREETING": self.config.greeting, **env}
        self.processes.append(await Process.spawn(argv, env, self.workspace, on_stdout, on_stderr))
        return self.processes[-1]

    async def write_files(self, folder, files):
        for name, text in files.items():
            pathlib.Path(folder, name).write_text(text)

    async def collect(self, globs, max_bytes, exclude):
        return {}

    async def end_processes(self):
        for process in self.processes:
            await process.close()

    async def close(self):
        await self.end_processes()
        shutil.rmtree(self.workspace, ignore_errors=True)
"""
PLUGIN_PROJECT = """
[project]
name = "folder-runtime"
version = "1"
entry-points."rollstream.runtimes".folder = "folder_runtime:FolderRuntime"
entry-points."rollstream.envs".twice = "folder_runtime:twice"
"""


@pytest.mark.slow
def test_a_runtime_and_an_env_from_a_separately_installed_package(project, model):
    project.write("plugin/folder_runtime.py", PLUGIN)
    project.write("plugin/pyproject.toml", PLUGIN_PROJECT)
    site = project.path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", site, project.path / "plugin"], check=True
    )
    seat = model.seat | {"runtime": {"type": "folder", "greeting": "ok"}}
    project.config(["say(chat(os.environ['GREETING']))"], agent=seat, taskset={"verify": {"command": "true"}})
    assert "rollstream.runtimes" in project.run("run", "run.toml", code=2).stderr
    project.run("run", "run.toml", "--env.id", "twice", PYTHONPATH=str(site))
    trace = project.traces()["0-0"]
    assert (trace["reward"], trace["agent"]["runtime"]["greeting"], len(trace["turns"])) == (1, "ok", 2)
    project.run("report", "runs/run")


@given(
    st.lists(st.tuples(st.integers(0, frames.CONNECTED), st.integers(0, 2**32 - 1), st.binary())), st.integers(1, 40)
)
def test_frames_come_out_whole_however_they_are_cut(sent, size):
    wire, unpacker = b"".join(frames.pack(*frame) for frame in sent), frames.Unpacker()
    assert [frame for start in range(0, len(wire), size) for frame in unpacker.feed(wire[start : start + size])] == sent
