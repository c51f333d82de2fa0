"""Limits over two session workers. `tests/provider_faults.py` measures how much of a limit is used."""

import asyncio

import pytest

from rollstream.pipeline.redis.store import Store
from rollstream.workers.gateway.endpoints import outages

from ..support.project import puppet_seat
from ..support.rollouts import Attempt
from ..support.service import LIMITED, PRICE, SlidingWindow, asking
from ..support.world import eventually


def span(service):
    times = [it.at for it in service.answered()]
    return times[-1] - times[0]


async def test_max_calls_holds_over_workers_runs_and_judges_that_do_not_set_it(workers, service):
    service.seconds = 0.05
    service.open.clear()
    await workers.submit([asking(number, calls=8) for number in range(6)], client={"max_calls": 3})
    await workers.submit([asking(f"other{number}") for number in range(4)], "other", rewards=service.judge())
    status = await workers.until(lambda status: "max_calls" in status.hold, "other")
    assert status.hold.endswith("is at its limit, max_calls = 3, set by run run")
    await eventually(lambda: service.in_flight == 3)
    await workers.pause()
    service.open.set()
    assert (await workers.results("other"), service.most_in_flight) == ([(1, 1)] * 4, 3)


async def test_rpm_spaces_the_calls_and_rollouts_start_only_as_the_endpoint_can_take_them(workers, service):
    await workers.submit([asking(number) for number in range(9)], client={"rpm": 120})
    most = 0
    while not (status := await workers.status()).done:
        most = max(most, status.running)
        await asyncio.sleep(0.05)
    assert (await workers.results(), span(service) > 3.4, most <= 7) == ([(1, 1)] * 9, True, True)


async def test_tpm_goes_by_the_tokens_that_the_provider_counts(workers, service):
    service.answer = lambda _: "ok" + " " * 8000
    # A call is 2,000 tokens, which is half a second's worth. The first ten seconds' worth may go at once.
    await workers.submit([asking(number, calls=7) for number in range(4)], client={"tpm": 240_000})
    assert (await workers.results(), span(service) > 2) == ([(1, 1)] * 4, True)


async def test_the_calls_of_older_rollouts_go_first(workers, service):
    service.open.clear()
    tasks, client = [], {"max_calls": 1}

    def waiting():
        return sum(worker.model_calls.waiting_calls() for worker in workers.sessions)

    for number in range(4):
        await workers.submit(tasks := [*tasks, asking(number)], client=client)
        await eventually(lambda count=number: service.in_flight and waiting() == count)
    await asyncio.sleep(0.1)
    service.open.set()
    await workers.results()
    assert [it.text for it in service.answered()] == ["0 0", "1 0", "2 0", "3 0"]


async def test_a_limit_that_was_not_configured_slows_the_run_and_fails_nothing(workers, service):
    service.limiter = SlidingWindow(15, seconds=2)
    await workers.submit([asking(number, calls=2) for number in range(24)], gateway={"retries": 1})
    await workers.until(lambda status: "429" in status.hold)
    assert (await workers.results(), len(service.refused()) < 48) == ([(1, 1)] * 24, True)


async def test_429_from_the_start_is_waited_out_for_a_while_and_then_stops_the_run(workers, service, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_ANSWER_SECONDS", 2)
    service.fail_with(LIMITED)
    await workers.submit([asking(number) for number in range(8)], gateway={"retries": 1})
    assert (await workers.results(), "has not answered for 2 s" in (await workers.status()).halt) == ([], True)


async def test_without_limits_calls_ask_redis_for_nothing(workers, service, monkeypatch):
    transition, tickets = Store.transition, []

    async def counting(store, name, payloads=(), /, **arguments):
        tickets.extend(ticket for queue in arguments.get("queues", ()) for ticket in queue.add)
        return await transition(store, name, payloads, **arguments)

    monkeypatch.setattr(Store, "transition", counting)
    await workers.submit([asking("a", calls=50)])
    # The first call may have to wait for the worker's first look at the endpoint.
    assert (await workers.results(), len(tickets) <= 1) == ([(1, 1)], True)


async def test_without_redis_the_limits_hold_for_the_process(service):
    attempt = await Attempt(asking("a", calls=4), agent=service.seat(rpm=240))
    assert (attempt.replies, span(service) > 0.5) == (["ok"], True)


@pytest.mark.parametrize(
    ("budget", "calls"),
    [({"max_turns": 1}, 1), ({"max_turns": 3}, 3), ({"max_total_tokens": 40}, 3), ({"max_cost": 25}, 3)],
)
async def test_a_budget_holds_under_simultaneous_calls(model, budget, calls):
    code = "from concurrent.futures import ThreadPoolExecutor as P; say(max(P(20).map(chat, ['ok'] * 20)))"
    seat = model.seat | budget | {"client": {"base_url": model.url, "price": {"input": 1e6, "output": 0}}}
    attempt = await Attempt(code, agent=seat)
    assert (len(model.requests), [attempt.trace.stop_condition], attempt.replies) == (calls, list(budget), ["ok"])


@pytest.mark.parametrize(("cap", "at_once"), [(1, 2), (100, 3)], ids=["near", "out of reach"])
async def test_the_wait_for_a_budget_is_not_the_agents_time(service, cap, at_once):
    service.seconds = 1.5
    code = "from concurrent.futures import ThreadPoolExecutor as P; say(max(P(3).map(chat, 'abc')))"
    seat = service.seat(price=PRICE) | {
        "harness": puppet_seat()["harness"],
        "max_cost": cap,
        "timeout": {"rollout": 2.9},
    }
    attempt = await Attempt(code, agent=seat)
    assert (attempt.replies, attempt.trace.is_timeout, service.most_in_flight) == (["ok"], False, at_once)
