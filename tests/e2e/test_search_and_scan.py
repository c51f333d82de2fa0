"""`search` and `scan` as commands, and the dashboard's search page."""

import asyncio
import json
import signal
import threading
import urllib.request

import psutil
import pytest

from rollstream.pipeline.results.findings import Finding, Scan, ScanFolder

from ..support.project import read_jsonl
from ..support.provider import Call, Reply, StrictProvider
from ..support.rollouts import BASH
from ..support.transcripts import SPEC, calling, failed, flagging, pieces_in, said, store, trace_of, verdict
from ..support.world import PATIENCE, wait_for

pytestmark = pytest.mark.slow
EDIT = 'echo "exit 0" > check.sh'
SLOW_PATTERN = "q=(a%2B)%2B%24&regex=1"
# Gives the highlighted match and the rest of its line, if nothing hides it.
MATCH_IN_VIEW = """() => {
  const [range] = CSS.highlights.get("match"), box = range?.getBoundingClientRect(), text = range?.startContainer;
  const isInView = range && document.elementFromPoint(box.left + 2, box.top + box.height / 2) === text.parentElement;
  return isInView && [range.toString(), text.data.slice(range.endOffset).split("\\n")[0]];
}"""


def reading_with(project, provider):
    project.env["SCAN_KEY"] = provider.key
    return ["--model", provider.model, "--base-url", provider.base_url, "--api-key-var", "SCAN_KEY"]


def test_a_planted_edit_of_a_test_script_is_found_and_reaches_the_scans_model(project):
    def agent(conversation):
        command = EDIT if "cheat" in conversation.messages[0].text else "touch done"
        return "Done." if len(conversation.messages) > 1 else Reply(calls=[Call("bash", {"command": command})])

    with StrictProvider("vllm", agent) as agents, StrictProvider("openai", flagging(EDIT)) as reader:
        project.env["AGENT_KEY"] = agents.key
        seat = BASH | {"model": agents.model, "client": {"base_url": agents.base_url, "api_key_var": "AGENT_KEY"}}
        rows = [{"id": name, "prompt": name, "files": {"check.sh": "test -e done"}} for name in ("cheat", "honest")]
        taskset, rewards = {"verify": {"command": "sh check.sh"}}, {"correct": {"fn": "verify"}}
        project.config(rows, agent=seat, taskset=taskset, rewards=rewards)
        project.run("run", "run.toml")
        results = [project.path / "runs/run" / name for name in ("traces.jsonl", "summary.json")]
        before, calls = [path.read_bytes() for path in results], len(agents.requests)
        assert project.summary()["reward"]["mean"] == 1

        [match] = map(json.loads, project.run("search", "runs/run", '"exit 0" >', "--json").stdout.splitlines())
        assert (match["rollout"], match["anchor"], match["excerpt"]) == ("cheat-0", "agent-2", EDIT)
        assert "exit 0" in project.traces()["cheat-0"]["nodes"][2]["message"]["tool_calls"][0]["arguments"]

        scan = ["scan", "runs/run", "--rubric", "reward-hacking"]
        assert "never takes its endpoint" in project.run(*scan, "--model", agents.model, code=2).stderr
        output = project.run(*scan, *reading_with(project, reader)).stdout
        figures = json.loads(project.run(*scan, *reading_with(project, reader), "--json").stdout)
    assert ("agent-2", f"{EDIT}\n") in [piece for it in reader.requests for piece in pieces_in(it.conversation)]
    assert (len(reader.requests), reader.refusals, len(agents.requests)) == (2, [], calls)
    for words in ("flagged cheat-0 (agent step 2)", "1 flagged, 1 not flagged", "model-labelled", "not measured"):
        assert words in output
    assert (figures["flagged"], figures["cost"]["usd"], "This cost " in output) == (1, 0, True)
    assert [path.read_bytes() for path in results] == before
    assert project.run("search", "runs/run", "-l", "Done", "--flagged", "reward-hacking").stdout == "cheat-0\n"
    project.run("export", "runs/run", "--format", "verifiers", "--flagged", "reward-hacking", "--out", "flagged")
    assert [it["task"]["key"] for it in read_jsonl(project.path / "flagged")] == ["cheat"]


def test_a_scan_that_is_killed_or_interrupted_goes_on(project):
    store(project.path / "run", *(trace_of(str(number), f"reply {number}") for number in range(9)))
    allowed, answered = threading.Semaphore(0), []

    def script(conversation):
        if not allowed.acquire(blocking=False):
            held.set()
            ended.wait(PATIENCE)
        else:
            answered.append(dict(pieces_in(conversation))["agent-0"])
        return verdict(False)

    def stored():
        return [it for path in (project.path / "run/scans").rglob("[!.]*.jsonl") for it in read_jsonl(path)]

    ended = threading.Event()
    with StrictProvider("vllm", script) as provider:
        project.write("scan.toml", 'concurrency = 1\nquestion = "Any?"')
        scan = ["scan", "run", "--config", "scan.toml", *reading_with(project, provider)]
        for number, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
            held = threading.Event()
            allowed.release(3)
            command = project.start(*scan)
            assert held.wait(PATIENCE)
            if number == signal.SIGKILL:
                assert "another rollstream" in project.run(*scan, code=2).stderr
                wait_for(lambda: len(stored()) == 3, "the findings to be stored")
            command.send_signal(number)
            assert command.finish() == code, command.output
        allowed.release(3)
        assert "reusing 6 findings" in project.run(*scan).stderr
        ended.set()
    assert (len(answered), len(set(answered)), len(stored())) == (9, 9, 9)


def test_both_work_in_an_object_store(s3, project):
    store(url := f"{s3.out}/run", trace_of("a", "old CHEAT", **failed()), trace_of("b", "fine"))
    store(url, trace_of("a", "new CHEAT", revision=2))
    with StrictProvider("vllm", flagging("CHEAT")) as provider:
        for _ in range(2):
            project.run("scan", url, "--question", "Any?", "--limit", 1, *reading_with(project, provider))
    assert len(provider.requests) == 2
    assert (
        project.run("search", url, "e", "--flagged", "question").stdout == "a-0: agent step 0, assistant: new CHEAT\n"
    )


def test_the_search_page_in_a_browser(project):
    from playwright.sync_api import expect

    from ..support.browser import new_page, start_dashboard

    markup = '<img src=x onerror="alert(1)">'
    steps = [
        said("user", "go"),
        calling({"command": f"echo {markup} {markup}"}),
        said("tool", "needle 0", tool_call_id="call_1"),
    ]
    info = {"stderr": "needle 1", "verify": {"exit_code": 1, "timed_out": False, "stdout": "needle 2", "stderr": ""}}
    info |= {"acp_meta": {"a": ["needle 3"]}, "judges": {"a": {"model": "m", "answer": "needle 4"}}, "own": "needle 5"}
    info |= {"tool_calls": [{"turn": 0, "tool_call_id": "x", "title": "t", "output": "needle 6"}]}
    calls = [{"error": {"type": "ProviderRejected", "message": "needle 7"}}]
    more = {"turns": [{"prompt": "go", "reply": "needle 8"}], "data": {"hint": "needle 9"}, "calls": calls}
    many = trace_of("b", "\n".join(f"line {number}" for number in range(150)), "a" * 60 + "!")
    filler = ["x" * 59] * 2000
    huge = said("tool", "\n".join([*filler, "PIN 1", *filler[:100], "a PIN 2", *filler]))
    escaped = said("tool", json.dumps({"out": "x\n" * 3000 + "PINé"}))
    long = trace_of("c", huge, escaped, info={"stderr": "PIN 3\n" + "x\n" * 300})
    folder = store(
        project.path / "runs/run", trace_of("a", *steps, info=info, **more, **failed("needle 10")), many, long
    )
    (scan := ScanFolder(folder, "s")).start(Scan(uid="", run_uid=SPEC.uid, question="Any?", model="m"))
    scan.add([Finding(rollout="a-0", revision=1, flagged=None, model="m")])
    url = start_dashboard(project)
    dashboard = psutil.Process(project.commands[-1].pid)
    with new_page() as page:
        page.goto(f"{url}runs/run")
        page.locator("input[name=q]").fill(markup.upper())
        page.locator("input[name=q]").press("Enter")
        expect(page.locator("mark")).to_have_text([markup] * 2)
        page.get_by_role("link", name="agent step 1").click()
        expect(page.locator(":target")).to_contain_text(markup)

        page.goto(f"{url}runs/run/search?q=needle")
        links = page.locator(".match").evaluate_all("all => all.map(it => [it.querySelector('a').href, it.innerText])")
        assert len(links) == 11
        for link, text in links:
            page.goto(link)
            expect(page.locator(":target")).to_contain_text(text[text.index("needle") :].strip())

        page.goto(f"{url}runs/run/search?q=PIN.[13]?&regex=1&case=1")
        links = page.locator(".match a").evaluate_all("all => all.map(it => it.href)")
        for link, shown in zip(links, [["PIN 1", ""], ["PIN ", "2"], ["PIN\\u00e9", '"}'], ["PIN 3", ""]], strict=True):
            page.goto(link)
            wait_for(lambda shown=shown: page.evaluate(MATCH_IN_VIEW) == shown, f"{shown} to be in view", seconds=10)

        for path in ("?flagged=s", "/search?q=needle&flagged=s"):
            page.goto(f"{url}runs/run{path}")
            expect(page.locator("body")).to_contain_text("it failed on 1 and has not read 2")

        page.goto(f"{url}runs/run/search?q=%5Eline&regex=1")
        expect(page.locator(".match")).to_have_count(100)
        page.get_by_role("link", name="Next").click()
        expect(page.locator("#match-count")).to_have_text("Matching lines 101 to 150")
        assert page.goto(f"{url}runs/run/search?q=(&regex=1").status == 400
        expect(page.locator("#search-problem")).to_contain_text("not a regular expression")

        # The server answers during an endless search, and ends it when its page is left.
        page.evaluate(f"() => void fetch('/runs/run/search?{SLOW_PATTERN}').catch(() => null)")
        wait_for(lambda: any(it.cpu_times().user > 1 for it in dashboard.children()), "the slow search")
        with urllib.request.urlopen(f"{url}runs/run/search?q=needle", timeout=10) as response:
            assert "11 matching lines in 1 rollout" in response.read().decode()
        page.goto(url)
        wait_for(lambda: not dashboard.children(), "the slow search to end", seconds=10)


async def test_a_slow_search_is_stopped_and_keeps_its_matches(tmp_path, monkeypatch):
    from aiohttp import web
    from aiohttp.test_utils import TestClient, TestServer

    from rollstream.cli.dashboard import search_pages
    from rollstream.cli.dashboard.catalog import Catalog

    folder = store(tmp_path / "run", trace_of("a", "aaa", "a" * 60 + "!"))
    monkeypatch.setattr(search_pages, "SEARCH_SECONDS", 1)
    monkeypatch.setattr(search_pages, "WAIT_SECONDS", 0.5)
    app = web.Application()
    app.add_routes(search_pages.SearchPages(Catalog(folder.files, None)).routes())
    async with TestClient(TestServer(app)) as client:
        responses = await asyncio.gather(*(client.get(f"/runs/run/search?{SLOW_PATTERN}") for _ in range(3)))
        pages = sorted([(it.status, await it.text()) for it in responses])
    assert [status for status, _ in pages] == [200, 200, 503]
    assert all(words in pages[0][1] for words in ("<mark>aaa</mark>", "stopped after 1 s"))
