"""A run stops early if its first rollouts all fail alike on their first model call."""

import pytest

from rollstream.pipeline.redis.control import retry_run
from rollstream.pipeline.redis.status import get_run
from rollstream.pipeline.redis.store import Store

from ..support.pipeline import Pipeline

NO_CREDIT = "the provider answered 400: Your credit balance is too low"


@pytest.fixture(params=["redis-server", pytest.param("fakeredis", marks=pytest.mark.slow)])
async def pipe(request, start_redis, project):
    async with Store.in_process() if request.param == "fakeredis" else Store.from_url(start_redis().url) as store:
        yield Pipeline(store, project)


async def reject_all(pipe, message=lambda _: NO_CREDIT, **options):
    """Reject one rollout at a time until none starts, and return how many there were."""
    count = 0
    while jobs := await pipe.take():
        await pipe.reject(jobs[0], message(count), **options)
        count += 1
    await pipe.score()
    return count


@pytest.mark.parametrize(("tasks", "rollouts", "tried"), [(20, 1, 5), (5, 4, 9), (2, 8, 9), (1, 20, 5)])
async def test_alike_failures_stop_a_run_once_they_cover_several_tasks(pipe, tasks, rollouts, tried):
    await pipe.submit(tasks, rollouts=rollouts)
    assert await reject_all(pipe, lambda count: f"{NO_CREDIT} (request req_{count}x)") == tried
    assert NO_CREDIT in (await get_run(pipe.store, "run")).stop
    assert (await pipe.counts())["cancelled"] == tasks * rollouts - tried


async def test_failures_that_differ_do_not_stop_a_run(pipe):
    await pipe.submit(8)
    assert await reject_all(pipe, lambda count: "no such image" if count == 1 else NO_CREDIT) == 8


async def test_failures_after_an_answered_call_do_not_stop_a_run(pipe):
    await pipe.submit(8)
    assert await reject_all(pipe, answered=1) == 8


async def test_a_slow_success_lets_the_run_go_on(pipe):
    await pipe.submit(14)
    [slow] = await pipe.take()
    assert await reject_all(pipe) == 5
    await pipe.commit(slow)
    assert await reject_all(pipe) == 8


async def test_a_run_that_has_had_a_success_does_not_stop_when_it_is_retried(pipe):
    await pipe.submit(9)
    await pipe.work(1)
    assert await reject_all(pipe) == 8
    await pipe.store_all()
    await retry_run(pipe.store, "run")
    assert await reject_all(pipe) == 8


async def test_a_retried_run_can_stop_for_another_reason(pipe):
    await pipe.submit(9)
    await reject_all(pipe)
    await pipe.store_all()
    await retry_run(pipe.store, "run")
    assert await reject_all(pipe, lambda _: "tools are not supported") == 5
    assert (await get_run(pipe.store, "run")).stop.endswith("tools are not supported")
