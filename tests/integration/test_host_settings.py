"""Settings of the host that must not break an agent: a proxy, and a long TMPDIR."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollstream.workers.runtimes.engine import Engine

from ..support.redis_server import free_port
from ..support.rollouts import Attempt
from ..support.world import program

# urllib takes its proxy from the environment, as most agents' clients do.
CALL = (
    "import urllib.request as web; body = json.dumps({'messages': [{'role': 'user', 'content': 'reached'}]}).encode()\n"
    "key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
    "answer = web.urlopen(web.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, key))\n"
    "say(json.load(answer)['choices'][0]['message']['content'])"
)
PROXIES = "say(json.dumps({name: value for name, value in os.environ.items() if 'proxy' in name.lower() and value}))"


@pytest.mark.parametrize("runtime", ["subprocess", "bwrap"])
async def test_an_agent_with_a_proxy_calls_the_gateway_directly(model, runtime):
    if runtime == "bwrap":
        program("bwrap")
    env = {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "inner.test"}
    attempt = await Attempt(CALL, PROXIES, agent=model.seat | {"harness": {"env": env}, "runtime": {"type": runtime}})
    assert attempt.replies[0] == "reached"
    assert json.loads(attempt.replies[1]) == env | dict.fromkeys(("NO_PROXY", "no_proxy"), "inner.test,127.0.0.1")


@pytest.mark.slow
async def test_a_proxy_that_the_container_was_given_is_kept_but_not_for_the_gateway(model, image, monkeypatch):
    proxy, options = f"http://127.0.0.1:{free_port()}", os.environ.get("ROLLSTREAM_CONTAINER_OPTIONS", "")
    monkeypatch.setenv("ROLLSTREAM_CONTAINER_OPTIONS", f"{options} --env http_proxy={proxy}")
    attempt = await Attempt(CALL, PROXIES, agent=model.seat | {"runtime": {"type": "podman", "image": image}})
    assert (attempt.replies[0], json.loads(attempt.replies[1])["http_proxy"]) == ("reached", proxy)


def test_docker_is_told_each_proxy_variable_so_that_it_adds_none_of_its_own():
    options = Engine("docker", "false", {}).run_options({"ftp_proxy": "the image's"})
    given = dict(value.split("=") for option, value in itertools.pairwise(options) if option == "--env")
    names = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "all", "no")]
    assert given == dict.fromkeys([*names, *map(str.upper, names)], "") | {"ftp_proxy": "the image's"}


def test_under_a_long_tmpdir_an_agent_has_room_for_sockets(project):
    (tmpdir := project.path / ("t" * 60)).mkdir()
    code = "import multiprocessing; multiprocessing.Manager().shutdown(); say(os.environ['TMPDIR'])"
    project.config([code])
    # Not forked from the tests' prepared process, which has already chosen its TMPDIR.
    command = [sys.executable, "-P", "-m", "rollstream.cli", "run", "run.toml"]
    subprocess.run(command, cwd=project.path, env=project.env | {"TMPDIR": str(tmpdir)}, check=True)
    scratch = Path(project.traces()["0-0"]["turns"][0]["reply"]).parents[1]
    assert (scratch.parent, scratch.exists(), list(tmpdir.iterdir())) == (Path("/tmp").resolve(), False, [])


def test_under_a_long_tmpdir_a_worker_removes_what_dead_workers_left_in_both_folders(tmp_path):
    short, long = tmp_path / "short", tmp_path / ("t" * 60)
    for folder in (short, long):
        (folder / "rs-scratch-dead/box-1").mkdir(parents=True)
        (folder / "rs-scratch-dead/lock").touch()
    code = (
        "import pathlib, sys; from rollstream.workers.host import cleanup\n"
        "cleanup.SHORT_TMPDIR = pathlib.Path(sys.argv[1]); cleanup.cleanup()"
    )
    subprocess.run([sys.executable, "-P", "-c", code, short], env=os.environ | {"TMPDIR": str(long)}, check=True)
    assert [*short.iterdir(), *long.iterdir()] == []
