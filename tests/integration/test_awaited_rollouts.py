"""`rollout`, the options of `submit`, and several clients of one run."""

import asyncio

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import AsyncRun
from rollstream.pipeline.redis.control import cancel_run

from ..support.feeds import config, task, training_config
from ..support.inference import conversation
from ..support.world import eventually


async def test_each_rollout_has_its_own_endpoint_model_and_sampling(inference, workers):
    configured, own, replica = inference(), inference(), inference()
    settings = training_config(configured, env={"agent": {"sampling": {"temperature": 0.5, "top_p": 0.9, "seed": 1}}})
    async with AsyncRun(settings) as run, run.feed("trainer") as feed:
        options = {"model": "lora-7", "sampling": {"temperature": 1, "top_k": 5, "seed": None}, "policy_version": 7}
        plain, changed, spread = await asyncio.gather(
            run.rollout(conversation(10)),
            run.rollout(conversation(10, right=False), base_url=own.url, **options),
            run.rollouts(conversation(10), base_url=[own.url, replica.url], group_size=6),
        )
        assert sorted(len(group.traces) for group in await feed.groups(3)) == [1, 1, 6]
    assert (plain.reward, changed.reward, [it.traces[0].rollout.index for it in spread]) == (1, 0, [*range(6)])
    assert (len(configured.log), len(own.log + replica.log), bool(replica.log)) == (1, 7, True)
    [sample], seat = changed.traces[0].samples(), changed.traces[0].agent.config
    assert (sample.sampling, sample.policy_versions) == ({"temperature": 1, "top_p": 0.9, "top_k": 5}, (7, 7))
    assert (seat.model, seat.client.base_url) == ("lora-7", own.url)
    assert [it.request["top_k"] for it in own.log if it.request["model"] == "lora-7"] == [5]
    await eventually(lambda: len(workers.project.traces()) == 8)
    assert await workers.store.redis.keys("*replies*") == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_url": "localhost:8000"}, "client.base_url: give the endpoint's full URL"),
        ({"base_url": []}, "client.base_url"),
        ({"base_url": "http://user:secret@127.0.0.1/v1"}, "no credentials"),
        ({"model": ""}, "model: "),
        ({"sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"sampling": {"stop": object()}}, "values that JSON can hold"),
        ({"group_size": 0}, "group_size must be an int from 1"),
        ({"priority": 0.5}, "priority must be an int from -1000"),
        ({"retry_errors": True}, "retry_errors must be an int"),
        ({"prority": 1}, "did you mean 'priority'"),
    ],
)
async def test_a_bad_option_is_refused_and_adds_nothing(inference, start_redis, options, words):
    async with AsyncRun(training_config(inference()), redis=start_redis().url) as run:
        with pytest.raises((UsageError, TypeError), match=words):
            await run.submit(conversation(10), **options)
        assert (await run.status())["total"] == 0


async def test_cancelling_the_call_or_leaving_stops_the_rollout_at_any_moment(inference, workers):
    (server := inference()).pause("keep")
    async with AsyncRun(training_config(server, feeds=[])) as run:
        rollouts = [asyncio.create_task(run.rollout(conversation(10))) for _ in range(2)]
        await eventually(lambda: len(server.open_calls) == 2)
        rollouts.append(asyncio.create_task(run.rollout(conversation(10))))
        await asyncio.sleep(0)
        for rollout in rollouts[1:]:
            rollout.cancel()
        await workers.until(lambda status: status.cancelled == 2)
    with pytest.raises(UsageError, match="left run 'run' while it awaited"):
        await rollouts[0]
    assert (await workers.until(lambda status: status.done)).cancelled == 3
    await eventually(lambda: not server.open_calls)


async def test_a_rollout_ends_when_its_run_is_cancelled_or_replaced(inference, workers):
    (server := inference()).pause("keep")
    for end in ("cancelled", "replaced"):
        async with AsyncRun(settings := training_config(server, feeds=[]), fresh=True) as run:
            rollout = asyncio.create_task(run.rollout(conversation(10)))
            await workers.until(lambda status: status.running)
            if end == "cancelled":
                await cancel_run(workers.store, "run")
                assert (await rollout).traces[0].status == "cancelled"
            else:
                async with AsyncRun(settings, fresh=True):
                    with pytest.raises(UsageError, match="replaced or deleted"):
                        await rollout


async def test_a_caller_is_told_when_an_unread_feed_keeps_its_rollout_from_starting(workers, caplog):
    async with AsyncRun(config(limits={"lag_bytes": 100})) as run:
        await run.rollout(task())
        second = asyncio.create_task(run.rollout(task()))
        await eventually(lambda: "drop an unread feed" in caplog.text)
        await run.drop_feed("trainer")
        assert (await second).reward == 1


async def test_an_error_is_run_again_as_often_as_submit_allows(workers):
    project = workers.project
    fails_twice = project.counting(f"os._exit(1) if os.path.getsize('{project.path}/launches') < 3 else say('ok')")
    async with AsyncRun(config(feeds=[])) as run:
        mended = await run.rollout(task(fails_twice), retry_errors=2)
        broken = await run.rollout(task("os._exit(1)"), retry_errors=1)
        await run.close(wait=True)
        assert [(await run.status())[name] for name in ("total", "scored", "errors")] == [2, 1, 1]
    for episode, reward, attempts in ((mended, 1, 3), (broken, None, 2)):
        trace = episode.traces[0]
        assert (trace.reward, trace.rollout.attempt) == (reward, attempts)
        assert [error.type for error in trace.errors] == ["AgentCrashed"] * 2
    assert await workers.store.redis.exists("rollstream:run:notes") == 0


async def test_clients_that_open_together_share_the_run_and_the_last_to_leave_closes_it(workers):
    clients = await asyncio.gather(*(AsyncRun(config(feeds=[])).__aenter__() for _ in range(4)))
    for left, client in enumerate(clients):
        assert ((await workers.status()).taking, (await client.rollout(task())).reward) == (True, 1), left
        await client.__aexit__(None)
    assert (await workers.until(lambda status: status.done)).scored == 4


async def test_a_client_that_was_taken_for_dead_opens_the_run_again(workers):
    async with AsyncRun(config(feeds=[])) as busy:
        async with AsyncRun(config(feeds=[])):
            await busy._replies.close()
        await workers.store.redis.zadd("rollstream:run:clients", {busy._client.id: 0})
        await workers.until(lambda status: status.done)
        await busy.submit(task())
    assert (await workers.until(lambda status: status.done)).scored == 2


async def test_a_trainer_may_rejoin_with_another_name_for_its_weights(inference, start_redis):
    server, url = inference(), start_redis().url
    for agent in ({}, {"model": "step-2", "sampling": {"cache_salt": "2"}}):
        async with AsyncRun(training_config(server, env={"agent": agent}), redis=url):
            pass
    with pytest.raises(UsageError, match=r"cannot resume(?s:.*)temperature"):
        await AsyncRun(training_config(server, env={"agent": {"sampling": {"temperature": 0}}}), redis=url).__aenter__()
