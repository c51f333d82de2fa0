import contextlib
import errno
import os
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.pipeline.results.tracefile import Outline, TraceFile

from ..support.project import read_jsonl
from ..support.rollouts import make_trace

TEMPLATE = make_trace()


def entry(name, revision=1, ok=True):
    TEMPLATE.rollout.id, TEMPLATE.rollout.revision, TEMPLATE.ok = name, revision, ok
    line = TEMPLATE.to_json()
    return msgspec.json.decode(line, type=Outline), line


def opened(path):
    return contextlib.closing(TraceFile(path, TEMPLATE.rollout.run_uid))


def stored(path):
    return sorted((trace["rollout"]["id"], trace["rollout"]["revision"]) for trace in read_jsonl(path))


@given(
    st.lists(
        st.tuples(st.booleans(), st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3))), st.integers(0, 2000)),
        max_size=6,
    )
)
def test_two_writers_that_die_mid_line_leave_the_highest_revision_of_each_rollout_once(steps):
    highest = {}
    with tempfile.TemporaryDirectory() as folder, opened(path := Path(folder, "t")) as one, opened(path) as other:
        for first, batch, written_before_dying in steps:
            entries = [entry(name, revision, ok=False) for name, revision in batch]
            if entries and batch[0][0] not in highest:
                with path.open("ab") as dying:
                    dying.write(entries[0][1][:written_before_dying])
            (one if first else other).write(entries)
            for name, revision in batch:
                highest[name] = max(revision, highest.get(name, 0))
            assert stored(path) == sorted(highest.items())


def test_a_scored_result_is_final(tmp_path):
    with opened(tmp_path / "t") as traces:
        traces.write([entry("a")])
        traces.write([entry("a", 2)])
    assert stored(tmp_path / "t") == [("a", 1)]


@pytest.mark.parametrize("news", [("b", 1), ("a", 2)], ids=["append", "rewrite"])
def test_a_failed_sync_leaves_the_file_as_it_was(tmp_path, monkeypatch, news):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with opened(tmp_path / "t") as traces:
        traces.write([entry("a", ok=False)])
        with monkeypatch.context() as full, pytest.raises(OSError, match="No space"):
            full.setattr(os, "fsync", fail)
            traces.write([entry(*news)])
        assert (stored(tmp_path / "t"), len(list(tmp_path.iterdir()))) == ([("a", 1)], 1)
        traces.write([entry(*news)])
    assert news in stored(tmp_path / "t")
