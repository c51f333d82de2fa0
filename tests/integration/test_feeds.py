"""Runs that a program feeds, and the feeds that read them."""

import asyncio
import json

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import AsyncFeed, AsyncRun, EntriesGone, FeedLost
from rollstream.pipeline.redis.call_reports import AccountReport
from rollstream.pipeline.redis.status import list_feeds
from rollstream.pipeline.redis.store import Store
from rollstream.pipeline.spend import Spend

from ..support.feeds import config, ids, task
from ..support.pipeline import Pipeline
from ..support.project import puppet_seat
from ..support.world import ROOT, eventually


@pytest.fixture(params=["redis-server", pytest.param("valkey-server", marks=pytest.mark.slow)])
async def pipe(request, start_redis, project, monkeypatch):
    """Do the work of the three stages by calling their transitions, with no worker."""
    monkeypatch.setenv("REDIS_URL", url := start_redis(name=request.param).url)
    async with Store.from_url(url) as store:
        yield Pipeline(store, project)


async def finish(pipe, count=1000, **options):
    await pipe.work(count, **options)
    await pipe.score()


async def test_a_group_comes_whole_once_and_the_same_task_can_come_again(pipe):
    async with AsyncRun(config()) as run, run.feed("trainer") as feed:
        for group, version in (("a", 1), ("a", 1), ("b", 2**62)):
            assert await run.submit(task(), group=group, policy_version=version) == group
        await finish(pipe, 3)
        [first] = await feed.groups(2, timeout=0.1)
        await finish(pipe)
        await pipe.store_all()
        await run.submit(task(), group="a")
        [second] = await feed.groups()
        assert [(it.id, it.policy_version, [t.rollout.index for t in it.traces]) for it in (first, second)] == [
            ("a", 1, [0, 1]),
            ("b", 2**62, [0, 1]),
        ]
        assert first.traces[0].task.key == second.traces[0].task.key
        assert [entry["policy_version"] for entry in await pipe.entries("traces")] == ["1"] * 2 + [str(2**62)] * 2
        assert ((await run.status())["total"], (await run.status())["done"], feed.ended) == (4, False, False)
        await run.close()
        assert (await feed.groups(), feed.ended) == ([], True)
        with pytest.raises(UsageError, match="It is closed"):
            await run.submit(task())
    await pipe.store_all()
    assert (await pipe.counts())["done"]


async def test_what_is_not_acknowledged_comes_again_and_each_name_sees_all(pipe):
    async with AsyncRun(config(feeds=["trainer", "logger"])) as run:
        for group in "abcd":
            await run.submit(task(), group=group)
        await finish(pipe)
        async with run.feed("trainer") as feed:
            a, _, _ = await feed.groups(3)
            await feed.ack([a])
            await feed.ack([])
            with pytest.raises(UsageError, match="ack takes groups"):
                await feed.ack(a.traces)
        async with run.feed("trainer") as feed, run.feed("logger") as logger:
            assert ids(await feed.groups(2)) == ["b", "c"]
            await feed.ack()
            traces = await logger.traces(8)
            await logger.ack(traces[:3])
            with pytest.raises(UsageError, match="this feed reads traces"):
                await logger.groups()
            assert [(it.name, it.lag, it.has_reader) for it in await list_feeds(pipe.store, "run")] == [
                ("logger", 5, True),
                ("trainer", 2, True),
            ]
        assert len(await pipe.store_all()) == 8


async def test_one_reader_holds_a_name_and_one_that_lost_it_can_change_nothing(pipe):
    async with AsyncRun(config()) as run, run.feed("trainer", lease=0.4) as first:
        await run.submit(task(), group="a")
        await finish(pipe)
        await first.groups()
        with pytest.raises(FeedLost, match="another reader holds"):
            await run.feed("trainer").__aenter__()
        [keeper] = [it for it in asyncio.all_tasks() if "_keep_holding" in repr(it)]
        keeper.cancel()
        async with run.feed("trainer") as second:
            with pytest.raises(FeedLost):
                await first.ack()
            assert ids(await second.groups()) == ["a"]


async def test_old_groups_are_withheld_and_counted(pipe):
    async with AsyncRun(config()) as run, run.feed("trainer", max_staleness=8) as feed:
        for version in (3, 4, None):
            await run.submit(task(), group=f"v{version}", policy_version=version)
        await finish(pipe)
        assert (ids(await feed.groups(2, policy_version=12)), feed.stale) == (["v4", "vNone"], 1)
        for version in (5, 14):
            await run.submit(task(), group=f"v{version}", policy_version=version)
        await finish(pipe)
        assert ids(await feed.groups()) == ["v14"]
        await feed.ack()
        assert [(it.stale, it.lag) for it in await list_feeds(pipe.store, "run")] == [(2, 0)]


async def test_a_feed_that_is_behind_slows_intake_until_it_is_dropped_and_a_late_reader_is_told(pipe):
    async with AsyncRun(config(limits={"lag_bytes": 50_000, "tail_bytes": 10_000})) as run:
        for _ in range(10):
            await run.submit(task())
        await finish(pipe, 8, padding=10_000)
        assert (len(await pipe.store_all()), await pipe.take(), len(await pipe.entries("traces"))) == (8, [], 8)
        await run.drop_feed("trainer")
        assert await pipe.take()
        with pytest.raises(EntriesGone, match=r"the first \d results"):
            await run.feed("late").__aenter__()
        assert await list_feeds(pipe.store, "run") == []
        async with run.feed("late", late_ok=True) as feed:
            found = await feed.groups(9, timeout=0.1)
            assert feed.missed + sum(len(group.episodes) for group in found) == 8 > feed.missed > 0


async def test_a_group_that_waits_for_a_retry_at_the_back_does_not_stall_the_run(pipe):
    async with AsyncRun(config(limits={"lag_bytes": 50_000})) as run, run.feed("trainer") as feed:
        submitted, found = [await run.submit(task()) for _ in range(30)], []
        await pipe.work(1, remedy="retry")
        for _ in range(100):
            await finish(pipe, 3, padding=5000)
            await pipe.store_all()
            found += await feed.groups(99, timeout=0)
            await feed.ack()
        assert (sorted(ids(found)), {len(group.traces) for group in found}) == (sorted(submitted), {2})


async def test_a_run_that_stays_open_does_not_grow(pipe):
    async def size():
        redis = pipe.store.redis
        return sum([await redis.memory_usage(key, samples=0) for key in await redis.keys()])

    sizes = []
    async with AsyncRun(config(limits={"tail_bytes": 8192, "lag_bytes": 2**20})) as run, run.feed("trainer") as feed:
        for _ in range(12):
            groups = [await run.submit(task()) for _ in range(25)]
            await run.cancel(groups[-1])
            await pipe.work(4, remedy="none")
            await finish(pipe)
            await pipe.store_all()
            assert len(await feed.groups(25)) == 25
            await feed.ack()
            sizes.append(await size())
    assert max(sizes[8:]) < 1.2 * max(sizes[1:4]), sizes
    assert await pipe.store.redis.exists(*(f"rollstream:run:{it}" for it in ("state", "notes", "tasks"))) == 0


async def test_a_cancelled_rollout_never_starts_again(pipe):
    async with AsyncRun(config(rollouts=3)) as run, run.feed("trainer") as feed:
        await run.submit(task(), group="a")
        failing, handed_back = await pipe.take(2)
        await pipe.take(1, pipe.new_session(lease=0.01))
        await run.cancel("a")
        assert await pipe.session.renew([failing]) == ["cancelled"]
        await pipe.commit(failing, "retry")
        await pipe.session.hand_back(handed_back, [])

        async def all_have_ended():
            await pipe.session.heartbeat(0)
            return not (await pipe.counts())["running"]

        await eventually(all_have_ended)
        assert (await pipe.take(9), await pipe.score()) == ([], 3)
        assert [trace.status for trace in (await feed.groups())[0].traces] == ["cancelled"] * 3


async def test_a_program_that_starts_again_joins_its_run_unless_the_settings_changed(pipe):
    with pytest.raises(ZeroDivisionError):
        async with AsyncRun(config()) as run:
            await run.submit(task(), group="a")
            raise ZeroDivisionError
    assert (await pipe.counts())["open"]
    for changes, words in (({"rewards": {"correct": {"weight": 2}}}, "weight"), ({"rollouts": 3}, "has rollouts = 2")):
        with pytest.raises(UsageError, match=words):
            await AsyncRun(config(**changes)).__aenter__()
    with pytest.raises(UsageError, match="come from a program"):
        await pipe.submit(1)
    async with AsyncRun(config()) as run:
        await run.submit(task(), group="a")
        assert (await run.status())["total"] == 2
    async with AsyncRun(config(rollouts=3), fresh=True) as run:
        assert (await run.status())["total"] == 0


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"task": {"prompt": "a"}}, "needs the column 'answer'"),
        ({"task": task() | {"odd": object()}}, "values that JSON can hold"),
        ({"task": task(), "group": "a b"}, "is not valid as a group's id"),
        ({"task": task(), "policy_version": "3"}, "must be an int"),
    ],
)
async def test_a_bad_submission_says_why_and_adds_nothing(pipe, given, words):
    async with AsyncRun(config()) as run:
        with pytest.raises(UsageError, match=words):
            await run.submit(**given)
        assert (await run.status())["total"] == 0


async def test_harbor_tasks_are_submitted_by_name(pipe):
    tasks, seat = {"path": ROOT / "tests/fixtures/harbor"}, puppet_seat(runtime={"type": "bwrap"})
    async with AsyncRun(config(taskset=tasks, env={"agent": seat}, rewards=None)) as run:
        await run.submit("total", policy_version=1)
        with pytest.raises(UsageError, match="did you mean 'total'"):
            await run.submit("totl")
    sent = json.loads((await pipe.take())[0].task)
    assert (sent["info"]["key"], list(sent["harbor"]["tests"]), sent["policy_version"]) == ("total", ["test.sh"], 1)


async def test_a_feed_reads_a_run_from_a_task_file_and_a_retrys_result_comes_as_a_short_group(pipe):
    await pipe.submit(1, rollouts=2, feeds=["trainer"])
    await pipe.work(1, remedy="none")
    await finish(pipe)
    async with AsyncFeed("run", "trainer") as feed:
        assert [trace.status for trace in (await feed.groups(5))[0].traces] == ["error", "scored"]
        await pipe.store.transition("retry", run="run", uid=feed._client._claim["uid"], rollouts=["0-0"])
        await finish(pipe)
        assert [[trace.rollout.revision for trace in group.traces] for group in await feed.groups(5)] == [[2]]


async def test_a_run_that_an_earlier_release_left_in_redis_is_still_served(pipe):
    await pipe.submit(1)
    await pipe.store.redis.hset("rollstream:run:run", "v", "1")
    await finish(pipe)
    assert len(await pipe.store_all()) == 1


async def test_a_higher_priority_starts_first_and_equals_keep_their_order(pipe):
    priorities = {"low": -1, "a": 0, "b": None, "high1": 1, "top": 1000, "high2": 1}
    async with AsyncRun(config(rollouts=5)) as run:
        for group, priority in priorities.items():
            await run.submit(task(), group=group, priority=priority)
        await run.pause()
        assert await pipe.take(100) == []
        await run.unpause()
        started = [job.rollout.partition("-")[0] for job in await pipe.take(100)]
    assert started == [group for group in ("top", "high1", "high2", "a", "b", "low") for _ in range(5)]


async def test_a_pause_waits_for_a_silent_worker_only_until_its_lease_ends(pipe):
    async with AsyncRun(config()) as run:
        await run.submit(task())
        [job], worker = await pipe.take(), pipe.new_session(lease=1.5)
        await worker.heartbeat(1)
        await worker.calls.sync([AccountReport("account", "run", job.uid, Spend(), [])], [])
        with pytest.raises(TimeoutError, match=worker.name):
            await run.pause(timeout=0)
        await run.pause()
