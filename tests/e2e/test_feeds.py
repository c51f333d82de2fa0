"""Feeds and fed runs, with a fleet of workers."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import Feed, FeedLost, Run, TrlRollouts, read_episodes

from ..support.feeds import config, ids, task
from ..support.tokens import LOGPROB, by_bytes, training
from ..support.world import ROOT, wait_for


@pytest.mark.slow
def test_through_a_fleet_a_group_closes_with_its_failures_and_a_cancel_stops_its_agents(fleet):
    fleet.worker("session", "--concurrency", 2)
    fleet.workers("scorer", "sink")
    settings = config(rollouts=8, env={"agent": {"timeout": {"rollout": 600}}})
    with Run(settings, redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        run.submit(task(fleet.gated()), group="cancelled")
        wait_for(lambda: fleet.launches == 2)
        run.cancel("cancelled")
        assert ([trace.status for trace in feed.groups()[0].traces], fleet.launches) == (["cancelled"] * 8, 2)
        run.submit(task(f"try: os.mkdir('{fleet.path}/once'); os._exit(1)\nexcept OSError: say('ok')"))
        assert sorted(trace.status for trace in feed.groups()[0].traces) == ["error"] + ["scored"] * 7
        status = fleet.status()
        assert (status["open"], status["feeds"][0]["lag"]) == (True, 16)
        assert "retry_errors" in fleet.run("retry", "run", code=2).stderr
        fleet.run("drop", "run", "trainer")
        with pytest.raises(FeedLost):
            feed.ack()
        run.close(wait=True)
    assert (len(list(read_episodes(fleet.path / "runs/run"))), fleet.summary()["scored"]) == (16, 7)


READER = """
import json, sys, time
from rollstream.pipeline import Feed
with Feed("run", "trainer", lease=1) as feed:
    for number in range(2):
        print(json.dumps([group.id for group in feed.groups(3)]), flush=True)
        time.sleep(600 * number)
        feed.ack()
"""


def test_a_reader_that_is_killed_in_a_batch_loses_no_group(fleet):
    fleet.workers()
    with Run(config(), redis=fleet.redis.url) as run:
        submitted = [run.submit(task()) for _ in range(10)]
        reader = fleet.start("-c", READER, program=sys.executable)
        wait_for(lambda: reader.output.count("\n") == 2)
        reader.kill()
    acknowledged, in_hand = map(json.loads, reader.output.splitlines())
    with Feed("run", "trainer", redis=fleet.redis.url) as feed:
        again, rest = ids(feed.groups(3)), ids(feed.groups(99))
    assert (again, sorted(acknowledged + again + rest)) == (in_hand, sorted(submitted))


@pytest.mark.slow
def test_the_manuals_trainer_and_bare_client_get_the_same_tokens(fleet, model):
    page = (ROOT / "docs/training.md").read_text().partition("\n## ")[2]
    settings = re.findall(r"```toml\n(.*?)```", page, re.S)[0]
    fleet.write(
        "train.toml",
        settings.replace("http://127.0.0.1:8000/v1", model.url).replace('["trainer"]', '["trainer", "bare"]'),
    )
    model.answer = lambda request: by_bytes(request, "4")
    trainer, *others = re.findall(r"```python\n(.*?)```", page, re.S)
    bare = next(code for code in others if "import redis" in code).replace('"trainer"', '"bare"')
    given = (
        "import json\nfirst_step = 0\nbatches = [[{'question': f'{n} + {4 - n}?', 'answer': 4}] for n in range(2)]\n"
        "def train(rows): [print(json.dumps(row)) for row in rows]\n"
    )
    fleet.workers()
    outputs = []
    for code in (trainer, bare):
        program = fleet.start("-c", given + code, program=sys.executable)
        assert program.finish() == 0, program.output
        outputs.append(sorted(program.output.splitlines()))
    assert outputs[0] == outputs[1]
    reward, token_ids, mask, logprobs = json.loads(outputs[0][0])
    assert (len(outputs[0]), reward, bytes(token_ids)[-8:], sum(mask), logprobs[-1]) == (
        16,
        1,
        b"0 + 4?|4",
        1,
        52 * LOGPROB,
    )


def test_trl_gets_a_row_for_each_prompt_and_none_of_a_failure(fleet, model):
    model.answer = by_bytes
    fleet.workers()
    trainer = SimpleNamespace(
        state=SimpleNamespace(global_step=5),
        accelerator=SimpleNamespace(num_processes=1),
        processing_class=SimpleNamespace(eos_token_id=2),
    )
    two_calls = "chat('a'); call({'messages': [dict(role='user', content=it) for it in ('a', 'ok', 'b')]}); say('ok')"
    with Run(config(env={"agent": training(model)}), redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        rollouts = TrlRollouts(run, feed, task)
        rows = rollouts(["os._exit(1)"] * 2 + [two_calls] * 2, trainer)
        assert (rollouts.reward(**rows), rows["env_mask"][0]) == ([None, None, 1, 1], [0])
        assert (bytes(rows["prompt_ids"][2]), bytes(rows["completion_ids"][2])) == (b"a|", b"ok|b|ok")
        assert (rows["env_mask"][2], len(rows["logprobs"][2])) == ([1, 1, 0, 0, 0, 1, 1], 7)
        assert rollouts.traces[0].rollout.policy_version == 5
        with pytest.raises(UsageError, match="no rollout of the batch can be trained on: AgentCrashed"):
            rollouts(["os._exit(1)"] * 2, trainer)
        parts = TrlRollouts(run, task_of=task)([two_calls, "os._exit(1)", "os._exit(1)"], trainer)
        assert rollouts.reward(**parts) == [1, None, None]
        assert fleet.status()["feeds"][0]["unacknowledged"] == 2
