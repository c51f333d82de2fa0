"""What bwrap and containers add to the contract: what a box sees, and what it does not."""

import asyncio
import functools
import json
import os

import psutil
import pytest

from rollstream.workers import Runtime, make_agent
from rollstream.workers.runtimes.borrowed import Borrowed

from ..support.director import Director
from ..support.rollouts import BASH, Attempt
from ..support.sandboxes import SEARCH
from ..support.world import ROOT, STOCK_SERVER, eventually, program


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


async def test_a_mount_that_the_worker_lacks_stops_the_run():
    program("bwrap")
    attempt = await Attempt("say('ok')", agent={"runtime": {"type": "bwrap"}, "harness": {"mounts": ["/no/such"]}})
    assert (attempt.remedy, "cannot mount /no/such" in attempt.error.message) == ("stop", True)


async def test_a_runtime_without_its_own_way_reads_the_same_tree_and_a_borrower_does_too(isolated):
    async with make_agent({"harness": {"id": "oracle"}, "runtime": isolated}).open_box() as box:
        borrowed = Borrowed(box)
        assert await Runtime.make_folder(box, "/tmp/a") == await borrowed.make_folder("/tmp/a") == "/tmp/a"
        files = {"deep/kept": (0o100755, b"k"), "b.tmp": (0o100644, b""), "large": (0o100644, bytes(99))}
        await borrowed.write_entries("/tmp/a", files | {"link": (0o120000, b"/etc/passwd")})
        wanted = {"a/deep/kept": files["deep/kept"], "a/large": (0, b""), "a/link": (0o120000, b"/etc/passwd")}
        for read in (borrowed.read_tree, functools.partial(Runtime.read_tree, box)):
            tree = await read("/tmp/a", ["*.tmp"], 10)
            assert {name: entry for name, entry in tree.items() if name not in ("a", "a/deep")} == wanted
            assert await read("/tmp/none", [], 10) == {}
        assert await borrowed.read_file("/tmp/a/deep/kept", 9) == b"k"
