"""Training at scale, through a fleet and stand-ins for the inference servers."""

import json
import random
import sys
import time
from collections import defaultdict

import pytest

from rollstream.pipeline import Run

from ..support.feeds import training_config
from ..support.inference import conversation, logprob_of
from ..support.tokens import training, with_tokens
from ..support.weight_syncs import MODES, sync_weights
from ..support.world import wait_for

pytestmark = pytest.mark.slow
LIVE = 200


def run_all_live(fleet, inference, mode):
    """Return the traces of LIVE rollouts that were all live at once, and the servers."""
    rng, servers = random.Random(0), [inference(tokens_a_step=4, version="0") for _ in range(2)]
    # The first sync outlasts the gateway's retries or, where the server holds the calls, all of the agent's time.
    longest, seconds_allowed = (16, 15) if mode == "server holds" else (5, 120)
    agent = {"timeout": {"rollout": seconds_allowed}, "retries": {"max_retries": 0}}
    name = (mode or "undisturbed").replace(" ", "-")
    settings = training_config(servers[0], {"replicas": [servers[1].url]}, name=name, env={"agent": agent}, feeds=[])
    rows = [conversation(*(rng.randint(20, 200) for _ in range(8)), name=n, right=n % 3) for n in range(LIVE // 2)]
    with Run(settings, redis=fleet.redis.url) as run:
        for server in servers:
            server.pause("keep")
        started = [run.start_rollouts(row, policy_version=0) for row in rows]
        wait_for(lambda: sum(len(server.open_calls) for server in servers) == LIVE)
        for server in servers:
            server.resume()
        version = 0
        while mode and not all(group.done() for group in started):
            time.sleep(2)
            sync_weights(mode, run, servers, version := version + 1, seconds=longest if version == 1 else 0.5)
        return [episode.traces[0] for group in started for episode in group.result(60)], servers


def test_weight_syncs_restart_no_rollout_change_no_reward_and_leave_each_token_its_version(fleet, inference):
    for _ in range(2):
        fleet.worker("session", "--concurrency", LIVE // 2)
    fleet.workers("scorer", "sink")
    rewards = [trace.reward for trace in run_all_live(fleet, inference, None)[0]]
    assert rewards == [float(bool(number // 2 % 3)) for number in range(LIVE)]
    for mode in MODES:
        traces, servers = run_all_live(fleet, inference, mode)
        assert [(it.reward, it.rollout.attempt, it.stop_condition) for it in traces] == [
            (reward, 1, "agent_completed") for reward in rewards
        ], mode
        # A call that was dropped just as the server finished it is made again, so the last answer to a prompt counts.
        logged = defaultdict(dict)
        for served in (served for server in servers for served in server.answered):
            logged[served.session][len(served.prompt)] = served
        for trace in traces:
            [sample], expected = trace.samples(), []
            for served in logged[f"{trace.rollout.run_uid}-{trace.rollout.id}"].values():
                expected += [None] * (len(served.prompt) - len(expected)) + list(map(int, served.versions))
            assert (sample.token_ids, sample.token_versions) == (served.prompt + served.completion, expected), mode
        calls = [served for server in servers for served in server.log]
        assert {it.outcome for it in calls} - {"answered"} == {
            "run aborts": {"dropped"},
            "server aborts": {"aborted"},
        }.get(mode, set())
        assert any(len(set(it.versions)) > 1 for it in calls) == (mode == "server holds")
        assert min(len(server.answered) for server in servers) > LIVE
        assert len({version for it in calls for version in it.versions}) > 1


def test_a_batch_of_512_rollouts_of_32000_tokens_is_read_before_any_is_acknowledged(fleet, model):
    rng = random.Random(0)
    ids = [rng.randrange(150_000) for _ in range(32_000)]
    logprobs = [logprob_of(rng.expovariate(0.01)) for _ in ids]
    answer = with_tokens([1], ids, message={"content": "word" * 32_000}, logprobs=logprobs)
    model.answer = lambda _: answer
    fleet.workers()
    agent = training(model) | {"harness": {"id": "chat"}}
    settings = {"name": "run", "rollouts": 8, "feeds": ["trainer"], "env": {"agent": agent}}
    with Run(settings, redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        for number in range(64):
            run.submit(f"Task {number}")
        traces = [trace for group in feed.groups(64, timeout=400) for trace in group.traces]
        assert (len(traces), traces[-1].samples()) == (512, [([1, *ids], [False] + [True] * 32_000, [0, *logprobs])])
        assert fleet.count("traces_bytes") < 512 * len(traces[0].to_json()) / 2
        feed.ack()


CLIENT = """
import asyncio, json, sys
from rollstream.pipeline import AsyncRun

async def main(url, *rows):
    async with AsyncRun("run.toml") as run:
        episodes = await asyncio.gather(*(run.rollout(json.loads(row), base_url=url) for row in rows))
        print([episode.reward for episode in episodes], flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def test_processes_await_their_own_rollouts_and_one_that_is_killed_does_not_keep_the_run_open(fleet, inference):
    fleet.workers()
    servers, rows = [inference() for _ in range(3)], [json.dumps(conversation(9, 9, right=it)) for it in (1, 0, 1)]
    fleet.write_toml("run.toml", training_config(servers[0], feeds=[]))
    for server in servers:
        server.pause("keep")
    first, second, killed = (fleet.start("-c", CLIENT, it.url, *rows, program=sys.executable) for it in servers)
    wait_for(lambda: all(len(server.open_calls) == 3 for server in servers))
    killed.kill()
    for client, server in zip((first, second), servers, strict=False):
        assert fleet.status()["open"]
        server.resume()
        assert (client.finish(), client.output) == (0, "[1.0, 0.0, 1.0]\n")
    servers[2].resume()
    assert len(fleet.finished()) == 9


def test_a_pause_and_awaited_rollouts_outlast_a_killed_worker_and_a_restart_of_redis(fleet, inference, short_leases):
    (server := inference()).pause("keep")
    doomed, *_ = fleet.workers()
    with Run(training_config(server, feeds=[]), redis=fleet.redis.url) as run:
        group = run.start_rollouts(conversation(9, 9), group_size=4)
        wait_for(lambda: len(server.open_calls) == 4)
        doomed.kill()
        fleet.worker("session")
        run.pause(abort=True)
        fleet.redis.kill()
        fleet.redis.start()
        server.resume()
        assert (server.open_calls, group.done()) == (set(), False)
        run.unpause(5)
        traces = [episode.traces[0] for episode in group.result(60)]
    assert [(it.reward, it.rollout.attempt, it.policy_versions) for it in traces] == [(1, 2, (5, 5))] * 4
