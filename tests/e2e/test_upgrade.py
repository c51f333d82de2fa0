"""A run that the release 254ab2b left unfinished: its folder, and its keys in Redis layout 2.

Of 20 rollouts, 4 are on disk, 4 await the scorer, 1 was running when its worker was killed, and 11 are queued.
"""

import json
import shutil

import pytest

from ..support.world import ROOT

RELEASED = ROOT / "tests/fixtures/released"
REWARDS = {f"t{task}-{index}": {1: None, 7: 0}.get(task, 1) for task in range(10) for index in range(2)}


def restore(client, keys):
    for key, typed in keys.items():
        [(kind, value)] = typed.items()
        if kind == "hash":
            client.hset(key, mapping=value)
        elif kind == "zset":
            client.zadd(key, value)
        elif kind == "stream":
            for entry_id, fields in value["entries"].items():
                client.xadd(key, fields, entry_id)
            for group, position in value["groups"].items():
                client.xgroup_create(key, group, position, mkstream=True)
        else:
            {"list": client.rpush, "set": client.sadd}[kind](key, *value)


def copy_project(project):
    """Returns the traces that the release stored."""
    shutil.copytree(RELEASED / "project", project.path, dirs_exist_ok=True)
    return (project.path / "runs/queued/traces.jsonl").read_bytes()


@pytest.mark.usefixtures("short_leases")
def test_workers_finish_a_run_that_the_release_queued(fleet):
    stored = copy_project(fleet)
    restore(fleet.redis.client, json.loads((RELEASED / "redis.json").read_text()))
    assert fleet.status("queued")["backlog"] == {"session": 11, "scorer": 4, "sink": 0}
    fleet.workers()
    traces = fleet.finished("queued")
    assert {rollout: trace["reward"] for rollout, trace in traces.items()} == REWARDS
    assert [error["type"] for error in traces["t4-0"]["errors"]] == ["WorkerLost"]
    assert (fleet.path / "runs/queued/traces.jsonl").read_bytes().startswith(stored)


def test_run_resumes_the_folder_that_the_release_wrote(project):
    stored = copy_project(project)
    notes = project.run("run", "queued.toml", code=1).stderr
    assert "20 rollouts; reusing 4 results" in notes
    assert notes.count("an older release scored the results so far") == 1
    assert {rollout: trace["reward"] for rollout, trace in project.traces("queued").items()} == REWARDS
    assert (project.path / "runs/queued/traces.jsonl").read_bytes().startswith(stored)
