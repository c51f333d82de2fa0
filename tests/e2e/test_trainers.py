"""Each adapter under its trainer's own classes or client. `make test-trainers` runs these, with no network."""

import json
import os
import re
import shutil
import socket
import urllib.request
from collections import Counter

import pytest

from rollstream.pipeline import Run

from ..support.feeds import training_config
from ..support.inference import END, calling, conversation, experts_of
from ..support.project import puppet_seat
from ..support.redis_server import free_port
from ..support.world import ROOT, accepts, require, wait_for

pytestmark = pytest.mark.trainers
PROGRAMS = ROOT / "tests/support/trainers"


JOINED = f"{calling('a')}; {calling('a', 'ok', 'b')}; say('ok')"
SPLIT = f"{calling('x')}; {JOINED}"
CRASH = "os._exit(1)"
SHORT, LONG = (
    [END if byte == ord("|") else byte for byte in text]
    for text in (b"<user>x|<assistant>ok|", b"<user>a|<assistant>ok|<user>b|<assistant>ok|")
)
LONG_MASK = [1] * 3 + [0] * len("<user>b|<assistant>") + [1] * 3
PROMPT_LENGTH = len("<user>a|<assistant>")


@pytest.fixture
def trainer(fleet):
    """Gives a function that starts a Python of the trainers' environment, or of verifiers'."""
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"], "run these by make test-trainers"
    fleet.workers()

    def start(*args, peer="trainers"):
        python = require(shutil.which(ROOT / f".venv-{peer}/bin/python"), "make test-trainers")
        return fleet.start(*args, program=python, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

    return start


@pytest.fixture
def servers(inference):
    return lambda kind="vllm", **flags: [
        inference(kind, reply=lambda _: {"content": "ok"}, experts=True, **flags) for _ in range(2)
    ]


def configure(fleet, rows, **taskset):
    """The config's own endpoint has no server, so a call reaches one only by the address that the trainer gives."""
    client = {"type": "train", "base_url": f"http://127.0.0.1:{free_port()}/v1", "routed_experts": True}
    table = {"env": {"agent": puppet_seat(model="policy", client=client)}, "rewards": {"correct": {"fn": "exact"}}}
    fleet.write_toml("run.toml", table | {"taskset": taskset})
    fleet.write("rows.json", json.dumps(rows))


def result_of(fleet, program, name="result.json"):
    program.may_crash = True
    assert program.wait(500) == 0, program.output[-6000:]
    return json.loads((fleet.path / name).read_text())


def user(code):
    return [{"role": "user", "content": code}]


def test_trl_trains_in_two_processes_that_each_have_half_a_group(fleet, trainer, inference):
    server = inference()
    fleet.write_toml("run.toml", training_config(server, feeds=[]))
    fleet.write("rows.json", json.dumps([conversation(9, 9), conversation(9, 9, name="b", right=False)]))
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = trainer("-m", "torch.distributed.run", "--nproc-per-node=2", *address, PROGRAMS / "with_trl.py")
    for rank in range(2):
        processes, steps, seen = result_of(fleet, program, f"result-{rank}.json")
        served = [it.prompt + it.completion for it in server.log]
        assert (processes, steps, sorted(reward for _, reward in seen)) == (2, 2, [0, 0, 1, 1])
        assert all(any(tokens[-len(ids) :] == ids for tokens in served) for ids, _ in seen)
    assert sorted(it["rollout"]["policy_version"] for it in fleet.finished().values()) == [0] * 4 + [1] * 4


def test_verl_gets_each_sample_in_both_of_its_trainers_and_no_reward_for_a_failure(fleet, trainer, servers):
    rows = [
        {"uid": name, "index": index, "raw_prompt": user(code), "reward_model": {"ground_truth": "ok"}}
        for index, (name, code) in enumerate({"joined": JOINED, "split": SPLIT, "crash": CRASH}.items())
    ]
    configure(fleet, rows, messages="messages", answer="{{ reward_model.ground_truth }}")
    page = (ROOT / "docs/trainers.md").read_text().partition("## verl")[2]
    loops = re.search(r"```yaml\n(.*?)```", page, re.S)[1]
    fleet.write("agent_loops.yaml", loops.replace("/path/to/train.toml", str(fleet.path / "run.toml")))
    replicas = servers()
    result = result_of(fleet, trainer(PROGRAMS / "with_verl.py", *(it.origin[7:] for it in replicas)))
    old, new, tags = result["old"], result["new"], result["tags"]
    for ids, attended, mask, scores in zip(*old.values(), strict=True):
        assert [token for token, bit in zip(ids, attended, strict=True) if bit] == LONG
        assert (mask[: len(LONG_MASK)], sum(mask), sum(scores)) == (LONG_MASK, 6, 1)
    assert {key: it["input_ids"] for key, it in new.items()} == {
        f"{name}_{number}_{index}": tokens
        for number in range(2)
        for name, index, tokens in (("joined", 0, LONG), ("split", 0, SHORT), ("split", 1, LONG))
    }
    last = new["split_0_1"]
    assert (last["loss_mask"], last["routed_experts"][:-1]) == (LONG_MASK, experts_of(LONG[:-1]).tolist())
    assert {(sum(new[key]["rm_scores"]), tags[key]["min_global_steps"]) for key in new} == {(1, 7)}
    assert [tags[it]["status"] for it in ("joined", "split", "crash")] == ["finished", "finished", "failure"]
    assert [{it.request["temperature"] for it in replica.log} for replica in replicas] == [{0.7}] * 2


def test_skyrl_accepts_the_batch_and_a_failure_moves_no_baseline(fleet, trainer, servers):
    codes = {"right": (SPLIT, "ok"), "wrong": (JOINED, "no"), "crash": (CRASH, "ok")}
    rows = [
        {"uid": name, "prompt": user(code), "env_class": None, "env_extras": {"answer": answer}}
        for name, (code, answer) in codes.items()
    ]
    configure(fleet, rows, messages="messages")
    whole, steps = result_of(fleet, trainer(PROGRAMS / "with_skyrl.py", servers()[0].origin)).values()
    assert (whole["rewards"], whole["stop_reasons"]) == ([1, 1, 0, 0, 0.5, 0.5], ["stop"] * 4 + ["error"] * 2)
    assert whole["loss_masks"] == [LONG_MASK] * 4 + [[0]] * 2
    tokens = [prompt + response for prompt, response in zip(*list(steps.values())[:2], strict=True)]
    assert (tokens[:6], steps["rewards"][:6]) == ([SHORT, LONG] * 2 + [LONG] * 2, [0, 1, 0, 1, 0, 0])


def test_verifiers_client_gets_episodes_with_tokens_and_can_cancel(fleet, trainer, servers):
    configure(fleet, [{"prompt": code, "answer": "ok"} for code in (SPLIT, CRASH)])
    (server, held), env_server = servers(), fleet.start("serve-env", "run.toml", "--address", "tcp://127.0.0.1:*")
    held.pause("keep")
    env_server.wait_to_say("Serving run at tcp://")
    address = env_server.output.split()[-1]
    assert "cannot listen at" in fleet.run("serve-env", "run.toml", "--address", address, code=2).stderr
    result = result_of(fleet, trainer(PROGRAMS / "with_prime_rl.py", address, server.url, held.url, peer="verifiers"))
    (ok, reward, branches), failed = result["episodes"]
    assert (ok, reward, [ids for ids, _, _ in branches], failed) == (
        True,
        1,
        [SHORT, LONG],
        [False, "AgentCrashed", []],
    )
    assert (branches[1][1][PROMPT_LENGTH:], branches[1][2][:-1]) == (LONG_MASK, experts_of(LONG[:-1]).tolist())
    assert {(it.request["model"], it.request["cache_salt"]) for it in server.log} == {("step-7", "7")}
    assert "give the endpoint's full URL" in result["refusal"]
    wait_for(lambda: fleet.count("cancelled"))
    env_server.terminate()
    assert (env_server.finish(), {it["rollout"]["policy_version"] for it in fleet.finished().values()}) == (0, {7})


def start_router(trainer, replicas):
    port = free_port()
    options = [f"--port={port}", f"--prometheus-port={free_port()}", "--host=127.0.0.1", "--prometheus-host=127.0.0.1"]
    trainer(
        "-m",
        "sglang_router.launch_router",
        *options,
        "--policy=manual",
        "--worker-urls",
        *(it.origin for it in replicas),
    )

    def is_ready():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/workers") as response:
            return sum(it["is_healthy"] for it in json.load(response)["workers"]) == len(replicas)

    wait_for(lambda: accepts(port) and is_ready(), "the router")
    return port


@pytest.mark.parametrize("return_ids", [True, False])
def test_behind_sglangs_router_ids_come_by_a_server_flag_or_the_error_says_so(fleet, trainer, inference, return_ids):
    replicas = [inference("sglang", version="3", return_ids=return_ids) for _ in range(2)]
    client = {"base_url": f"http://127.0.0.1:{start_router(trainer, replicas)}/v1"}
    with Run(training_config(replicas[0], client, feeds=[]), redis=fleet.redis.url) as run:
        traces = [it.traces[0] for it in run.rollouts(conversation(9, 9, 9), group_size=4)]
    assert not any("return_token_ids" in it.request for replica in replicas for it in replica.log)
    if return_ids:
        last = max((it.prompt + it.completion for replica in replicas for it in replica.log), key=len)
        assert [(it.token_ids, it.policy_versions) for trace in traces for it in trace.samples()] == [
            (last, (3, 3))
        ] * 4
        for replica in replicas:
            assert len(set(Counter(len(it.prompt) for it in replica.log).values())) < 2, "a rollout keeps its replica"
    else:
        assert {trace.errors[-1].type for trace in traces} == {"NoTokenIds"}
        assert re.search(r"sglang-router.*--return-input-ids.*client\.replicas", traces[0].errors[-1].message)


def test_slime_fills_a_batch_drops_a_failed_group_and_stops_its_stragglers(fleet, trainer, servers):
    if not (checkout := os.environ.get("SLIME")):
        pytest.skip("slime is in no registry; set SLIME to a checkout of it")
    fleet.env["PYTHONPATH"] = checkout
    # The scored groups wait until the failed one is known, and the last never ends.
    waiting = f"until('{fleet.path}/gate'); "
    codes = (waiting + JOINED, waiting + SPLIT, CRASH, "time.sleep(600)")
    configure(fleet, [{"prompt": code, "label": "ok"} for code in codes], answer="{{ label }}")
    program = trainer(PROGRAMS / "with_slime.py", start_router(trainer, servers("sglang", version="3")))
    wait_for(lambda: fleet.count("error") == 2 or program.poll() is not None)
    fleet.open_gate()
    result = result_of(fleet, program)
    samples = result["samples"]
    assert [(it["rollout_id"], it["tokens"]) for it in samples] == [
        *((0, LONG), (1, LONG)),
        *((2, SHORT), (2, LONG), (3, SHORT), (3, LONG)),
    ]
    assert samples[0] | {"tokens": None} == {
        **{"rollout_id": 0, "tokens": None, "response_length": len(LONG_MASK), "loss_mask": LONG_MASK, "reward": 1},
        **{"weight_versions": ["3"], "experts": experts_of(LONG[:-1]).tolist()},
    }
    assert (result["stragglers"], len(fleet.finished()), fleet.count("cancelled")) == (["aborted"] * 2, 8, 2)
