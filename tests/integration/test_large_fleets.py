"""What keeps Redis's work level as the runs, the sessions and the events grow in number."""

import asyncio

import pytest

from rollstream.pipeline.redis import scripts
from rollstream.pipeline.redis.control import cancel_run, set_paused
from rollstream.pipeline.redis.store import Store
from rollstream.schemas.event import Event

from ..support.pipeline import Pipeline
from ..support.world import eventually


@pytest.fixture
async def pipe(start_redis, project):
    async with Store.from_url(start_redis().url) as store:
        yield Pipeline(store, project)


async def commands(pipe, work):
    """Return how many commands Redis runs for the work, with those inside scripts."""
    await pipe.store.redis.config_resetstat()
    await work()
    return (await pipe.store.redis.info("stats"))["total_commands_processed"]


async def poll(pipe, times=1):
    for _ in range(times):
        assert (await pipe.take(), (await pipe.scorer.take(1))[0]) == ([], [])
        for run in await pipe.sink.survey():
            await pipe.sink.hold(run)
            await pipe.sink.take(run, "here", 1)
        await pipe.session.heartbeat(0)


async def add_paused(pipe, numbers):
    for number in numbers:
        await pipe.submit(2, f"run{number}")
        await set_paused(pipe.store, f"run{number}", True)
    await poll(pipe, 8)


async def test_every_transitions_script_compiles_and_has_only_that_transition_and_those_it_calls(pipe):
    names = [part.partition("(")[0] for part in scripts.SOURCE.split("function transitions.")[1:]]
    for name in names:
        text = scripts.script_of(name).text
        assert await pipe.store.redis.script_load(text) == scripts.script_of(name).digest
        assert f"function transitions.{name}(" in text and text.count("function transitions.") <= 2
        assert text.count("\n") == scripts.SOURCE.count("\n")


async def test_polls_cost_the_same_with_many_waiting_runs_and_one_that_changes_is_served_at_once(pipe):
    await add_paused(pipe, range(20))
    few = await commands(pipe, lambda: poll(pipe, 5))
    await add_paused(pipe, range(20, 80))
    assert await commands(pipe, lambda: poll(pipe, 5)) <= 1.3 * few
    for name in ("run7", "run55"):
        await set_paused(pipe.store, name, False)
        assert [job.run for job in await pipe.work()] == [name] * 2
        assert (await pipe.score(), len(await pipe.store_all())) == (2, 2)
    await pipe.sink.survey()
    assert pipe.sink.runs.keys() == {f"run{number}" for number in range(80)} - {"run7", "run55"}


async def test_runs_of_different_models_in_one_pool_take_turns(pipe):
    for number in range(20):
        seat = {"model": f"model{number}", "client": {"base_url": "http://127.0.0.1:1/v1"}}
        await pipe.submit(4, f"run{number}", limits={"max_live": 1, "pool": "shared"}, agent=seat)
    starts = [job.run for _ in range(60) for job in await pipe.work()]
    assert [len(set(starts[at : at + 20])) for at in (0, 20, 40)] == [20] * 3


async def test_a_pools_slot_is_passed_on_past_cancelled_runs_and_runs_that_are_always_due(pipe):
    for number in range(16):
        await pipe.submit(1, f"failing{number}")
    await pipe.work(remedy="retry")
    for number in range(16):
        await pipe.store.redis.zadd(f"rollstream:failing{number}:delayed", {"0-0": 2**50})
    await pipe.submit(1, "first", limits={"max_live": 1, "pool": "shared"})
    [first] = await pipe.take()
    for name in [*(f"cancelled{number}" for number in range(20)), "last"]:
        await pipe.submit(1, name, limits={"max_live": 1, "pool": "shared"})
    for number in range(20):
        await cancel_run(pipe.store, f"cancelled{number}")
    await pipe.commit(first)
    assert [job.run for _ in range(3) for job in await pipe.take()] == ["last"]


async def test_a_job_in_the_wrong_queue_is_dropped_and_an_emptied_queue_is_filled_again(pipe):
    for number in range(17):
        await pipe.submit(1, f"run{number}")
    await pipe.store.redis.rename("rq:queue:rollouts", "rq:queue:other")
    await set_paused(pipe.store, "run0", True)
    assert await pipe.take(99, pipe.new_session(queue="other")) == []
    for _ in range(2):
        await pipe.session.heartbeat(0)
    assert len(await pipe.take(99)) == 16


async def test_renewing_costs_the_same_for_many_sessions_as_for_one(pipe):
    await pipe.submit(1, rollouts=200)
    jobs = await pipe.take()
    await pipe.session.renew(jobs)
    one = await commands(pipe, lambda: pipe.session.renew(jobs))
    jobs += await pipe.take(199)
    await pipe.commit(jobs.pop(3))
    assert await commands(pipe, lambda: pipe.session.renew(jobs)) == one


async def test_a_renewal_that_crosses_a_take_or_a_commit_lists_nothing(pipe, monkeypatch):
    await pipe.submit(3)
    jobs, transition, sent = await pipe.take(2), Store.transition, []

    async def between_renewals(store, name, payloads=(), /, **arguments):
        sent.append(name)
        if name not in ("take", "commit"):
            return await transition(store, name, payloads, **arguments)
        await pipe.session.renew(jobs)
        reply = await transition(store, name, payloads, **arguments)
        await pipe.session.renew(jobs)
        return reply

    monkeypatch.setattr(Store, "transition", between_renewals)
    jobs += await pipe.take()
    await pipe.commit(jobs[0])
    assert sent == ["take", "renew", "renew", "commit", "renew", "renew"]


async def test_a_job_that_is_taken_while_the_worker_lists_its_attempts_stays_under_its_lease(pipe, monkeypatch):
    await pipe.submit(3)
    (kept, dropped), transition = await pipe.take(2), Store.transition

    async def take_meanwhile(store, name, payloads=(), /, **arguments):
        reply = await transition(store, name, payloads, **arguments)
        if name == "renew":
            await pipe.take()
        return reply

    monkeypatch.setattr(Store, "transition", take_meanwhile)
    await pipe.session.renew([kept])
    assert await pipe.store.redis.zrange("rollstream:.leases", 0, -1) == [f"run:{dropped.rollout}".encode()]


async def test_an_attempt_that_a_live_worker_has_dropped_runs_again_and_its_others_go_on(pipe):
    await pipe.submit(2)
    worker = pipe.new_session(lease=0.3)
    kept, dropped = await pipe.take(2, worker)

    async def taken_again():
        assert await worker.renew([kept]) == ["held"]
        await worker.heartbeat(1)
        return await pipe.take(2)

    [again] = await eventually(taken_again)
    assert (again.rollout, again.attempt) == (dropped.rollout, 2)
    assert await worker.renew([kept, dropped]) == ["held", "lost"]


async def test_the_gap_between_events_grows_with_the_load_and_shrinks_again(pipe):
    await pipe.submit(1)
    [job] = await pipe.take()

    async def gap_after(cost):
        seconds, _ = await pipe.store.redis.time()
        await pipe.store.redis.hset("rollstream:.fleet", mapping={"gap_since": (seconds - 10) * 1000, "gap_cost": cost})
        return await pipe.session.publish({job: []})

    assert await gap_after(100_000) == 0.04
    assert 0.2 < await gap_after(1_000_000) < 0.3
    assert (await gap_after(10**9), await gap_after(0)) == (2, 0.04)


async def test_one_request_publishes_for_thousands_of_attempts_of_several_runs(pipe):
    await asyncio.gather(pipe.submit(1, "a", rollouts=2800), pipe.submit(2, "b"))
    jobs = await pipe.take(3000)
    await pipe.session.publish({job: [Event(2, "update", 0, job.rollout.encode())] for job in jobs})
    for run, count in {"a": 2800, "b": 2}.items():
        updates = [it for it in await pipe.entries("events", run) if it["type"] == "update"]
        assert [it["data"] == it["rollout"] for it in updates] == [True] * count
