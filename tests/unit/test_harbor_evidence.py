"""What is read from a Harbor task's box: test reports, links among artifacts, and the verdicts of steps."""

import json
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas.harbor import HarborParts, Step
from rollstream.workers.rollout.harbor import artifacts, ctrf
from rollstream.workers.rollout.harbor.allowlist_proxy import is_listed
from rollstream.workers.rollout.harbor.results import StepResult, as_info

JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["passed", "failed", "x"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["name", "status", "message"]), inner),
    max_leaves=8,
)


@given(JSON)
def test_any_test_report_is_read_without_a_crash(tests):
    report = ctrf.read_report(json.dumps({"results": {"tests": tests}}).encode())
    assert sum(report.get("test_counts", {}).values()) == len(report.get("tests", ()))


def test_a_long_report_keeps_its_counts_and_its_failures():
    tests = [{"name": "a", "status": "passed"}] * 2000 + [{"name": "b", "status": "failed", "message": "why"}]
    report = ctrf.read_report(json.dumps({"results": {"tests": tests}}).encode())
    assert (len(report["tests"]), report["tests"][0], report["test_counts"]["passed"]) == (1000, tests[-1], 2000)


def test_only_links_that_stay_within_an_artifact_reach_the_verifier():
    kept = {"out/near": "deep/file", "out/deep/up": "..", "out/dangling": "none"}
    dropped = {"out/absolute": "/tests/a", "out/parent": "../tests", "out/chain": "deep/up/..", "out/loop": "loop"}
    dropped |= {"alone": "other"}
    entries = {name: (stat.S_IFLNK, target.encode()) for name, target in (kept | dropped).items()}
    assert artifacts._without_escaping_links(entries).keys() == kept.keys()


@pytest.mark.parametrize(
    ("strategy", "verdict"), [("mean", {"reward": 0.75, "style": 0.5}), ("final", {"reward": 0.5})]
)
def test_steps_give_one_verdict_and_share_one_limit_on_files(strategy, verdict):
    steps, file = [Step(name="a"), Step(name="b")], {"log": (stat.S_IFREG, b"\xff" * 6)}
    verdicts = [{"reward": 1, "style": 1}, {"reward": 0.5}]
    results = [StepResult(step, "", {"verdict": it}, file, file) for step, it in zip(steps, verdicts, strict=True)]
    info = as_info(HarborParts.model_construct(steps=steps, strategy=strategy), results, room=10)
    assert info["verify"] == {"verdict": verdict}
    over = {"size": 6, "skipped": "over taskset.artifact_max_bytes"}
    assert [it["verify"]["files"]["log"] for it in info["steps"]] == [over, {"size": 6, "base64": "////////"}]
    assert [it["artifacts"]["log"] for it in info["steps"]] == [over, over]


def test_an_allowlist_matches_whole_names_and_ranges():
    allowed = ["a.test", "*.b.test", "10.1.0.0/16", "2001:db8::1", "*.4"]
    yes = ["a.test", "x.b.test", "x.y.b.test", "10.1.2.3", "2001:db8:0::1", "::ffff:10.1.2.3"]
    no = ["xa.test", "x.a.test", "a.test.evil", "b.test", "xb.test", "10.2.0.1", "1.2.3.4", "10.1.2.3.evil"]
    assert [host for host in yes + no if is_listed(host, allowed)] == yes
