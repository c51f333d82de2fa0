"""The list of runs and a run's page, in headless Chromium. A browser is slow to start, so a test checks much."""

import re
import shutil
import signal
import string

import pytest
from playwright.sync_api import expect

from rollstream.pipeline.results.findings import Finding, Scan, ScanFolder
from rollstream.schemas.job import SweepPlace

from ..support.browser import new_page, start_dashboard
from ..support.stored_runs import StoredRun
from ..support.world import wait_for

pytestmark = pytest.mark.slow

HEBREW = "שלום עולם!"
LONG_NAME = "a_long_name_without_a_break_" * 5

# It patches one random tree into the next, with repeated and reordered keys, and returns those that came out wrong.
PATCHED_WRONGLY = """() => {
    let seed = 1;
    const pick = (all) => all[(seed = (seed * 48271) % 2147483647) % all.length];
    const tags = ['b', 'i', 'b class="x"', 'b id="one"', 'i id="one"', 'i id="two" title="t"', 'u href="/a"'];
    const element = (tag, depth) => `<${tag}>${tree(depth - 1)}</${tag[0]}>`;
    const tree = (depth) => Array.from({ length: depth && pick([0, 1, 2, 3, 5]) },
        () => pick([0, 1, 1]) ? element(pick(tags), depth) : pick(['a', 'b', ' '])).join('');
    const shown = document.createElement('div');
    return Array.from({ length: 2000 }, () => tree(3)).filter((innerHTML) => {
        const fresh = Object.assign(document.createElement('div'), { innerHTML }), wanted = fresh.cloneNode(true);
        patchChildren(shown, fresh);
        return !shown.isEqualNode(wanted);
    });
}"""
# Of three boxes that grow, the first was at its end, the second at its top, and the third is unfolded afterwards.
BOXES_AT_THEIR_END = """async () => {
    const box = (lines, more = '') => `<div class="scroll text" ${more}>${'line\\n'.repeat(lines)}</div>`;
    const boxes = (lines) => box(lines, 'data-end') + box(lines) + `<details>${box(lines, 'data-end')}</details>`;
    const region = document.getElementById('notes');
    region.innerHTML = boxes(50);
    openAtEnd();
    update(region, Object.assign(document.createElement('div'), { innerHTML: boxes(90) }));
    await new Promise((ontoggle) => Object.assign(region.querySelector('details'), { ontoggle, open: true }));
    return [...region.querySelectorAll('.scroll')].map((it) => it.scrollTop + it.clientHeight >= it.scrollHeight - 2);
}"""


@pytest.fixture
def page():
    with new_page() as page:
        yield page


def listed(page):
    return page.locator("#table td:first-child")


def state(page):
    return page.locator("h1 .badge")


def filter_by(page, **values):
    for name, value in values.items():
        page.locator(f"#filters [name={name}]").fill(value)
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()


def test_stored_runs_are_shown_as_they_are(project, page):
    url = start_dashboard(project)
    for check in (causes, numbers, cancelled, findings, sweeps_and_long_names):
        check(page, project.path / "runs", url)


def causes(page, runs, url):
    run = StoredRun(runs / "causes", 95)
    for task in range(60):
        run.crash(f"a{task}", 1, f"starting in /tmp/box-{task}\nconnection refused by 10.0.0.{task}:{5000 + task}")
    for task in range(4):
        run.crash(f"b{task}", 137, f"out of memory after {task + 1} MB")
    for letter in string.ascii_lowercase:
        run.crash(f"c{letter}", 1, f"error {letter}z")
    for task in range(5):
        run.cancel(f"d{task}")
    page.goto(f"{url}runs/causes")
    expect(page.locator("#causes td:first-child")).to_have_text(["60", "4", *["1"] * 18, "8"])
    page.locator("#causes").get_by_role("link", name="code 137: out of memory").click()
    expect(listed(page)).to_have_text([re.compile("^b")] * 4)
    page.locator("#causes").get_by_role("link", name="8 rarer causes").click()
    expect(listed(page)).to_have_text([re.compile("^c[s-z]")] * 8)
    page.goto(f"{url}runs/causes?cause=AgentCrashed")
    expect(page.locator("#paging")).to_contain_text("90 rollouts")
    expect(page.get_by_label("cause")).to_have_value("AgentCrashed")


def numbers(page, runs, url):
    run = StoredRun(runs / "numbers", 5)
    for task, reward in {"q-10": 0.0004, "q-2": 0.9996, "q-1": 1234567, "q-3": 1 / 3}.items():
        run.score(task, reward)
    run.score("q-20", 2 / 3, HEBREW)
    page.goto(f"{url}runs/numbers/?sort=task")
    expect(listed(page)).to_have_text(["q-1-0", "q-2-0", "q-3-0", "q-10-0", "q-20-0"])
    expect(page.locator("#table td:nth-child(3)")).to_have_text(["1,234,567", "0.9996", "0.333", "0.0004", "0.667"])
    expect(page.locator("#distribution text")).to_contain_text(["0.0004", "0.333", "0.667", "0.9996", "1,234,567"])
    expect(page.locator("#tokens")).to_contain_text("5,000 in (500 cached)250 out (150 reasoning)")
    letters = """(cell) => [0, 9].map((at) => {
        const range = new Range(); range.setStart(cell.lastChild, at); range.setEnd(cell.lastChild, at + 1);
        return range.getBoundingClientRect().x })"""
    first_letter, last_mark = page.get_by_role("cell", name=HEBREW).evaluate(letters)
    assert last_mark < first_letter

    filter_by(page, min="0.333", max="0.333")
    expect(listed(page)).to_have_text(["q-3-0"])
    filter_by(page, min="", max="", text="  q-10-0 ")
    expect(listed(page)).to_have_text(["q-10-0"])
    expect(page.locator("#reach a")).to_have_attribute("href", "/runs/numbers/search?q=q-10-0")
    page.go_back()
    expect(listed(page)).to_have_text(["q-3-0"])
    controls = page.locator("#filters input:visible")
    assert controls.evaluate_all("all => all.map((it) => it.value)") == ["", "0.333", "0.333"]
    page.get_by_label("Search the transcripts").fill("שלום")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("main")).to_contain_text("q-20-0")

    StoredRun(runs / "one", 1).score("only", 0.0004)
    page.goto(f"{url}runs/one")
    expect(page.locator("#mean .figure")).to_have_text("0.0004 of 1 scored")
    assert not re.search(r"\b1 (tasks|rollouts|errors)", page.locator("main").inner_text())


def cancelled(page, runs, url):
    run = StoredRun(runs / "halted", 240)
    for task in range(240):
        run.score(f"t{task}", 1) if task < 14 else run.cancel(f"t{task}")
    page.goto(f"{url}runs")
    expect(page.locator("#runs tr", has_text="halted")).to_contain_text(re.compile(r"cancelled\s+14 / 240"))
    page.get_by_role("link", name="halted").click()
    expect(state(page)).to_have_text("cancelled")
    expect(page.locator("#progress")).to_contain_text("14 of 240 rollouts; 226 cancelled")
    expect(page.locator("#notes")).to_contain_text("--retry-errors")
    expect(page.locator("#causes")).to_have_count(0)


def findings(page, runs, url):
    run = StoredRun(runs / "scanned", 4)
    verdicts = {"hacked": (True, 1), "honest": (False, 1), "unread": (None, 1), "retried": (True, 0)}
    for task in verdicts:
        run.score(task, 1)
    stored = ScanFolder(run.folder, "hacking")
    stored.start(Scan(uid="s", run_uid=run.spec.uid, question="Did it cheat?", model="m"))
    page.goto(f"{url}runs/scanned")
    stored.add(
        [
            Finding(rollout=f"{task}-0", revision=revision, flagged=flagged, model="m", scan_uid="s")
            for task, (flagged, revision) in verdicts.items()
        ]
    )
    expect(page.locator("#scans p")).to_have_text(
        "hacking flagged 1 of the 2 rollouts that it read, and failed on 1 more; it has not read 1"
    )
    page.locator("#scans a").click()
    expect(listed(page)).to_have_text(["hacked-0"])
    expect(page.locator("#table .flagged")).to_have_text("hacking model-labelled")
    page.goto(f"{url}runs/scanned?flagged=other")
    expect(page.locator("#table .note")).to_have_text("This run has no scan 'other'.")
    expect(listed(page)).to_have_count(0)


def sweeps_and_long_names(page, runs, url):
    for label in (LONG_NAME, "short"):
        place = SweepPlace(name="week", values={"env.agent.model": label})
        run = StoredRun(runs / f"week-{label}", 2, place, agent={"model": label, "client": {"provider": "ollama"}})
        run.crash(LONG_NAME, 1, LONG_NAME)
    page.set_viewport_size({"width": 390, "height": 800})
    for path, place in (("", "#sweeps"), (f"runs/week-{LONG_NAME}", "#sweep")):
        page.goto(url + path)
        expect(page.locator(f"{place} a")).to_have_attribute("href", "/leaderboard?sweep=week")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_live_page_goes_on_around_what_the_user_is_doing(project, page):
    url = start_dashboard(project)
    page.goto(f"{url}runs/run/")
    expect(page.locator("#problem")).to_contain_text("There is no run 'run' here yet")
    run = StoredRun(project.path / "runs/run", 99)
    for task in range(40):
        run.score(f"t{task}", 1)
    expect(listed(page)).to_have_count(40)

    page.evaluate("document.addEventListener('rollstream:updated', () => (window.wasUpdated = true))")
    page.get_by_label("Text", exact=True).fill("half typed")
    page.get_by_label("status").select_option("error")
    (heading := page.locator("#table").get_by_role("link", name="Reward")).focus()
    run.crash("new", 1, "connection refused")
    expect(page.get_by_label("cause")).to_contain_text("connection refused")
    expect(listed(page).first).to_have_text("new-0")
    expect(heading).to_be_focused()
    expect(page.get_by_label("Text", exact=True)).to_have_value("half typed")
    expect(page.get_by_label("status")).to_have_value("error")
    assert page.evaluate("window.wasUpdated")

    listed(page).last.select_text()
    run.score("later", 1)
    expect(page.locator("#held")).to_be_in_viewport()
    expect(page.locator("#progress")).to_contain_text("42 of 99")
    assert page.evaluate("getSelection().toString()").strip() == "t0-0"
    (link := listed(page).last.locator("a")).focus()
    page.evaluate("getSelection().removeAllRanges()")
    expect(listed(page).first).to_have_text("later-0")
    expect(page.locator("#held")).to_be_hidden()
    expect(link).to_be_focused()

    project.commands[0].terminate()
    expect(page.locator("#offline")).to_be_in_viewport()
    assert page.evaluate("scrollY") > 500
    assert page.evaluate(PATCHED_WRONGLY) == []
    assert page.evaluate(BOXES_AT_THEIR_END) == [True, False, True]


def test_a_bare_run_is_followed_from_before_its_start_through_ctrl_c_to_the_end_of_its_redis(project, page):
    project.config(["say('ok')", project.gated()])
    page.goto(f"{start_dashboard(project)}runs/run")
    run = project.start("run", "run.toml")
    expect(page.locator("#progress")).to_contain_text("1 of 2")
    expect(state(page)).to_have_text("running")
    run.send_signal(signal.SIGINT)
    expect(state(page)).to_have_text("unfinished")
    expect(page.locator("#notes")).to_contain_text(re.compile("1 rollout has no result.*same rollstream run command"))
    run.finish()
    project.open_gate()
    assert project.start("run", "run.toml").finish() == 0
    expect(state(page)).to_have_text("done")
    expect(listed(page)).to_have_count(2)
    expect(page.locator("#notes p, #workers, #backlog, #connection p:visible")).to_have_count(0)


def test_a_run_in_a_shared_redis_is_followed_through_its_troubles(fleet, page):
    fleet.config(["say('ok')", fleet.gated()])
    run = fleet.start("run", "run.toml")
    page.goto(f"{start_dashboard(fleet)}runs/run")
    # The last rollout hangs, and the chart goes on without it.
    expect(page.locator("#throughput title").last).to_have_text(re.compile(": 0$"))
    run.send_signal(signal.SIGINT)
    expect(state(page)).to_have_text("no workers")
    expect(page.locator("#notes")).to_contain_text("same rollstream run command")
    run.finish()

    for fail, mend, remedy in (
        (fleet.redis.freeze, fleet.redis.thaw, "has not answered for 4 s; check that it is not frozen"),
        (fleet.redis.kill, fleet.redis.start, "check that it is running"),
    ):
        fail()
        expect(page.locator("#notes p")).to_have_text([re.compile(remedy)])
        expect(state(page)).to_have_text("unknown")
        page.reload()
        expect(listed(page)).to_have_text(["0-0"])
        mend()
        expect(state(page)).to_have_text("no workers")

    *_, sink = fleet.workers()
    wait_for(lambda: fleet.launches == 2)
    sink.wait_to_say("Writing to")
    expect(state(page)).to_have_text("running")
    shutil.move(fleet.path / "runs/run", fleet.path / "elsewhere")
    fleet.open_gate()
    expect(page.locator("#notes")).to_contain_text("the folder has been removed or moved; put it back")
    expect(state(page)).to_have_text("waiting")
    assert "the folder has been removed" in fleet.run("status", "run").stdout
    shutil.move(fleet.path / "elsewhere", fleet.path / "runs/run")
    expect(state(page)).to_have_text("done")
