"""Pauses, aborts and weight versions, with two session workers and a stand-in for the inference server."""

import asyncio
import os
import threading

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import AsyncRun
from rollstream.workers.gateway.endpoints import caller

from ..support.feeds import ids, training_config
from ..support.inference import conversation
from ..support.rollouts import Attempt
from ..support.world import eventually

pytestmark = pytest.mark.usefixtures("workers")
NO_RETRY = {"agent": {"retries": {"max_retries": 0}}}


async def until_sampling(server, calls=1):
    await eventually(lambda: sum(bool(it.completion) for it in list(server.open_calls)) >= calls)


def outcomes(episodes):
    return [(it.reward, it.traces[0].rollout.attempt) for it in episodes]


@pytest.mark.parametrize("abort", [False, True])
async def test_a_pause_returns_with_no_call_in_flight_and_later_calls_have_the_new_version(inference, abort):
    server = inference(tokens_a_step=1)
    async with AsyncRun(training_config(server, rollouts=8, feeds=[], env=NO_RETRY)) as run:
        server.pause("keep")
        group = asyncio.create_task(run.rollouts(conversation(10, 10), policy_version=3))
        await eventually(lambda: len(server.open_calls) == 8)
        if not abort:
            with pytest.raises(TimeoutError, match="may still have calls in flight"):
                await run.pause(timeout=0.5)
            server.resume()
        await run.pause(abort=abort)
        await eventually(lambda: not server.open_calls) if abort else None
        assert [it.outcome for it in server.log] == ["dropped" if abort else "answered"] * 8
        server.resume()
        await run.unpause(policy_version=4)
        episodes = await group
    assert outcomes(episodes) == [(1, 1)] * 8
    [sample] = episodes[0].traces[0].samples()
    first = 4 if abort else 3
    assert (sample.policy_versions, len(server.answered)) == ((first, 4), 16)
    assert [it for it in sample.token_versions if it is not None] == [first] * 11 + [4] * 11


async def test_the_commands_pause_with_an_abort_and_name_the_version(inference, workers):
    (server := inference()).pause("keep")
    async with AsyncRun(training_config(server, feeds=[])) as run:
        rollout = asyncio.create_task(run.rollout(conversation(10)))
        await eventually(lambda: server.open_calls)

        def command(*words):
            return asyncio.to_thread(workers.project.run, *words, "--redis", os.environ["REDIS_URL"])

        assert "No call is in flight" in (await command("pause", "run", "--abort")).stdout
        await eventually(lambda: not server.open_calls)
        server.resume()
        await command("unpause", "run", "--policy-version", 6)
        assert (await rollout).traces[0].policy_versions == (6, 6)


async def test_only_a_pause_without_abort_waits_for_a_judge(inference, model):
    released = threading.Event()
    model.answer = lambda _: released.wait(60) and "no verdict"
    judge = {"fn": "judge", "args": {"model": "m", "base_url": model.url, "field": "answer"}}
    async with AsyncRun(training_config(inference(), rollouts=1, rewards={"judged": judge})) as run:
        await run.submit(conversation(10))
        await eventually(lambda: model.requests)
        await run.pause(abort=True)
        with pytest.raises(TimeoutError):
            await run.pause(timeout=0.5)
        released.set()
        await run.pause()


async def test_a_version_that_is_named_without_a_pause_marks_the_calls_in_flight(inference):
    server = inference()
    async with AsyncRun(training_config(server, feeds=[])) as run:
        await run.unpause(1)
        server.pause("keep")
        rollout = asyncio.create_task(run.rollout(conversation(10, 10)))
        await eventually(lambda: server.open_calls)
        await run.unpause(2)
        server.resume()
        [trace] = (await rollout).traces
        with pytest.raises(UsageError, match="must be an int"):
            await run.unpause("3")
    assert [(it.policy_version, it.later_policy_version) for it in trace.calls] == [(1, 2), (2, None)]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_call_that_the_server_holds_is_not_the_agents_time_and_has_both_versions(inference, kind):
    server = inference(kind, tokens_a_step=1, version="0")
    agent = server.seat() | {"timeout": {"rollout": 2}}
    attempt = asyncio.ensure_future(Attempt("40", agent=agent))
    await until_sampling(server)
    server.pause("keep")
    await asyncio.sleep(2.2)
    server.resume(version=1)
    trace = (await attempt).trace
    trace.ok, [served] = trace.is_completed, server.log
    [sample] = trace.samples()
    assert (trace.stop_condition, sample.policy_versions) == ("agent_completed", (0, 1))
    assert sample.token_versions == [None] * len(served.prompt) + list(map(int, served.versions))


async def test_aborts_and_refusals_past_the_retries_remake_only_the_call(inference):
    server = inference(tokens_a_step=1)
    server.pause("abort")
    attempt = asyncio.ensure_future(Attempt("10", "40", agent=server.seat(), gateway={"retries": 1}))
    await eventually(lambda: server.refusals > 3 or attempt.done())
    assert not attempt.done()
    server.resume()
    await eventually(lambda: server.answered)
    for number in range(1, 4):
        await until_sampling(server)
        server.pause("abort")
        await eventually(lambda number=number: server.refusals >= 4 + 2 * number)
        server.resume()
    assert len((await attempt).replies) == 2
    assert [it.outcome for it in server.log] == ["answered", *["aborted"] * 3, "answered"]
    assert [it.raw_finish_reason for it in attempt.result().trace.calls] == ["stop", *["abort"] * 3, "stop"]


async def test_a_server_that_always_refuses_is_still_an_error(inference):
    (server := inference()).pause("abort")
    attempt = await Attempt("10", agent=server.seat(), gateway={"retries": 1, "patience": 0.3})
    assert (attempt.error.type, attempt.error.status_code) == ("ProviderUnavailable", 503)


async def test_a_call_that_every_pause_drops_ends_as_an_error(inference, monkeypatch):
    monkeypatch.setattr(caller, "MOST_DROPS", 2)
    (server := inference()).pause("keep")
    async with AsyncRun(training_config(server, feeds=[], env=NO_RETRY)) as run:
        rollout = asyncio.create_task(run.rollout(conversation(10)))
        for number in (1, 2):
            await eventually(lambda number=number: len(server.log) == number)
            await run.pause(abort=True)
            await run.unpause()
        assert "pause without abort" in (await rollout).errors[-1].message


async def test_staleness_goes_by_the_weights_that_sampled(inference):
    server = inference(version="5")
    async with AsyncRun(training_config(server)) as run, run.feed("trainer", max_staleness=1) as feed:
        await run.submit(conversation(10), group="sampled-at-5", policy_version=0)
        [group] = await feed.groups(policy_version=5)
        assert (group.id, group.policy_version, group.policy_versions) == ("sampled-at-5", 0, (5, 5))
        server.resume(version=0)
        await run.submit(conversation(10), group="sampled-at-0", policy_version=5)
        await run.close()
        assert (await feed.groups(policy_version=5), feed.stale) == ([], 1)


@pytest.mark.parametrize("feeds", [["trainer"], ["trainer", "logger"]])
async def test_a_group_that_no_feed_can_take_any_more_is_stopped(inference, workers, feeds):
    server = inference(tokens_a_step=1, version="0")
    async with AsyncRun(training_config(server, feeds=feeds)) as run, run.feed("trainer", max_staleness=1) as feed:
        await run.submit(conversation(10, 10**4 if len(feeds) == 1 else 80))
        await eventually(lambda: len(server.log) == 4)
        assert await feed.groups(policy_version=1, timeout=0.1) == []
        server.resume(version=2)
        await run.submit(conversation(10), group="fresh")
        await run.close()
        assert (ids(await feed.groups(2, policy_version=2)), feed.stale) == (["fresh"], 1)
    assert (await workers.status()).cancelled == (2 if len(feeds) == 1 else 0)
    await eventually(lambda: not server.open_calls)


@pytest.mark.parametrize("reads_traces", [False, True])
async def test_a_new_version_stops_what_is_stale_while_the_trainer_is_not_reading(inference, workers, reads_traces):
    server = inference(tokens_a_step=1)
    settings = training_config(server, rollouts=2, limits={"max_live": 1})
    async with AsyncRun(settings) as run, run.feed("trainer", max_staleness=1) as feed:
        await feed.traces(policy_version=0, timeout=0) if reads_traces else None
        await run.submit(conversation(10, 10**4), policy_version=0)
        await eventually(lambda: len(server.log) == 2)
        await run.unpause(2)
        # A reader of single traces can still use the rollout that had not started.
        await workers.until(lambda status: (status.cancelled, status.running) == ((1, 1) if reads_traces else (2, 0)))


async def test_after_a_rewind_nothing_comes_from_later_steps_and_ids_run_again(inference, workers):
    server = inference(version="0")

    async def sampled(run, step, group):
        server.resume(version=step)
        before = (await workers.status()).results
        await run.submit(conversation(10), group=group, policy_version=step)
        await workers.until(lambda status: status.results == before + 2)

    with pytest.raises(KeyboardInterrupt):
        async with AsyncRun(training_config(server)) as run, run.feed("trainer") as feed:
            for step in range(4):
                await sampled(run, step, f"step{step}")
            await feed.ack((await feed.groups(4))[1:3])
            server.pause("keep")
            await run.submit(conversation(10), group="unfinished", policy_version=0)
            await run.pause(abort=True)
            raise KeyboardInterrupt
    async with AsyncRun(training_config(server)) as run, run.feed("trainer") as feed:
        await run.rewind(1)
        await workers.until(lambda status: status.cancelled == 2)
        for step in (1, 2):
            await sampled(run, step, f"step{step}")
        server.pause("keep")
        await run.cancel(await run.submit(conversation(10), group="step3", policy_version=3))
        await run.close(wait=True)
        groups = await feed.groups(9)
    assert [(it.id, it.policy_versions, it.traces[0].status) for it in groups] == [
        *((f"step{step}", (step, step), "scored") for step in range(3)),
        ("step3", (3, 3), "cancelled"),
    ]
    assert (feed.stale, len(workers.project.traces()), groups[1].traces[0].rollout.id) == (0, 16, "step1--r1-0")
