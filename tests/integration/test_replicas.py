"""Several servers of one model, under two session workers."""

import contextlib

from ..support.provider import Cut, Reply
from ..support.service import HEALTH_CHECK, OVERLOADED, Service, asking
from ..support.world import eventually

ONE_RETRY = {"retries": 1}


@contextlib.contextmanager
def replicas_of(service, count):
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(Service()) for _ in range(count)]
        for other in others:
            other.provider.key = service.provider.key
        yield others


def tasks_at(service):
    return {it.text.split()[0] for it in service.answered()}


async def test_rollouts_spread_over_the_replicas_and_each_stays_on_one(workers, service):
    with replicas_of(service, 2) as others:
        for it in (everyone := [service, *others]):
            it.open.clear()
        # One failure is no reason to leave the replica that has the cache.
        service.fault = lambda text: OVERLOADED if text.endswith(" 1") and not service.refused() else None
        await workers.submit([asking(it, calls=3) for it in range(12)], client={"replicas": [it.url for it in others]})
        await eventually(lambda: sum(it.in_flight for it in everyone) == 12)
        for it in everyone:
            it.open.set()
        assert await workers.results() == [(1, 1)] * 12
    assert [(len(tasks_at(it)), len(it.answered())) for it in everyone] == [(4, 12)] * 3


async def test_a_dead_replica_restarts_no_rollout_and_is_used_again_when_it_returns(workers, service):
    with replicas_of(service, 1) as [other]:
        service.fail_after(3)
        tasks, client = [asking(number, calls=3) for number in range(12)], {"replicas": [other.url]}
        await workers.submit(tasks, client=client, gateway=ONE_RETRY)
        assert await workers.results() == [(1, 1)] * 12
        assert HEALTH_CHECK not in [it.text for it in other.log]
        service.fail_with(None)
        answered = len(service.answered())
        while len(service.answered()) == answered:
            await workers.submit(tasks := [*tasks, asking(len(tasks))], client=client, gateway=ONE_RETRY)
            assert set(await workers.results()) == {(1, 1)}


async def test_a_stream_that_its_replica_broke_off_costs_the_rollout_no_retry(workers, service):
    with replicas_of(service, 1) as [other]:
        for it in (service, other):
            # Whichever replica the rollout is on dies in its second call.
            it.fault = lambda text, it=it: Cut(Reply("ok " * 99), 8) if dies(it, text) else None
        dead = []

        def dies(it, text):
            dead.extend([it] if text == "a 1" and not dead else [])
            return it in dead

        await workers.submit([asking("a", calls=2, stream=True)], client={"replicas": [other.url]})
        [(reward, attempts)] = await workers.results()
    # The break may come before the agent has got any of the answer. Then the gateway repeats the call.
    assert (reward, attempts <= 2) == (1, True)
