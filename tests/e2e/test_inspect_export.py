"""Inspect's own reader and viewer open what `export --format inspect` writes."""

import shutil

import pytest

from rollstream.cli.export import export

from ..support.pictures import RED_URL
from ..support.redis_server import free_port
from ..support.transcripts import calling, failed, said, store, trace_of
from ..support.world import PATIENCE, ROOT, accepts, ask, program, require, wait_for

pytestmark = pytest.mark.slow
READ = """
from inspect_ai.log import read_eval_log, read_eval_log_sample, read_eval_log_sample_summaries
def read(path):
    listed = read_eval_log_sample_summaries(path)
    one_by_one = [read_eval_log_sample(path, it.id, it.epoch).uuid for it in listed]
    assert one_by_one == [it.uuid for it in listed] and read_eval_log(path, header_only=True).eval
    return read_eval_log(path).model_dump(mode="json")
print(json.dumps(list(map(read, sys.argv[1:]))))
"""


@pytest.fixture
def folder(tmp_path):
    usage = {"prompt_tokens": 10, "cached_input_tokens": 5, "completion_tokens": 2}
    picture = {"type": "image_url", "image_url": {"url": RED_URL}}
    primary = trace_of(
        "a/b",
        said("user", [{"type": "text", "text": "List the files."}, picture]),
        calling({"command": "ls -la"}, reasoning_content="I should look."),
        said("tool", "notes.txt", tool_call_id="call_1"),
        calling("{broken"),
        "A title on another branch",
        "There is one file.",
        seats=2,
        data={"prompt": "List the files.", "answer": 1},
        turns=[{"prompt": "List the files.", "reply": "There is one file."}],
        calls=[{"node": node, "usage": usage, "cost": 0.5} for node in (1, 3, 5)],
        errors=[{"type": "WorkerLost", "message": "an earlier attempt"}],
        info={"tool_calls": [{"turn": 0, "tool_call_id": "x", "title": "Edit", "status": "failed", "output": "full"}]},
    )
    primary.nodes[4].parent, primary.nodes[5].parent = None, 3
    other = trace_of("a/b", "The other seat speaks.", seat="user", seats=2, calls=[{"node": 0, "usage": usage}])
    timed_out = trace_of("a/b", "Late", index=1, reward=0.0, stop_condition="agent_timeout")
    cancelled = trace_of("..", **failed("stop") | {"stop_condition": "cancelled"})
    return store(
        tmp_path / "run", [primary, other], timed_out, trace_of("c", "x"), trace_of("c", index=1, **failed()), cancelled
    )


def test_the_reader_gets_scores_errors_tool_calls_and_seats(folder, tmp_path):
    outs = {"a.eval": folder.path, "a.json": folder.path, "old.eval": ROOT / "tests/fixtures/trace-v3"}
    for name, source in outs.items():
        export(source, "inspect", tmp_path / name, None)
    export(folder.path, "inspect", tmp_path / "none", min_reward=9)
    log, as_json, old, empty = ask("inspect", READ, *(tmp_path / it for it in (*outs, "none/log.eval")))
    samples = {(it["id"], it["epoch"]): it for it in log["samples"]}
    assert samples == {(it["id"], it["epoch"]): it for it in as_json["samples"]}
    assert (len(old["samples"]), bool(empty["samples"]), log["eval"]["config"]["epochs"]) == (4, False, 2)

    assert {key: it["scores"]["reward"]["value"] for key, it in samples.items() if it["scores"]} == {
        ("a/b", 1): 1,
        ("a/b", 2): 0,
        ("c", 1): 1,
    }
    assert [it["error"]["message"] for it in samples.values() if not it["scores"]] == [
        "BoxError: stop",
        "BoxError: it broke",
    ]
    [score] = log["results"]["scores"]
    assert (score["metrics"]["mean"]["value"], score["scored_samples"], score["unscored_samples"]) == (0.75, 3, 2)
    assert (samples["a/b", 2]["limit"]["type"], log["results"]["completed_samples"]) == ("time", 3)

    sample = samples["a/b", 1]
    assert [it["id"] for it in sample["messages"]] == [f"agent-{node}" for node in (0, 1, 2, 3, 5)]
    assert sample["messages"][0]["content"][1]["image"] == RED_URL
    assert (sample["target"], sample["output"]["completion"], sample["error"]) == ("1", "There is one file.", None)
    assert "an earlier attempt" in sample["error_retries"][0]["message"]
    events = {kind: [it for it in sample["events"] if it["event"] == kind] for kind in ("model", "tool")}
    assert [(it["span_id"], len(it["input"])) for it in events["model"]] == [
        *((None, count) for count in (1, 3, 0, 4)),
        ("seat-user", 0),
    ]
    assert [(it["arguments"], it["result"], bool(it["error"])) for it in events["tool"]] == [
        ({"command": "ls -la"}, "notes.txt", False),
        ({"input": "{broken"}, "", True),
        ({"input": ""}, "full", True),
    ]
    usage = {seat: (it["total_tokens"], it["total_cost"]) for seat, it in log["stats"]["role_usage"].items()}
    assert usage == {"agent": (51, 1.5), "user": (17, None)}
    assert [(it["total_tokens"], it["total_cost"]) for it in sample["model_usage"].values()] == [(68, None)]


def test_the_viewer_shows_the_transcript(folder, project):
    from playwright.sync_api import expect, sync_playwright

    export(folder.path, "inspect", project.path / "logs/run.eval", None)
    viewer, port = require(shutil.which(ROOT / ".venv-inspect/bin/inspect"), "make test-slow"), free_port()
    home = {name: str(project.path) for name in ("HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME")}
    project.start("view", "--log-dir", "logs", "--port", port, program=viewer, **home)
    wait_for(lambda: accepts(port), "Inspect's viewer")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page(
            viewport={"width": 1300, "height": 2400}
        )
        page.route(lambda url: not url.startswith(f"http://127.0.0.1:{port}/"), lambda route: route.abort())
        page.goto(f"http://127.0.0.1:{port}/#/logs/run.eval/samples/sample/a%2Fb/1/transcript")
        for text in ("ls -la", "notes.txt", "There is one file.", "I should look.", "sub-agent: user"):
            expect(page.locator("body")).to_contain_text(text, timeout=PATIENCE * 1000)
