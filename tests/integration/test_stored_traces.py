"""A run's traces under writers that die, fall behind or wake up late, in a local folder and in an object store."""

import contextlib
import errno
import json
import os
import random
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.pipeline.files import s3 as s3_module
from rollstream.pipeline.files.base import Changed, FolderBusy
from rollstream.pipeline.results.folder import RunFolder
from rollstream.pipeline.results.lines import Outline

from ..support.rollouts import make_spec, make_trace

TEMPLATE = make_trace()
UID = TEMPLATE.rollout.run_uid


def entry(name, revision=1, ok=True, note=""):
    TEMPLATE.rollout.id, TEMPLATE.rollout.revision, TEMPLATE.ok, TEMPLATE.info = name, revision, ok, {"note": note}
    line = TEMPLATE.to_json()
    return msgspec.json.decode(line, type=Outline), line


def store(writer, entries):
    """Write as a sink does, which catches up when another has come first."""
    try:
        writer.write(entries)
    except Changed:
        writer.catch_up()
        writer.write(entries)


def as_read(folder):
    return sorted((it.rollout.id, it.revision) for it, _ in folder.read_traces(UID, Outline))


def in_the_file(folder):
    rollouts = [json.loads(line)["rollout"] for line in folder.files.read("traces.jsonl").splitlines()]
    return sorted((it["id"], it["revision"]) for it in rollouts)


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return RunFolder(tmp_path if request.param == "local" else request.getfixturevalue("s3").out)


@pytest.fixture
def writers(folder):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(RunFolder(folder.path).open_traces(UID))) for _ in range(2)]


@given(
    st.lists(
        st.tuples(st.booleans(), st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3))), st.integers(0, 2000)),
        max_size=6,
    )
)
def test_two_writers_that_die_mid_line_leave_the_highest_revision_of_each_rollout_once(steps):
    highest = {}
    with tempfile.TemporaryDirectory() as path, contextlib.ExitStack() as stack:
        folder = RunFolder(path)
        one, other = (stack.enter_context(contextlib.closing(folder.open_traces(UID))) for _ in range(2))
        for first, batch, written_before_dying in steps:
            entries = [entry(name, revision, ok=False) for name, revision in batch]
            if entries and batch[0][0] not in highest:
                with Path(folder.traces_path).open("ab") as dying:
                    dying.write(entries[0][1][:written_before_dying])
            (one if first else other).write(entries)
            for name, revision in batch:
                highest[name] = max(revision, highest.get(name, 0))
            assert as_read(folder) == sorted(highest.items())
            assert [name for name, _ in in_the_file(folder)] == sorted(highest)
        one.merge()
        assert in_the_file(folder) == sorted(highest.items())


def test_writers_that_take_turns_at_random_lose_nothing(folder, writers):
    chance, highest = random.Random(1), {}
    for _ in range(120):
        if chance.random() < 0.15:
            chance.choice(writers).merge()
        else:
            batch = [(chance.choice("abcdefghij"), chance.randint(1, 30)) for _ in range(chance.randint(1, 3))]
            store(chance.choice(writers), [entry(name, revision, ok=False) for name, revision in batch])
            for name, revision in batch:
                highest[name] = max(revision, highest.get(name, 0))
        assert as_read(folder) == sorted(highest.items())
    writers[0].merge()
    assert (in_the_file(folder), folder.files.files_in(f"segments/{UID}")) == (sorted(highest.items()), [])


def test_the_first_result_stands_and_a_scored_one_is_final(folder, writers):
    for writer in writers:
        writer.catch_up()
    writers[0].write([entry("a", note="first"), entry("b", ok=False, note="first")])
    store(writers[1], [entry("a", 2, note="second"), entry("b", note="second"), entry("c", note="first")])
    assert [json.loads(line)["info"]["note"] for _, line in folder.read_traces(UID, Outline)] == ["first"] * 3


def test_a_reader_goes_on_through_a_merge(folder, writers):
    for revision in (1, 2):
        for number in range(30):
            writers[0].write([entry(str(number), revision, ok=False)])
    reader = folder.read_traces(UID, Outline)
    first = next(reader)
    writers[0].merge()
    assert sorted((int(it.rollout.id), it.revision) for it, _ in (first, *reader)) == [(it, 2) for it in range(30)]


def test_a_retry_writes_what_it_changes_and_then_the_file_once(tmp_path):
    def written():
        return int(Path("/proc/self/io").read_text().split()[3])

    with contextlib.closing(RunFolder(tmp_path).open_traces(UID)) as traces:
        traces.write([entry(str(number), ok=number >= 40, note="x" * 20_000) for number in range(200)])
        size, before = (tmp_path / "traces.jsonl").stat().st_size, written()
        for number in range(40):
            traces.write([entry(str(number), 2)])
        assert written() - before < size / 50
        traces.merge()
    assert written() - before < size
    assert [path.name for path in tmp_path.iterdir()] == ["traces.jsonl"]


@pytest.mark.parametrize("news", [("b", 1), ("a", 2)], ids=["append", "replace"])
def test_a_failed_sync_leaves_the_results_as_they_were(tmp_path, monkeypatch, news):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with contextlib.closing((folder := RunFolder(tmp_path)).open_traces(UID)) as traces:
        traces.write([entry("a", ok=False)])
        with monkeypatch.context() as full, pytest.raises(OSError, match="No space"):
            full.setattr(os, "fsync", fail)
            traces.write([entry(*news)])
        assert (as_read(folder), sum(path.is_file() for path in tmp_path.rglob("*"))) == ([("a", 1)], 1)
        traces.write([entry(*news)])
    assert news in as_read(folder)


@pytest.mark.parametrize("checked", [True, False], ids=["one request", "in parts"])
def test_a_sink_that_wakes_up_in_its_merge_overwrites_no_result(s3, monkeypatch, checked):
    folder, stale = RunFolder(s3.out), RunFolder(s3.out)
    monkeypatch.setattr(s3_module, "IN_MEMORY_BYTES", 100 if checked else 5 * 2**20)
    monkeypatch.setattr(s3_module, "ONE_REQUEST_BYTES", 2**30 if checked else 5 * 2**20)
    (current := folder.open_traces(UID)).write([entry("a", ok=False), entry("b", note="x" * 6 * 2**20)])
    write = stale.files.write

    def frozen_write(name, pieces, *more):
        pieces = list(pieces)
        current.merge()
        current.write([entry("a", 2)])
        current.merge()
        return write(name, pieces, *more)

    stale.files.write = frozen_write
    with pytest.raises(Changed) if checked else contextlib.nullcontext():
        stale.open_traces(UID).merge()
    assert as_read(folder) == [("a", 2), ("b", 1)]


def test_a_stale_sink_of_an_earlier_run_changes_nothing_of_the_next(s3):
    stale, folder, old = RunFolder(s3.out), RunFolder(s3.out), make_spec().model_copy(update={"uid": "1" * 32})
    assert stale.find_spec() is None
    folder.write_spec(make_spec())
    folder.open_traces(UID).write([entry("a")])
    with pytest.raises(Changed):
        stale.write_spec(old)
    stale.files.write("traces.jsonl", [b"the earlier run's\n"], None, {"uid": old.uid, "merged": "9"})
    assert as_read(folder) == [("a", 1)]
    folder.summarise(UID)
    assert (in_the_file(folder), folder.read_spec().uid) == ([("a", 1)], UID)


def test_a_batch_that_was_taken_before_a_fence_is_not_stored(s3):
    folder = RunFolder(s3.out)
    stale, current = folder.open_traces(UID), folder.open_traces(UID)
    stale.write([entry("a")])
    for _ in range(2):
        stale.catch_up()
        current.fence()
        current.merge()
        with pytest.raises(Changed):
            stale.write([entry("b")])
        assert as_read(folder) == [("a", 1)]


def test_a_write_whose_answer_is_lost_is_stored_once(s3):
    (traces := (folder := RunFolder(s3.out)).open_traces(UID)).catch_up()
    s3.relay.mode = "deaf"
    with pytest.raises(OSError, match="check the store"):
        traces.write([entry("a")])
    s3.relay.mode = "open"
    store(traces, [entry("a"), entry("b")])
    s3.relay.mode = "deaf once"
    traces.write([entry("c")])
    folder.finish(traces)
    assert (in_the_file(folder), s3.relay.mode) == ([("a", 1), ("b", 1), ("c", 1)], "open")


def test_a_stores_lock_is_refused_while_its_holder_lives_and_taken_when_it_has_died(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "RENEW_SECONDS", 0.2)
    files = RunFolder(s3.out).files
    with files.lock("run"), pytest.raises(FolderBusy, match="another rollstream is using"), files.lock("run"):
        pass
    monkeypatch.setattr(s3_module, "LOCK_SECONDS", 1)
    files.create(".run.lock", b"left by a kill")
    with files.lock("run"):
        assert not files.exists()
    assert s3.names(s3.out) == []
