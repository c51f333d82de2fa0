"""The dashboard, in headless Chromium."""

import json
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request

import pytest
from playwright.sync_api import expect

from rollstream.cli.formatting import fixed
from rollstream.pipeline import Run

from ..support import harbor
from ..support.browser import new_page, start_dashboard
from ..support.model import bash_call
from ..support.provider import ApiError, HttpError
from ..support.rollouts import BASH
from ..support.service import A_DOLLAR_A_CALL, asking
from ..support.world import ROOT, wait_for

CRASH = "print('it broke', file=sys.stderr, flush=True); os._exit(3)"
HOSTILE = "<img src=x onerror=alert(1)></div></title><script>alert(2)</script>\"'{{ 7*7 }}\x1b[2J\u202e"
AS_SHOWN = HOSTILE.replace("\x1b", "\\u001b").replace("\u202e", "\\u202e")


@pytest.fixture
def page():
    with new_page() as page:
        yield page


def fetch(url, **options):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, **options)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def listed(page):
    return page.locator("#table td:first-child")


@pytest.mark.slow
def test_the_extracted_answer_and_the_replies_without_one_are_shown(project):
    tasks = [{"prompt": f"say({reply!r})", "answer": 1} for reply in ("It is 1,250", "I give up")]
    project.config(tasks, rewards={"correct": {"fn": "numeric"}})
    project.run("run", "run.toml")
    url = urllib.parse.urljoin(start_dashboard(project), "/runs/run")
    assert "1 with no answer in the reply" in fetch(url)[1]
    for rollout, answer in (("0-0", "1250"), ("1-0", "(none found)")):
        shown = re.search(r"answer for rewards.correct</dt><dd[^>]*>(.*?)<", fetch(f"{url}/rollouts/{rollout}")[1])
        assert shown[1] == answer


@pytest.mark.slow
def test_from_a_folder_alone_to_why_a_rollout_failed_and_what_changed(project, page):
    project.config(["say('ok')", "say('no')", CRASH, "meta({'step': 1}); say('ok')"], rollouts=2)
    project.run("run", "run.toml", code=1)
    figures = json.loads(project.run("report", "runs/run", "--json").stdout)
    project.config(["say('ok')", "say('ok')", CRASH, "say('ok')"], name="next", agent={"timeout": {"rollout": 99}})
    project.run("run", "next.toml", code=1)
    stored = {path: path.stat().st_mtime_ns for path in (project.path / "runs").rglob("*")}

    page.goto(start_dashboard(project))
    expect(page.locator("#runs tr", has_text="8 / 8")).to_contain_text("0.667 ± 0.333")
    page.get_by_role("link", name="run", exact=True).click()
    low, high = figures["reward_interval"]
    assert 0 <= low < 2 / 3 < high <= 1
    expect(page.locator("#mean")).to_contain_text(f"0.667 of 6 scored 95% interval {fixed(low)}")
    expect(page.locator("#mean")).to_contain_text(f"to {fixed(high)}")
    expect(page.locator("#distribution title")).to_have_text(["0: 2", "1: 4"])
    assert sum(int(re.search(r": (\d+)", it)[1]) for it in page.locator("#throughput title").all_text_contents()) == 8
    expect(page.locator("#seats td")).to_have_text(["agent", "acp", "the agent's own", "subprocess"])

    page.locator("#table").get_by_role("link", name="Reward").click()
    expect(page.locator("#table td:nth-child(3)")).to_have_text(["0", "0", "1", "1", "1", "1", "", ""])
    page.locator("#distribution rect").first.click()
    expect(listed(page)).to_have_text([re.compile("^1-")] * 2)
    page.get_by_role("link", name="side by side").first.click()
    expect(page.locator("#choices .reply")).to_have_text(["no", "no"])
    page.get_by_role("link", name="run", exact=True).click()
    page.get_by_label("Text").fill("META(")
    page.get_by_role("button", name="Filter").click()
    expect(listed(page)).to_have_text([re.compile("^3-")] * 2)
    listed(page).first.locator("a").click()
    expect(page.locator(".metadata td")).to_have_text(["Turn 1", "ns", '{"step": 1}'])

    page.go_back()
    page.locator("#causes").get_by_role("link", name="AgentCrashed").click()
    expect(listed(page)).to_have_text([re.compile("^2-")] * 2)
    listed(page).first.locator("a").click()
    expect(page.locator(".problem")).to_contain_text("exited with code 3")
    expect(page.locator(".stderr .code")).to_be_visible()
    assert page.locator("#reward").count() == 0
    assert json.loads(fetch(f"{page.url}/json")[1]) == project.traces()[page.url.rpartition("/")[2]]

    page.get_by_role("link", name="rollstream").click()
    page.get_by_role("link", name="Compare two runs").click()
    page.locator("[name=first]").select_option("run")
    page.locator("[name=second]").select_option("next")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#difference")).to_contain_text("+0.333")
    expect(page.locator("#comparison")).to_contain_text("env.agent.timeout.rollout: 1800")
    page.locator("#changed td:first-child a").click()
    expect(page.locator("#choices .reply")).to_have_text(["no", "no", "ok"])
    expect(page.locator("#difference .text mark").last).to_have_text("ok")
    assert {path: path.stat().st_mtime_ns for path in (project.path / "runs").rglob("*")} == stored


@pytest.mark.slow
def test_a_run_and_its_rollout_are_followed_live_with_no_redis_named(project, page):
    first = "update('agent_thought_chunk', content={'type': 'text', 'text': 'hmm'}); say('so far'); meta(1); "
    first += "update('tool_call', toolCallId='t', title='ls', rawInput={'path': '.'}); "
    project.config([first + project.gated("update('tool_call_update', toolCallId='t', rawOutput='a.txt'); say('ok')")])
    page.goto(start_dashboard(project))
    expect(page.locator("#runs")).to_contain_text("No runs yet")
    run = project.start("run", "run.toml")
    page.get_by_role("link", name="run", exact=True).click()
    page.locator("#running a").click()
    expect(page.locator(".assistant")).to_contain_text(re.compile(r"hmm\s+so far\s+ls.*running.*no result yet", re.S))
    expect(page.locator("h1 .badge")).to_have_text("running")
    page.evaluate("window.sameDocument = true")
    page.get_by_text("The seat's config").click()
    project.open_gate()
    expect(page.locator("#reward")).to_have_text("reward 1")
    expect(page.locator(".tool .result")).to_have_text("a.txt")
    assert page.evaluate("window.sameDocument && document.getElementById('agent-config').open")
    assert run.finish() == 0
    assert not (project.path / "runs/run/.redis").is_symlink()


@pytest.mark.slow
def test_a_fleet_is_watched_through_redis_alone(fleet, page):
    fleet.config(["say('ok')", CRASH, fleet.gated()])
    fleet.run("submit", "run.toml")
    fleet.worker("session")
    url = start_dashboard(fleet, "not-here")
    page.goto(f"{url}runs/run")
    expect(page.locator("#backlog")).to_contain_text("0 session 2 scorer 0 sink")
    expect(page.locator("#notes")).to_contain_text("no scorer worker")
    page.get_by_label("Text").fill("half typed")
    fleet.workers("scorer", "sink")
    expect(page.locator("#workers td:nth-child(2)")).to_have_text(["scorer", "session", "sink"])
    expect(page.locator("#workers td:last-child")).to_have_text(["2", "2", "2"])
    expect(page.locator("#causes")).to_contain_text("AgentCrashed")
    expect(page.get_by_label("Text")).to_have_value("half typed")
    page.locator("#table").get_by_role("link", name="0-0").click()
    expect(page.locator("#reward")).to_have_text("reward 1")

    fleet.redis.client.xtrim("rollstream:run:traces", 0, approximate=False)
    assert "is no longer in Redis" in fetch(page.url)[1]
    assert "2 results are not in these figures" in fetch(f"{start_dashboard(fleet, 'not-here')}runs/run")[1]
    page.goto(url)
    fleet.redis.kill()
    expect(page.locator("#notes")).to_contain_text("Cannot reach Redis")


@pytest.mark.slow
def test_what_agents_and_tasks_say_stays_text_on_every_page(project, page, model):
    def answer(request):
        if request["messages"][-1]["role"] == "tool":
            return HOSTILE
        call = bash_call("cat said.txt")
        return call | {"content": HOSTILE, "reasoning_content": HOSTILE}

    model.answer = answer
    project.write("own.py", "def f(trace):\n    return int(trace.task.data['answer'])")
    row = {"prompt": HOSTILE, "files": {"said.txt": HOSTILE}, HOSTILE: HOSTILE}
    taskset = {"verify": {"command": "cat said.txt"}, "artifacts": ["*.txt"]}
    seat = model.seat | BASH | {"model": HOSTILE[:-5]}
    for name, right in (("run", 0), ("other", 1)):
        tasks = [row | {"id": HOSTILE, "answer": right}, row | {"id": "fails", "answer": HOSTILE[:-5]}]
        project.config(tasks, name, seat, taskset=taskset, rewards={"correct": {"fn": "own.py:f"}})
        project.run("run", f"{name}.toml", code=1)
    folder = (project.path / "runs/other").rename(project.path / "runs/<b>a #1?&%41")
    url = start_dashboard(project)
    waiting, seen = [url, f"{url}compare?first=run&second={urllib.parse.quote(folder.name)}"], set()
    while waiting:
        seen.add(address := waiting.pop())
        assert page.goto(address).status == 200, address
        assert page.locator("main img, main script, main b b").count() == 0
        assert not {"\x1b", "\u202e"} & set(page.content())
        hostile = folder.name if address.endswith("/compare") else "<img src=x onerror=alert(1)>"
        assert hostile in page.locator("main").text_content(), address
        links = page.locator("a[href^='/']").evaluate_all("links => links.map((link) => link.href.split('#')[0])")
        waiting += {link for link in links if not link.endswith("/json")} - seen - set(waiting)
    assert {address.split("/")[5] for address in seen if address.count("/") > 5} == {"tasks", "rollouts"}
    page.goto(next(address for address in seen if re.search("run/rollouts/_img", address)))
    for place in (".user .text", ".thought", ".tool .result", ".verify .code", ".outcome dd"):
        expect(page.locator(place)).to_have_text(AS_SHOWN)


@pytest.mark.slow
def test_branches_and_pictures_are_shown_and_no_address_is_fetched(project, page, model):
    pixel = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (pixel, "http://pictures.invalid/a.png")]
    model.answer = lambda request: "ok" if len(request["messages"][-1]["content"]) == 2 else "a title"
    project.config([f"say(chat({parts!r})); chat('name this')"], agent=model.seat)
    project.run("run", "run.toml")
    page.goto(f"{start_dashboard(project)}runs/run/rollouts/0-0")
    expect(page.locator(".conversation .assistant")).to_contain_text("10 in · 4 out")
    assert page.locator(".picture").evaluate_all("all => all.map((it) => it.naturalWidth)") == [1]
    expect(page.get_by_text("a title")).to_be_hidden()
    page.get_by_text("Branch 1").click()
    expect(page.get_by_text("a title")).to_be_visible()


def test_stored_formats_open_and_a_changing_or_broken_file_is_followed(project):
    for name in ("trace-v3", "trace-v3-seats"):
        shutil.copytree(ROOT / "tests/fixtures" / name, project.path / "runs" / name)
    project.write("runs/broken/traces.jsonl", "{}\n")
    url = start_dashboard(project)
    assert "has traces but no config.json" in fetch(url)[1]
    for name in ("trace-v3", "trace-v3-seats"):
        rollouts = set(re.findall(r'href="/(runs/[^"]*/rollouts/[^"]*)"', fetch(f"{url}runs/{name}")[1]))
        assert {fetch(url + rollout)[0] for rollout in rollouts} == {200}
    assert fetch(url + min(rollouts))[1].count('class="seat"') == 2

    def shown():
        return re.search(r"([\d,]+) rollouts?, page", fetch(f"{url}runs/trace-v3")[1])[1]

    path = project.path / "runs/trace-v3/traces.jsonl"
    first, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(rest) + first[:100])
    assert shown() == str(len(rest))
    path.write_bytes(b"".join(rest) + first)
    assert shown() == str(len(rest) + 1)
    assert fetch(f"{url}runs/trace-v3/rollouts/{json.loads(first)['rollout']['id']}/json")[1] == first.decode()
    many = [
        first.replace(b'"id":"%s"' % json.loads(first)["rollout"]["id"].encode(), b'"id":"%d-0"' % n)
        for n in range(120)
    ]
    path.write_bytes(b"".join(many) + b"not JSON\n")
    wait_for(lambda: shown() == "120")
    status, text = fetch(f"{url}runs/trace-v3?sort=task&page=99&min=x")
    assert (status, "page 3 of 3" in text, "line 121 is not a trace" in text) == (200, True, True)


@pytest.mark.slow
def test_runs_that_a_program_fed_are_compared_by_task_whatever_their_groups_are_called(fleet):
    fleet.workers()
    for name in ("no", "ok"):
        with Run(fleet.config([], name), redis=fleet.redis.url) as run:
            for epoch in range(2):
                run.submit({"id": "one", "prompt": f"say('{name}')", "answer": "ok"}, group=f"{name}{epoch}")
        fleet.finished(name)
    url = start_dashboard(fleet)
    [task] = re.findall(r'href="/(runs/no/tasks/[^"]*)"', fetch(f"{url}compare?first=no&second=ok")[1])
    assert set(re.findall(r"/rollouts/(\w+)-0", fetch(url + task)[1])) == {"no0", "no1", "ok0", "ok1"}


def test_it_only_reads_and_only_for_loopback_names(project):
    url = start_dashboard(project)
    assert fetch(url, headers={"Host": "rebound.example"})[0] == 403
    assert fetch(url, data=b"")[0] == 405
    assert [fetch(url + path)[0] for path in ("runs/..%2F..", "runs/none", "other")] == [404] * 3
    assert "pass another --port" in project.run("dashboard", "--port", url.split(":")[2][:-1], code=2).stderr
    project.commands[0].terminate()
    assert project.commands[0].finish() == 0
    assert not (project.path / "runs").exists()


@pytest.mark.slow
def test_a_timeout_is_counted_apart_and_a_crash_shows_its_last_line(project):
    crash = "print('Traceback', 'frame ' * 99, 'KeyError: 7', sep='\\n', file=sys.stderr); os._exit(1)"
    project.config(["say('ok')", "time.sleep(600)", crash], agent={"timeout": {"rollout": 2}})
    assert "scored on what they left: 1 x agent_timeout" in project.run("run", "run.toml", code=1).stdout
    _, html = fetch(f"{start_dashboard(project)}runs/run")
    assert "1 stopped early at agent_timeout" in html
    assert "the agent exited with code 1: KeyError: 7" in html
    assert project.run("show", "runs/run", "--errors").stdout.count("| KeyError: 7") == 1


@pytest.mark.slow
def test_what_holds_a_run_and_what_it_has_cost_are_shown(service, fleet, page):
    service.fail_after(3, HttpError(ApiError(HOSTILE, 503)))
    tasks, seat = [asking(it, calls=2) for it in range(4)], service.seat(price=A_DOLLAR_A_CALL)
    fleet.config(tasks, agent=seat, limits={"max_cost": 5, "max_live": 1}, gateway={"retries": 1})
    fleet.workers()
    fleet.run("submit", "run.toml")
    page.goto(f"{start_dashboard(fleet)}runs/run")
    expect(page.locator("#notes")).to_contain_text(re.compile("waiting out an outage.*<img src=x"))
    expect(page.locator("h1 .badge")).to_have_text("waiting")
    expect(page.locator("#cost")).to_contain_text("$3.00 of about $8.00")
    fleet.run("pause", "run")
    expect(page.locator("h1 .badge")).to_have_text("paused")
    service.fail_with(None)
    fleet.run("unpause", "run")
    expect(page.locator("h1 .badge")).to_have_text("stopped")
    expect(page.locator("#notes")).to_contain_text("limits.max_cost of $5")
    page.get_by_role("link", name="rollstream").click()
    expect(page.locator("#notes")).to_contain_text("run: The run has stopped")


@pytest.mark.slow
def test_steps_and_their_tests_are_shown_as_text(project, page):
    tests = [{"name": "test_fine", "status": "passed"}, {"name": HOSTILE, "status": "failed", "message": HOSTILE}]
    files = {f"steps/{it}/instruction.md": "do" for it in ("build", "ship")} | {"solution/solve.sh": "exit 1"}
    files["tests/report"] = json.dumps({"results": {"tests": tests}})
    test = "cd /logs/verifier; cp /tests/report ctrf.json; echo 0.5 > reward.txt"
    harbor.task(
        project, "one", test, settings="steps = [{ name = 'build', min_reward = 1 }, { name = 'ship' }]", **files
    )
    harbor.config(project, harness=harbor.ORACLE)
    project.run("run", "run.toml")
    page.goto(urllib.parse.urljoin(start_dashboard(project), "/runs/run"))
    expect(page.get_by_text("In 1, the oracle's solve.sh failed")).to_be_visible()
    listed(page).get_by_text("one-0").click()
    expect(page.locator(".verify")).to_contain_text("No later step ran: reward is 0.5, below 1")
    expect(page.locator(".tests td")).to_have_text(["passed", "test_fine", "", "failed", AS_SHOWN, AS_SHOWN])
