"""The parts of the remote runtimes that need no provider."""

import asyncio
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.workers.failures import BoxDenied, BoxError
from rollstream.workers.runtimes.remote import quota as quota_module
from rollstream.workers.runtimes.remote.provider import NoCapacity
from rollstream.workers.runtimes.remote.quota import Quota
from rollstream.workers.supervisor.records import Endpoint

SIDE = st.integers(0, 1)


@given(st.lists(st.tuples(SIDE, st.binary(max_size=40)) | st.tuples(SIDE, st.integers(0, 90)) | st.none()))
def test_each_end_gets_the_others_bytes_once_and_in_order(steps):
    """A step sends bytes, delivers some of those under way, or drops the stream with all that is under way."""
    ends, sent, under_way, got = [Endpoint(), Endpoint()], [b"", b""], [b"", b""], [b"", b""]
    for step in [*steps, (0, b""), (1, b""), (0, 10**6), (1, 10**6)]:
        if step is None:
            under_way = [b"", b""]
            for end in ends:
                end.begin_stream()
        elif isinstance((side := step[0], it := step[1])[1], bytes):
            ends[side].add(it)
            sent[side] += it
            under_way[side] += ends[side].next_record(ends[side].received)
        else:
            got[side] += ends[1 - side].feed(under_way[side][:it])
            under_way[side] = under_way[side][it:]
    assert got == sent


@given(st.binary(min_size=21))
def test_other_bytes_are_refused_or_kept_but_never_delivered_beyond_themselves(data):
    with contextlib.suppress(ValueError):
        assert Endpoint().feed(data) in data


class Provider:
    def __init__(self, room):
        self.room, self.quota = room, Quota()

    async def create(self):
        if not self.room:
            raise NoCapacity("prime: the quota is used up")
        self.room -= 1

    async def rollout(self, boxes):
        held, holder = 0, object()
        try:
            for _ in range(boxes):
                await self.quota.acquire(holder, self.create)
                held += 1
                await asyncio.sleep(0)
        finally:
            for _ in range(held):
                self.room += 1
                self.quota.release(holder)


async def test_rollouts_that_all_need_a_second_box_do_not_wait_for_each_other_for_ever(monkeypatch):
    monkeypatch.setattr(quota_module, "DEADLOCK_SECONDS", 0.1)
    provider = Provider(room=3)
    outcomes = await asyncio.gather(*(provider.rollout(2) for _ in range(12)), return_exceptions=True)
    assert ([type(it) for it in outcomes if it], provider.room) == ([BoxError], 3)


async def test_a_quota_with_no_room_at_all_stops_the_run_in_the_end(monkeypatch):
    monkeypatch.setattr(quota_module, "CAPACITY_SECONDS", 0.1)
    with pytest.raises(BoxDenied, match="no room for an hour at prime: the quota is used up"):
        await Provider(room=0).rollout(1)
