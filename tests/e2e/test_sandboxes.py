"""Sandboxes in whole runs: what an agent can reach, and what is left afterwards."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.model import KEY
from ..support.project import merge
from ..support.redis_server import free_port
from ..support.sandboxes import SEARCH
from ..support.world import accepts, wait_for


def test_an_agent_that_looks_finds_no_answer_key_redis_home_or_other_rollout(fleet, model, isolated):
    """The whole project and Redis's socket folder are mounted. An integration test shows that the search works."""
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


@pytest.mark.slow
def test_the_subprocess_runtime_says_once_that_it_protects_nothing(fleet):
    fleet.config(["say('ok')"] * 3)
    session, *_ = fleet.workers()
    assert fleet.run("submit", "run.toml", "--wait").output.count("protects nothing") == 1
    assert session.output.count("protects nothing") == 1
    assert fleet.run("run", "run.toml", "--name", "here").output.count("protects nothing") == 1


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
