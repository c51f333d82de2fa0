"""The Lua transitions, on each server that we support."""

import asyncio
import contextlib

import pytest

from rollstream.configs import UsageError
from rollstream.pipeline import producer
from rollstream.pipeline.redis.clients import ScorerClient, SinkClient
from rollstream.pipeline.redis.control import cancel_run, retry_run
from rollstream.pipeline.redis.store import Store
from rollstream.pipeline.results.folder import RunFolder
from rollstream.schemas.event import Event
from rollstream.workers.scorer.worker import ScorerWorker

from ..support.pipeline import Pipeline
from ..support.world import eventually

SHORT = 0.05  # A lease that a test lets run out.


@pytest.fixture(params=["redis-server", "valkey-server", "fakeredis"])
async def pipe(request, start_redis, project):
    real = request.param != "fakeredis"
    async with Store.from_url(start_redis(name=request.param).url) if real else Store.in_process() as store:
        yield Pipeline(store, project)


async def lose(pipe, count=1, **options):
    """Start jobs in a worker that is never heard from again, and wait until they are recovered."""
    jobs = await pipe.take(count, pipe.new_session(SHORT), **options)

    async def recovered():
        await pipe.session.heartbeat(0)
        return (await pipe.counts())["running"] == 0

    await eventually(recovered)
    return jobs


def event(seq):
    return Event(seq, "update", 0, b"{}")


async def test_a_rollout_passes_through_the_public_streams_and_its_keys_then_expire(pipe):
    await pipe.submit(1, rollouts=2)
    assert [job.rollout for job in await pipe.work(events=[event(2)])] == ["0-0", "0-1"]
    await pipe.score()
    assert ((await pipe.counts())["scored"], (await pipe.counts())["done"]) == (2, False)
    await pipe.store_all()
    assert (await pipe.counts())["done"]
    fields = (await pipe.entries("traces"))[1]
    assert fields.pop("trace").startswith('{"version":3,')
    assert fields == {
        "rollout": "0-1",
        "revision": "1",
        "group": "0",
        "group_size": "2",
        "seat": "agent",
        "seats": "1",
        "policy_version": "",
        "status": "scored",
        "reward": "1.0",
    }
    events = [tuple(entry.values())[:5] for entry in await pipe.entries("events") if entry["rollout"] == "0-1"]
    assert events == [
        ("rollout.started", "0-1", "1", "1", ""),
        ("update", "0-1", "1", "2", "0"),
        ("rollout.completed", "0-1", "1", "3", ""),
        ("rollout.scored", "0-1", "1", "4", ""),
    ]
    keys = await pipe.store.redis.keys("rollstream:run:*")
    assert all([86000 < await pipe.store.redis.ttl(key) <= 86400 for key in keys])
    assert not {b"rollstream:run:tasks", b"rollstream:run:notes"} & set(keys)
    assert await pipe.store.redis.keys("rq:job:*") == []
    await pipe.submit(2, rollouts=2)
    assert {await pipe.store.redis.ttl(key) for key in keys} == {-1}


async def test_every_transition_may_arrive_twice(pipe, monkeypatch):
    transition = Store.transition

    async def twice(store, name, payloads=(), /, **arguments):
        if name != "take_completed":  # If this reply is lost, its entries are claimed again when the lease expires.
            await transition(store, name, payloads, **arguments)
        return await transition(store, name, payloads, **arguments)

    monkeypatch.setattr(Store, "transition", twice)
    await pipe.submit(3)
    first, second = await pipe.take(2)
    assert (await pipe.counts())["running"] == 2
    await pipe.session.publish({first: [event(2), event(3)]})
    await pipe.commit(first, events=[event(3), event(4)])
    await pipe.session.hand_back(second, [])
    await pipe.work(remedy="retry")
    await pipe.end_delays()
    await pipe.work()
    await pipe.score()
    assert sorted(
        (trace["rollout"]["id"], trace["rollout"]["attempt"], len(trace["errors"])) for trace in await pipe.store_all()
    ) == [("0-0", 1, 0), ("1-0", 3, 1), ("2-0", 2, 1)]
    assert [entry["seq"] for entry in await pipe.entries("events") if entry["rollout"] == "0-0"] == list("123456")
    assert (len(await pipe.entries("traces")), (await pipe.counts())["done"]) == (3, True)


async def test_an_attempt_that_lost_its_lease_can_change_nothing(pipe):
    await pipe.submit(20)
    [stale] = await lose(pipe)
    [current] = await pipe.take()
    assert (current.rollout, current.attempt, current.earlier_errors()[0].type) == (stale.rollout, 2, "WorkerLost")
    await pipe.session.publish({stale: [event(9)]})
    await pipe.session.hand_back(stale, [])
    assert await pipe.session.renew([stale, current]) == ["lost", "held"]
    assert [await pipe.commit(job) for job in (stale, current, stale)] == ["fenced", "completed", "fenced"]
    assert [entry["type"] for entry in await pipe.entries("events")] == [
        "rollout.started",
        "rollout.retried",
        "rollout.started",
        "rollout.completed",
    ]


async def test_a_job_that_kills_its_workers_ends_as_an_error_and_spares_its_neighbours(pipe):
    await pipe.submit(3)
    assert [len(await lose(pipe, 3)) for _ in range(2)] == [3, 3]
    assert await pipe.take(3, suspect=False) == []
    [killer] = await lose(pipe, 3)
    assert [len(await pipe.work()) for _ in range(3)] == [1, 1, 0]
    await pipe.score()
    traces = {trace["rollout"]["id"]: trace for trace in await pipe.store_all()}
    dead = traces.pop(killer.rollout)
    assert ([error["type"] for error in dead["errors"]], dead["reward"]) == (["WorkerLost"] * 3, None)
    assert dead["task"]["data"]["prompt"] == "say('ok')"
    assert [trace["reward"] for trace in traces.values()] == [1, 1]


@pytest.mark.parametrize("when", ["scored", "read"])
async def test_an_entry_that_kills_its_scorers_ends_as_an_error_and_spares_its_neighbours(pipe, when):
    def kills(entry):
        return entry.job.rollout == "1-0" and (entry.trace if when == "read" else not entry.scorer_lost)

    await pipe.submit(3)
    await pipe.work()
    while (await pipe.counts())["backlog"]["scorer"]:
        entries, _ = await ScorerClient(pipe.store, SHORT).take(10)
        if entries and not any(map(kills, entries)):
            await pipe.score(entries)
    traces = {trace["rollout"]["id"]: trace for trace in await pipe.store_all()}
    results = {rollout: [error["type"] for error in trace["errors"]] for rollout, trace in traces.items()}
    assert results == {"0-0": [], "1-0": ["ScorerLost"], "2-0": []}
    assert (traces["1-0"]["reward"], traces["1-0"]["is_completed"]) == (None, when == "scored")


async def test_a_scorer_stores_what_it_has_finished_before_it_starts_on_a_suspect(pipe, monkeypatch):
    await pipe.submit(2)
    await pipe.work()
    worker, steps = ScorerWorker(ScorerClient(pipe.store), concurrency=1), []
    entries, _ = await pipe.scorer.take(2)
    batches = iter([(entries[:1], None), (entries[1:], entries[1].job)])

    async def take(*_):
        return next(batches)

    async def score(_, seats):
        seats[0].ok = True
        steps.append(f"scoring {seats[0].rollout.id}")

    async def publish(results):
        for _ in range(100):
            await asyncio.sleep(0)
        steps.extend(f"stored {job.rollout}" for job, _ in results)
        return set()

    monkeypatch.setattr(worker.client, "take", take)
    monkeypatch.setattr(worker.client, "publish", publish)
    monkeypatch.setattr(worker._scoring, "score_seats", score)
    for count in (1, 3):
        await worker.step(take_more=True)
        await eventually(lambda count=count: len(steps) == count)
    assert steps == ["scoring 0-0", "stored 0-0", "scoring 1-0"]


async def test_two_scorers_of_one_entry_give_one_result(pipe):
    await pipe.submit(1)
    await pipe.work()
    first, _ = await pipe.scorer.take(1)
    assert (await ScorerClient(pipe.store).take(1))[0] == []
    await pipe.scorer.renew([first[0].job], release=True)
    second, _ = await ScorerClient(pipe.store).take(1)
    assert [await pipe.score(entries) for entries in (second, first) if entries] == [1, 1]
    assert (len(await pipe.entries("traces")), (await pipe.counts())["scored"]) == (1, 1)


async def test_handing_back_spends_no_retry(pipe):
    await pipe.submit(1, agent={"retries": {"max_retries": 1}})
    for _ in range(3):
        await pipe.session.hand_back(*await pipe.take(), [])
    assert await pipe.commit(*await pipe.take(), "retry") == "retried"
    await pipe.end_delays()
    assert await pipe.commit(*await pipe.take(), "retry") == "completed"


async def test_a_producer_that_died_midway_is_simply_run_again(pipe, monkeypatch):
    batches = producer._batches

    def die_after_one(*args):
        yield next(batches(*args))
        raise InterruptedError

    monkeypatch.setattr(producer, "BATCH_ROLLOUTS", 4)
    with monkeypatch.context() as dying, pytest.raises(InterruptedError):
        dying.setattr(producer, "_batches", die_after_one)
        await pipe.submit(10)
    await pipe.work()
    await pipe.score()
    assert (len(await pipe.store_all()), (await pipe.counts())["done"]) == (4, False)
    assert [(await pipe.submit(10)).added for _ in range(2)] == [6, 0]
    assert [job.rollout for job in await pipe.work()] == [f"{n}-0" for n in range(4, 10)]
    with pytest.raises(UsageError, match="task '0' was edited"):
        await pipe.submit(["say('other')"])


async def test_a_small_run_behind_a_large_one_gets_every_other_slot(pipe):
    await pipe.submit(20, "large", rollouts=100)
    await pipe.work(5)
    await pipe.submit(16, "small")
    assert await pipe.store.redis.llen("rq:queue:rollouts") == 9
    starts = [job.run for count in (1, 1, 20, 10) for job in await pipe.take(count)]
    assert starts == ["large", "small"] * 16


async def test_max_live_holds_over_workers_and_a_pool_is_shared_fairly(pipe):
    limits = {"max_live": 3, "pool": "provider"}
    await pipe.submit(9, "unserved", queue="nobody", limits=limits)
    for name in ("a", "b"):
        await pipe.submit(30, name, limits=limits)
    await pipe.submit(9, "own", limits={"max_live": 2})
    live = await pipe.take(4) + await pipe.take(99, pipe.new_session())
    assert sorted(job.run == "own" for job in live) == [False] * 3 + [True] * 2
    live, started = [job for job in live if job.run != "own"], []
    for _ in range(12):
        await pipe.commit(live.pop(0))
        [job] = await pipe.take(99)
        live.append(job)
        started.append(job.run)
    assert 4 <= started.count("a") <= 8


@pytest.mark.parametrize("pipe", ["redis-server", "valkey-server"], indirect=True)
@pytest.mark.parametrize("stalled", ["scorer", "sink", "feed"])
async def test_a_stalled_reader_slows_its_own_run_and_nothing_unread_is_trimmed(pipe, stalled):
    await pipe.submit(60, feeds=["trainer"], limits={"lag_bytes": 100_000, "tail_bytes": 30_000})
    redis, fed, stored = pipe.store.redis, [], []

    async def feed():
        for _, entries in await redis.xreadgroup("trainer", "reader", {"rollstream:run:traces": ">"}):
            fed.extend(fields[b"rollout"] for _, fields in entries)
            await redis.xack("rollstream:run:traces", "trainer", *(entry_id for entry_id, _ in entries))

    async def sink():
        stored.extend(await pipe.store_all())

    async def turn(without=None):
        jobs = await pipe.work(1, padding=10_000)
        for name, stage in {"scorer": pipe.score, "sink": sink, "feed": feed}.items():
            if name != without:
                await stage()
        return jobs

    assert 8 <= sum([len(await turn(stalled)) for _ in range(20)]) <= 11
    await pipe.submit(1, "other")
    assert [job.run for job in await pipe.take(9)] == ["other"]
    while not (await pipe.counts())["done"]:
        await turn()
    await sink()
    assert len(set(fed)) == len(fed) == len(stored) == 60
    assert 2 <= len(await pipe.entries("traces")) <= 5
    assert len(await pipe.entries("completed")) <= 1


async def test_keys_do_not_expire_while_a_feed_has_not_acknowledged(pipe):
    await pipe.submit(1, feeds=["trainer"])
    await pipe.work()
    await pipe.score()
    [[_, [(entry_id, _)]]] = await pipe.store.redis.xreadgroup("trainer", "reader", {"rollstream:run:traces": ">"})
    await pipe.store_all()
    assert ((await pipe.counts())["done"], await pipe.store.redis.ttl("rollstream:run:traces")) == (True, -1)
    await pipe.store.redis.xack("rollstream:run:traces", "trainer", entry_id)
    await pipe.sink.survey()
    assert await pipe.store.redis.ttl("rollstream:run:traces") > 0


async def test_the_events_stream_is_capped_by_bytes(pipe):
    await pipe.submit(1, limits={"tail_bytes": 20_000, "lag_bytes": 20_000})
    await pipe.session.publish({(await pipe.take())[0]: [Event(n, "update", 0, b"0" * 1000) for n in range(2, 300)]})
    events = await pipe.entries("events")
    assert (18 <= len(events) <= 25, events[-1]["seq"]) == (True, "299")


async def test_a_run_stops_early_only_if_nothing_else_happens(pipe):
    await pipe.submit(20)
    slow, *fatal = await pipe.take(6)
    for job in fatal:
        await pipe.commit(job, "stop")
    assert (await pipe.score(), await pipe.take()) == (5, [])
    await pipe.commit(slow)
    assert len(await pipe.work(remedy="stop")) == 14


@pytest.mark.parametrize("pipe", ["redis-server", "valkey-server"], indirect=True)
async def test_retry_replaces_errors_and_cancellations_under_a_higher_revision(pipe):
    await pipe.submit(1, rollouts=300)
    await pipe.work(1)
    await pipe.work(1, remedy="none")
    await cancel_run(pipe.store, "run")
    assert await pipe.take() == []
    while await pipe.score():
        pass
    assert (await pipe.counts()).items() >= {"scored": 1, "errors": 1, "cancelled": 298}.items()
    assert await retry_run(pipe.store, "run") == 299
    jobs = await pipe.take(300)
    assert ({job.revision for job in jobs}, len(jobs)) == ({2}, 299)
    assert [job.earlier_errors()[0].type for job in jobs if job.rollout in ("0-0", "0-1")] == ["Failure"]


async def test_one_sink_holds_a_run_and_the_next_inherits_what_it_did_not_acknowledge(pipe):
    await pipe.submit(2)
    await pipe.work()
    await pipe.score()
    first, [run] = SinkClient(pipe.store), await pipe.sink.survey()
    assert (await first.hold(run), await pipe.sink.hold(run)) == (True, False)
    entries = (await first.take(run, "here", 1)).entries
    await first.renew(["run"], release=True)
    await first.acknowledge(run, entries, None)
    assert not await pipe.sink.hold(run), "it has not seen that the run now has a folder"
    assert len(await pipe.store_all()) == 2


async def test_fresh_fences_the_old_runs_workers(pipe):
    await pipe.submit(1)
    [old] = await pipe.take()
    await pipe.session.specs.get(old.run, old.uid, old.spec_version)
    await pipe.submit(["say('other')"], fresh=True)
    [new] = await pipe.take()
    assert (new.uid != old.uid, await pipe.commit(old), await pipe.commit(new)) == (True, "fenced", "completed")


async def test_an_unfinished_run_in_redis_is_not_adopted_by_another_folder(pipe):
    folders = [RunFolder(pipe.project.path / name) for name in ("a", "b")]
    for folder in folders:
        folder.path.mkdir()
    await pipe.submit(1, folder=folders[0])
    with pytest.raises(UsageError, match="another unfinished run named 'run'"):
        await pipe.submit(1, folder=folders[1])


async def test_a_version_that_the_worker_does_not_know_is_refused_and_left_alone(pipe):
    await pipe.submit(1)
    await pipe.store.redis.hset("rollstream:run:run", "v", "99")
    assert (await pipe.take(), await pipe.session.heartbeat(0)) == ([], ["run"])
    assert await pipe.store.redis.llen("rq:queue:rollouts") == 1
    with pytest.raises(UsageError, match="another version of rollstream"):
        await pipe.counts()


async def test_names_and_ids_may_look_like_uids(pipe):
    name, task = f"a-{'0' * 32}-1", {"id": f"{'f' * 32}-2", "prompt": "x", "answer": "x"}
    await pipe.submit([task], name)
    assert [(job.run, job.rollout) for job in await pipe.take()] == [(name, f"{task['id']}-0")]


async def test_a_full_scorer_still_takes_one_entry_of_a_run_that_it_holds_none_of(pipe):
    await pipe.submit(4, "slow")
    await pipe.work()
    held = [entry.job for entry in (await pipe.scorer.take(2))[0]]
    await pipe.submit(4, "quick")
    await pipe.work()
    assert [entry.job.run for entry in (await pipe.scorer.take(0, held))[0]] == ["quick"]


async def test_a_run_cancelled_before_it_was_all_submitted_gets_the_rest_from_the_next_submit(pipe, monkeypatch):
    with monkeypatch.context() as dying:
        dying.setattr(producer, "_batches", lambda *_: [])
        await pipe.submit(3)
    await cancel_run(pipe.store, "run")
    await pipe.store_all()
    assert (await pipe.counts())["done"]
    assert ((await pipe.submit(3)).added, len(await pipe.take(9))) == (3, 3)


async def test_a_cancellation_that_the_client_swallows_still_arrives(pipe):
    async def swallowing():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)

    task = asyncio.create_task(pipe.store.attempt(swallowing))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_run_whose_keys_were_deleted_by_hand_holds_up_no_other(pipe):
    limits = {"max_live": 1, "pool": "provider"}
    await pipe.submit(1, "deleted", limits=limits, queue="deleted")
    await pipe.submit(1, "damaged")
    await pipe.take(1, pipe.new_session(SHORT, "deleted"))
    await pipe.store.redis.delete("rollstream:damaged:traces", *await pipe.store.redis.keys("rollstream:deleted:*"))
    await pipe.submit(1, limits=limits)

    async def worked():
        await pipe.session.heartbeat(0)
        return await pipe.work()

    await eventually(worked)
    assert (await pipe.score(), len(await pipe.store_all())) == (1, 1)


async def test_each_stage_knows_its_backlog(pipe):
    async def backlogs():
        return [await it.backlog() for it in (pipe.session, ScorerClient(pipe.store), SinkClient(pipe.store))]

    await pipe.submit(3)
    await pipe.submit(5, "elsewhere", queue="other")
    assert await backlogs() == [3, 0, 0]
    await pipe.work()
    assert await backlogs() == [0, 3, 0]
    await pipe.score()
    assert await backlogs() == [0, 0, 3]


async def test_workers_take_turns_to_create_boxes_and_one_survivor_gets_a_dead_workers(pipe):
    leaving, staying = pipe.new_session(), pipe.session
    for worker in (leaving, staying):
        await worker.heartbeat(0)
    turns = [(leaving, "a", "account"), (staying, "b", "account"), (leaving, "a", "account"), (staying, "c", "other")]
    waits = [await worker.box_turn(owner, "{}", account, 0.01) for worker, owner, account in turns]
    assert [round(wait / 100) for wait in waits] == [0, 1, 2, 0]
    assert await staying.dead_owners([]) == []
    await leaving.leave()
    assert await staying.dead_owners(["a"]) == []
    [dead] = await staying.dead_owners([])
    assert (dead.owner, dead.fingerprint, await pipe.new_session().dead_owners([])) == ("a", "account", [])
    for seen, left in ((dead.seen - 1, 3), (dead.seen, 2)):
        await staying.forget_owner("a", seen)
        assert await pipe.store.redis.hlen("rollstream:.owners") == left


async def test_the_journal_is_fenced_and_goes_with_the_result(pipe):
    await pipe.submit(1)
    [first] = await pipe.take()
    for _ in range(2):
        await pipe.session.keep_calls(first, [b"paid"])
    await pipe.session.hand_back(first, [])
    [second] = await pipe.take()
    await pipe.session.keep_calls(first, [b"too late"])
    assert await pipe.session.kept_calls(second) == [b"paid"]
    await pipe.commit(second, "none")
    assert await pipe.store.redis.keys("*journal*") == []
