"""Redis goes back in time, fails over or loses everything, and the stored results win."""

import contextlib
import functools
import shutil

import pytest

from rollstream.pipeline import Feed, FeedLost, Run

from ..support.feeds import config, ids, task
from ..support.project import Fleet, puppet_seat
from ..support.sentinel import Sentinels
from ..support.world import program, wait_for

OK = "say('ok')"


@pytest.fixture
def fleet(tmp_path, start_redis, fork_server):
    """Its Redis keeps nothing but the snapshots that a test asks for."""
    with contextlib.closing(Fleet(tmp_path, start_redis(), fork_server)) as fleet:
        fleet.lease = 3
        yield fleet
        assert [it.output for it in fleet.commands if "Traceback" in it.output] == []


def stop(*workers):
    for worker in workers:
        worker.terminate()
    assert {worker.finish() for worker in workers} == {0}


@pytest.mark.parametrize("sink", ["stays", pytest.param("comes back last", marks=pytest.mark.slow)])
def test_stored_errors_count_after_a_restart_from_an_older_snapshot(fleet, sink):
    fleet.config(
        [fleet.counting(f"os.path.exists({str(fleet.path / 'mended')!r}) or os._exit(1); {OK}")] * 4 + [OK] * 2
    )
    fleet.run("submit", "run.toml")
    snapshot, (*_, first_sink) = fleet.redis.snapshot(), fleet.workers()
    stored = fleet.finished()
    fleet.write("mended", "")
    if sink != "stays":
        stop(first_sink)
    fleet.redis.restart_from(snapshot)
    if sink != "stays":
        wait_for(lambda: fleet.count("scored") == 6, "the rollouts to run again, since Redis knows of no folder")
        fleet.worker("sink")
    assert "2 scored, 4 errors" in fleet.run("submit", "run.toml", "--wait", code=1).stdout
    assert (fleet.traces(), fleet.launches) == (stored, 4 if sink == "stays" else 8)
    before_the_retry = fleet.redis.snapshot()
    assert "Retrying 4 rollouts" in fleet.run("retry", "run").stdout
    assert ([it["reward"] for it in fleet.finished().values()], fleet.summary()["scored"]) == ([1] * 6, 6)
    fleet.redis.restart_from(before_the_retry)
    assert "6 scored, 0 errors" in fleet.run("submit", "run.toml", "--wait").stdout


def test_nothing_starts_after_a_restart_until_a_sink_has_checked_and_a_feed_misses_no_seat(fleet):
    flow = "async def flow(rollout):\n    await rollout.open('other')\n"
    fleet.write("flow.py", flow + "    await (await rollout.open('agent')).turn(rollout.task.prompt)\n")
    env = {"id": "flow.py:flow", "other": puppet_seat()}
    fleet.config([OK, fleet.gated(), fleet.gated()], feeds=["reader"], env=env)
    fleet.worker("session", "--concurrency", 1)
    _, sink = fleet.workers("scorer", "sink")
    fleet.run("submit", "run.toml")
    wait_for(lambda: fleet.launches and fleet.redis.client.hget("rollstream:run:run", "last_written"))
    snapshot = fleet.redis.snapshot()
    fleet.open_gate()
    wait_for(lambda: fleet.count("done"))
    entries = fleet.redis.entries("run", "traces")
    stop(sink)
    fleet.redis.restart_from(snapshot)
    assert "a sink must check the results" in str(fleet.status()["notes"])
    fleet.worker("sink").wait_to_say("Redis had lost 2 stored results")
    assert (fleet.redis.entries("run", "traces"), len(entries), fleet.launches) == (entries, 6, 2)


@pytest.mark.parametrize(
    "producer",
    ["waits", pytest.param("is run again", marks=pytest.mark.slow), pytest.param("is `run`", marks=pytest.mark.slow)],
)
def test_a_run_that_redis_has_lost_goes_on_in_its_folder(fleet, producer):
    fleet.config([fleet.counting(), fleet.counting("os._exit(1)"), fleet.gated()], concurrency=3)
    *_, sink = fleet.workers() if producer != "is `run`" else [None]
    command = ["run", "run.toml"] if producer == "is `run`" else ["submit", "run.toml", "--wait"]
    waiting = fleet.start(*command)
    wait_for(lambda: len(fleet.traces()) == 2 and fleet.launches == 3)
    stored = fleet.traces()
    if producer == "is run again":
        waiting.kill()
    fleet.redis.restart_from(None)
    fleet.open_gate()
    if producer == "is run again":
        sink.wait_to_say("Redis has lost the run")
        waiting = fleet.start(*command)
    assert (waiting.finish(), "2 scored, 1 error" in waiting.output) == (1, True)
    assert (fleet.traces() | stored, fleet.launches) == (fleet.traces(), 4)
    assert [path.name for path in (fleet.path / "runs").iterdir()] == ["run"]


@pytest.mark.parametrize("loss", ["snapshot", pytest.param("restart", marks=pytest.mark.slow), "flush"])
def test_a_trainer_gets_each_group_once_and_none_that_was_stored_runs_again(fleet, loss):
    fleet.workers()
    with Run(config(), redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        run.submit(task(fleet.counting()), group="acknowledged")
        run.submit(task(fleet.counting()), group="held")
        wait_for(lambda: fleet.count("forgotten") == 2)
        snapshot = fleet.redis.snapshot()
        feed.ack([group for group in feed.groups(2) if group.id == "acknowledged"])
        run.submit(task(fleet.counting()), group="stored")
        wait_for(lambda: fleet.count("forgotten") == 3)
        run.submit(task(fleet.gated()), group="running")
        awaited = run.start_rollouts(task(fleet.gated()), group_size=1)
        wait_for(lambda: fleet.launches == 9)
        fleet.redis.client.flushall() if loss == "flush" else fleet.redis.restart_from(loss == "snapshot" and snapshot)
        run.submit(task(fleet.counting()), group="later")
        fleet.open_gate()
        assert awaited.result(60)[0].reward == 1
        run.close(wait=True)
        groups = feed.groups(9)
        assert {"later", "running", "stored"} < set(ids(groups))
        assert sorted(len(group.traces) for group in groups) == [1, 2, 2, 2]
        feed.ack()
        assert (run.status()["total"], run.status()["scored"], fleet.status()["feeds"][0]["lag"]) == (11, 11, 0)
    assert (len(fleet.traces()), fleet.launches) == (11, 14)
    assert [path.name for path in (fleet.path / "runs").iterdir()] == ["run"]


def test_a_trainers_pause_version_and_rewind_outlive_a_rollback(fleet):
    fleet.workers()
    with Run(config(), redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        snapshot = fleet.redis.snapshot()
        run.submit(task("say('from before the rewind')"), group="a", policy_version=5)
        wait_for(lambda: fleet.count("forgotten"))
        run.rewind(3)
        run.unpause(4)
        run.pause()
        fleet.redis.restart_from(snapshot)
        assert (run.status()["paused"], fleet.count("served_version")) == (True, 4)
        run.unpause()
        run.submit(task(), group="a", policy_version=4)
        assert [trace.reward for trace in feed.groups()[0].traces] == [1, 1]


@contextlib.contextmanager
def trainer_that_dies_with_its_fleet(fleet):
    """Gives a run to submit to. Afterwards Redis is empty, and the workers are new."""
    workers = fleet.workers()
    with contextlib.suppress(ZeroDivisionError), Run(config(), redis=fleet.redis.url) as run:
        yield run
        wait_for(lambda: fleet.count("forgotten"))
        raise ZeroDivisionError
    stop(*workers)
    fleet.redis.restart_from(None)
    fleet.workers()
    wait_for(lambda: fleet.redis.client.exists("rollstream:run:lost"))


def test_a_trainer_that_restarts_on_an_empty_redis_continues_its_folder(fleet):
    with trainer_that_dies_with_its_fleet(fleet) as run:
        run.submit(task(fleet.counting()), group="step-0", group_size=3)
    with Run(config(), redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        for group in ("step-0", "step-1"):
            run.submit(task(fleet.counting()), group=group)
        run.close(wait=True)
        assert sorted(ids(feed.groups(2))) == ["step-0", "step-1"]
    assert (fleet.launches, fleet.summary()["scored"], fleet.status()["scored"]) == (5, 5, 5)
    assert [path.name for path in (fleet.path / "runs").iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rewind", "deleting the folder"])
def test_a_trainer_that_starts_over_on_an_empty_redis_gets_none_of_the_old_results(fleet, how):
    with trainer_that_dies_with_its_fleet(fleet) as run:
        run.rewind(0)
        run.submit(task("say('old')"), group="step-7", policy_version=7)
    if how != "rewind":
        shutil.rmtree(fleet.path / "runs/run")
    with Run(config(), redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        run.rewind(5)
        run.submit(task("say('new')"), group="step-7", policy_version=5)
        assert [trace.last_reply for trace in feed.groups()[0].traces] == ["new"] * 2


def test_a_trainers_cancel_outlives_a_rollback(fleet):
    with Run(config(), redis=fleet.redis.url) as run, run.feed("trainer") as feed:
        run.submit(task(), group="a")
        snapshot = fleet.redis.snapshot()
        run.cancel("a")
        fleet.redis.restart_from(snapshot)
        run.status()
        fleet.workers()
        assert [trace.status for trace in feed.groups()[0].traces] == ["cancelled"] * 2


@pytest.mark.slow
def test_a_rollback_past_fresh_leaves_the_newer_runs_folder_alone(fleet):
    fleet.lease = 30
    fleet.config([OK, fleet.gated()])
    *_, sink = fleet.workers()
    fleet.run("submit", "run.toml")
    wait_for(lambda: fleet.traces() and fleet.count("traces_bytes") and not fleet.status()["backlog"]["sink"])
    snapshot = fleet.redis.snapshot()
    fleet.open_gate()
    fleet.run("submit", "run.toml", "--fresh", "--wait")
    newer = fleet.traces()
    fleet.redis.restart_from(snapshot)
    sink.wait_to_say("Standing by")
    assert fleet.traces() == newer


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "told"), [("snapshot", "groups may have been lost"), (None, "Redis has lost run")])
def test_a_reader_is_told_if_no_program_is_left_to_submit_the_lost_groups(fleet, loss, told):
    fleet.workers("sink")
    with Run(config(), redis=fleet.redis.url) as run:
        snapshot = fleet.redis.snapshot()
        run.submit(task())
    with Feed("run", "trainer", redis=fleet.redis.url) as feed:
        fleet.redis.restart_from(loss and snapshot)
        with pytest.raises(FeedLost, match=told):
            feed.groups()


@pytest.mark.slow
@pytest.mark.parametrize(("server", "how"), [("redis-server", "kill"), ("valkey-server", "by hand")])
def test_a_fleet_follows_sentinel_to_a_replica_that_was_behind(tmp_path, server, how):
    servers = Sentinels(program(server), password="hush/@", sentinel_password="hush-too")
    with contextlib.closing(servers), contextlib.closing(Fleet(tmp_path, servers)) as fleet:
        second_gate = f"until({str(tmp_path / 'second')!r}); {OK}"
        fleet.config([*[fleet.gated()] * 3, fleet.gated("os._exit(1)"), fleet.gated(second_gate)])
        workers, waiting, old = fleet.workers(), fleet.start("submit", "run.toml", "--wait"), servers.master
        wait_for(lambda: fleet.launches == 5 and old.client.hget("rollstream:run:run", "home"))
        old.client.pipeline(transaction=False).set("a-write", 1).wait(1, 900).execute()
        servers.sentinels[0].kill()
        mend = servers.cut_off_the_replica()
        fleet.open_gate()
        wait_for(lambda: len(fleet.traces()) == 4)
        stored = fleet.traces()
        old.kill() if how == "kill" else servers.sentinels[-1].client.sentinel_failover("rollouts")
        wait_for(lambda: servers.master is not old, "the failover")
        mend()
        workers[-1].wait_to_say("Redis had lost 4 stored results")
        # A result that went to the replaced master would rightly run again.
        leases = functools.partial(servers.client.zrange, "rollstream:.holders", 0, -1, withscores=True)
        before = leases()
        wait_for(lambda: leases() != before, "the worker to follow")
        fleet.write("second", "")
        assert (waiting.finish(), "4 scored, 1 error" in waiting.output) == (1, True)
        assert (fleet.traces() | stored, fleet.launches) == (fleet.traces(), 5)
        wrong = fleet.run("status", "--redis", servers.url.replace("/rollouts", "/other"), code=2)
        assert "No Sentinel at redis+sentinel://127.0.0.1" in wrong.stderr
        assert "hush" not in "".join(command.output for command in (*fleet.commands, wrong))
