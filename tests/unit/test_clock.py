import asyncio

import pytest

from rollstream.workers import clock as module
from rollstream.workers.clock import AgentClock


@pytest.fixture
def spend(monkeypatch):
    """Gives a function that moves the clock's time on, while the event loop's stands."""
    now = [0.0]
    monkeypatch.setattr(module, "time", type("Time", (), {"monotonic": staticmethod(lambda: now[0])}))
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


async def test_pauses_may_overlap_and_outlast_a_turn(spend):
    clock = AgentClock()
    first, second = clock.paused(), clock.paused()
    async with clock.running(100):
        spend(1)
        first.__enter__()
        spend(1000)
        second.__enter__()
        first.__exit__(None, None, None)
        spend(1000)
    async with clock.running(99):
        spend(1000)
        second.__exit__(None, None, None)
        spend(2)
    assert (clock.used, clock.ran_out) == (3, False)


async def test_lost_time_is_given_back_once(spend):
    clock = AgentClock()
    async with clock.running(100):
        spend(30)
        clock.give_back(20)
        clock.give_back(20)
        spend(1)
    assert clock.used == 11


async def test_the_time_runs_out_after_a_pause_and_not_during_it():
    clock, reached = AgentClock(), []
    with pytest.raises(TimeoutError):
        async with clock.running(0.05):
            with clock.paused(), clock.paused():
                await asyncio.sleep(0.1)
                reached.append("the pause's end")
            await asyncio.Event().wait()
    assert (reached, clock.ran_out) == (["the pause's end"], True)
