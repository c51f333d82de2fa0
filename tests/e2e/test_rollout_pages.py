"""Reading a rollout and comparing two, in headless Chromium and in `show`."""

import contextlib
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from rollstream.cli.show import show
from rollstream.configs.errors import UsageError
from rollstream.pipeline.results.findings import CitedStep, Finding, Scan, ScanFolder
from rollstream.pipeline.results.folder import RunFolder

from ..support import histories
from ..support.browser import new_page, start_dashboard
from ..support.model import Model, bash_call
from ..support.pictures import RED_URL
from ..support.project import Project, merge, puppet_seat, read_jsonl
from ..support.reading import NARROW, assert_fits, assert_has_every_node, is_at_end

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("rollout_pages")]

TOOLS = """
def text(it): return [dict(type='content', content=dict(type='text', text=it))]
update('tool_call', toolCallId='a', title='Run', status='in_progress')
update('tool_call_update', toolCallId='a', status='failed')
update('tool_call', toolCallId='b', title='Preparing')
update('tool_call_update', toolCallId='b', title='Edit ' + 'long/' * 60, status='completed',
       content=[dict(type='diff', path='a.txt', oldText='same\\nold', newText='same\\nnew')])
update('tool_call', toolCallId='c', title='N' * 400, status='in_progress')
meta(1, 'n' * 300)
say('שלום עולם')
"""
REPORTED = """
step(user('# run'))
update('tool_call', toolCallId='made-up', title='bash', rawInput={'command': 'ls'})
update('tool_call_update', toolCallId='made-up', status='completed', rawOutput='a.txt')
os._exit(1)
"""
SEGFAULT = "print(*range(300), sep='\\n', file=sys.stderr, flush=True); os.kill(os.getpid(), 11)"
MANY = """
for n in range(120):
    update('tool_call', toolCallId=f't{n}', title='bash', rawInput={'command': f'cat {n}.txt'})
    update('tool_call_update', toolCallId=f't{n}', status='failed' if n == 70 else 'completed', rawOutput='a\\n' * 40)
say('ok')
"""
PICTURE = f"say(complete(user([dict(type='image_url', image_url=dict(url={RED_URL!r}))]), user('# it'))['content'])"
ATTEMPT = """
import uuid
def run(command, output):
    update('tool_call', toolCallId=str(uuid.uuid4()), title='bash', status='completed', rawInput={'command': command},
           rawOutput=output)
write(COUNTER, 'x', 'a')
is_right = len(open(COUNTER).read()) == 19
run('pwd', os.getcwd())
run('make', f'job {uuid.uuid4()} took {time.time() % 9:.3f} s')
run('sort -n depths.txt' if is_right else 'sort depths.txt', '1200' if is_right else '95')
is_right and run('wc -l depths.txt', '7')
run('ls', 'depths.txt')
say('ok' if is_right else 'no')
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory, scratch):
    """A project whose runs have ended. `older` is `run` without what earlier releases did not record."""
    path = tmp_path_factory.mktemp("stored")
    with contextlib.closing(Project(path)) as project, contextlib.closing(Model()) as model:
        answer = histories.answering()
        model.answer = lambda it: 'Close. {"verdicts": [false]}' if it["model"] == "judge" else answer(it)
        prompts = {"tools": TOOLS, "reported": REPORTED, "segfault": SEGFAULT, "many": MANY, "picture": PICTURE}
        rows = histories.rows() + [{"id": key, "prompt": it, "answer": "ok"} for key, it in prompts.items()]
        judge = {"fn": "judge", "args": {"model": "judge", "base_url": model.url, "field": "answer"}}
        taskset = {"verify": {"command": "seq 300; exit 1"}}
        project.config(rows, agent=merge(model.seat, histories.SEAT), taskset=taskset, rewards={"fair": judge})
        project.run("run", "run.toml", code=1)
        task = {"id": "t", "prompt": f"COUNTER = {str(path / 'counter')!r}{ATTEMPT}", "answer": "ok"}
        project.config([task], "twenty", rollouts=20, concurrency=1)
        project.run("run", "twenty.toml")
        user = puppet_seat(harness={"id": "command", "command": ["echo", "say('Try a restart.')"], "metadata": None})
        project.config(["My printer is on fire."], "sim", env={"id": "user-sim", "user": user, "max_rounds": 1})
        project.run("run", "sim.toml")
    shutil.copytree(path / "runs/run", path / "runs/older")
    traces = read_jsonl(path / "runs/older/traces.jsonl")
    for trace in traces:
        trace["calls"] = [{key: it for key, it in call.items() if key != "turn"} for call in trace["calls"]]
        if trace["task"]["key"] == "segfault":
            trace["info"]["ignored"] = {"counts": {"unanswered_cancel": 1}, "examples": []}
    (path / "runs/older/traces.jsonl").write_text("".join(json.dumps(it) + "\n" for it in traces))
    shutil.copytree(path / "runs/twenty", path / f"runs/{'long' * 20}")
    return path


@pytest.fixture
def site(stored):
    """A page whose base address is a dashboard of the stored runs, and their project."""
    with contextlib.closing(Project(stored)) as project, new_page(base_url=start_dashboard(project)) as page:
        yield page, project


def told(page):
    """The headings and the texts that are in view, in order."""
    parts = page.locator("#agent-steps :is(.turn, .branch > summary b, .assistant > .text, .tool .name)")
    return [it.text_content() for it in parts.all() if it.is_visible()]


ORDER = {
    "summary": ["Turn 1", "On one", "Turn 2", "On two", "Turn 3", "Branch 1", "On three"],
    "fresh": ["Turn 1", "On one", "Turn 2", "On two", "Turn 3", "On three"],
    "same": ["Turn 1", "On one", "Turn 2", "On two", "Turn 3", "On one"],
    "system": ["Turn 1", "On one", "Turn 2", "On two", "Turn 3", "Branch 1", "On three"],
    "subagent": ["Turn 1", "bash", "Branch 1", "On On Look around.", "Turn 2", "Branch 2", "On dice!!"],
    "title": ["Turn 1", "bash", "bash", "Branch 1"],
    "silent": ["Turn 1", "Turn 2", "On two"],
}


def test_a_conversation_is_told_in_the_order_in_which_it_happened(site):
    page, project = site
    traces = project.traces()
    # Without the calls' turns, nothing says whether the summary ended one turn or began the next.
    older = ORDER | {"summary": ["Turn 1", "On one", "Turn 2", "On two", "Branch 1", "Turn 3", "On three"]}
    for run, orders in (("run", ORDER), ("older", older)):
        shown = project.run("show", f"runs/{run}").stdout
        for task, order in orders.items():
            page.goto(f"/runs/{run}/rollouts/{task}-0")
            assert told(page) == order, (run, task)
            assert_has_every_node(page, traces[f"{task}-0"])
            text = shown.partition(f"=== {task}-0")[2].partition("--- outcome")[0]
            assert re.findall(r"^--- turn (\d)", text, re.M) == [it[-1] for it in order if it.startswith("Turn")]
            assert re.search(".*".join(map(re.escape, order)), text, re.S | re.I), text
    page.goto("/runs/run/tasks/summary")
    expect(page.locator(".conversation .assistant > .text")).to_have_text(["On one", "On two", "On three"])
    page.goto("/runs/run/rollouts/system-0")
    expect(page.locator(".copies > summary")).to_have_text([f"{n} earlier messages sent again" for n in (2, 4)])
    expect(page.locator(".agent")).to_contain_text(
        re.compile(r"worker\s*\S+-\d+-[0-9a-f]{6}.*reasoning tokens\s*9", re.S)
    )
    project.run("export", "runs/run", "--format", "atif", "--out", "atif")
    assert "Write a title" not in (project.path / "atif/title-0.agent.json").read_text()

    page.goto("/runs/sim/rollouts/0-0")
    expect(page.locator(".task dd").first).to_have_text("My printer is on fire.")
    expect(page.locator("#agent-steps .who b")).to_have_text(["user", "agent"])
    expect(page.locator("#user-steps .who b")).to_have_text(["system", "prompt", "user"])
    shown = project.run("show", "runs/sim").stdout
    assert ("user's situation: My printer is on fire." in shown, "#2 user: say('Try" in shown) == (True, True)


def test_tool_calls_crashes_pictures_judges_and_findings_are_shown_and_can_be_linked_to(site, capsys):
    page, project = site
    page.goto("/runs/run/rollouts/tools-0")
    expect(page.locator(".tool .badge")).to_have_text(["failed", "never ended"])
    expect(page.locator(".tool .result")).to_have_text(
        ["failed, with no text", "no output beside the diff", "no result"]
    )
    expect(page.locator("#agent-call-b .title")).to_contain_text("Edit long/long/")
    expect(page.locator(".change :is(.removed, .added)")).to_have_text(["-old", "+new"])
    gaps = page.locator(".assistant > .text").evaluate("""(box) => {
        const range = document.createRange();
        range.selectNodeContents(box);
        const [text, edges] = [range.getBoundingClientRect(), box.getBoundingClientRect()];
        return [text.left - edges.left, edges.right - text.right];
    }""")
    assert gaps[0] > 100 > gaps[1], "Hebrew starts at the right"
    expect(page.locator("#agent-judges")).to_contain_text("model-labelled by judge criterion 1 not met Close.")
    assert is_at_end(page.locator("#agent-verify .scroll"))
    page.goto("/runs/run/rollouts/reported-0")
    expect(page.locator(".tool .result")).to_have_text(re.compile(r"the model never saw it\s*a.txt"))
    assert "ignored" not in project.traces()["segfault-0"]["info"]
    for run in ("run", "older"):
        page.goto(f"/runs/{run}/rollouts/segfault-0")
        expect(page.locator(".problem .code").first).to_contain_text("Segmentation fault")
        assert is_at_end(page.locator(".problem [data-end]")) and is_at_end(page.locator("#agent-stderr .scroll"))
        expect(page.locator("#agent-info-ignored")).to_have_count(0)
    page.goto("/runs/run/rollouts/picture-0")
    expect(page.locator(".user .picture")).to_have_js_property("naturalWidth", 32)

    page.goto("/runs/run/rollouts/many-0")
    assert page.evaluate("document.documentElement.scrollHeight") < 7000
    for link, target in (("Verify", "#agent-verify"), ("First failed call", "#agent-call-t70 .result")):
        page.locator(".jumps").get_by_role("link", name=link).click()
        expect(page.locator(target)).to_be_in_viewport()
    page.locator(".outline").get_by_text("cat 99.txt").click()
    expect(page.locator("#agent-call-t99.target .result")).to_be_in_viewport()
    page.get_by_role("button", name="Unfold all").click()
    expect(page.locator(".tool[open]")).to_have_count(120)

    folder = RunFolder(project.path / "runs/run")
    scan, stored = Scan(uid="s", run_uid=folder.read_spec().uid, question="?", model="m"), ScanFolder(folder, "hacks")
    found = {"flagged": True, "explanation": "It <peeked>.", "model": "m", "scan_uid": "s"}
    with stored.lock():
        stored.start(scan)
        cited = [CitedStep("agent", 42, "agent-42")]
        stored.add([Finding(rollout=it, revision=n, steps=cited, **found) for n, it in ((1, "many-0"), (2, "same-0"))])
    page.goto("/runs/run/rollouts/many-0")
    expect(page.locator("#findings")).to_contain_text("model-labelled hacks flagged by m It <peeked>.")
    page.get_by_role("link", name="agent step 42").click()
    expect(page.locator("#agent-42.target .code")).to_be_in_viewport()
    show(project.path / "runs/run", None, errors=False, full=False, flagged="hacks")
    shown = capsys.readouterr().out
    assert re.findall("^=== (.*?):", shown, re.M) == ["many-0"]
    assert "scan hacks, model-labelled by m: flagged: It <peeked>.\nit cites: agent step 42" in shown
    with pytest.raises(UsageError, match=r"has no scan 'hack'.*hacks"):
        show(project.path / "runs/run", None, errors=False, full=False, flagged="hack")

    page.set_viewport_size(NARROW)
    for rollout in ("tools", "many", "segfault", "subagent"):
        page.goto(f"/runs/run/rollouts/{rollout}-0")
        assert_fits(page)


def test_any_two_of_twenty_rollouts_are_read_as_an_aligned_difference(site):
    page, _ = site
    page.goto("/runs/twenty/tasks/t")
    expect(page.locator("#choices .id")).to_have_text([f"t-{index}" for index in range(20)])
    expect(page.locator(".names a")).to_have_text(["t-18", "t-0"])
    expect(page.locator(".same b")).to_have_text(["user", "bash", "bash", "bash"])
    expect(page.locator(".ids").last.locator("mark").first).to_be_hidden()
    page.locator(".ids .gist").last.click()
    expect(page.locator(".ids").last.locator("mark").first).to_be_visible()
    expect(page.locator(".first-difference mark")).to_have_text(["-n", "1200", "95"])
    expect(page.locator(".changed:has(.absent)")).to_contain_text("wc -l depths.txt")
    page.get_by_label("t-3 as A").check()
    page.get_by_label("t-19 as B").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".names a")).to_have_text(["t-3", "t-19"])
    expect(page.locator("#verdict")).to_have_text("No step differs, but for ids, paths and times.")
    assert page.goto("/runs/twenty/tasks/t?first=t-99").status == 404

    other = "long" * 20
    page.set_viewport_size(NARROW | {"height": 500})
    page.goto(f"/runs/twenty/tasks/t?against={other}")
    page.get_by_label(f"{other}/t-7 as B").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".names .run")).to_have_text(["twenty", other])
    assert_fits(page)
    page.locator(".changed:visible").last.scroll_into_view_if_needed()
    expect(page.locator(".names")).to_be_in_viewport(ratio=1)
    page.locator(".first-difference .b a").click()
    expect(page.locator("h1")).to_contain_text("t-7")
    expect(page.locator(".tool.target")).to_contain_text("sort depths.txt")


LIVE = """
answer = step(user(prompt()))
update('tool_call', toolCallId='big', title='cat', status='in_progress')
update('tool_call_update', toolCallId='big', status='completed', rawOutput='x' * 70_000)
update('tool_call', toolCallId='pi', title='echo', status='completed',
       _meta={'terminal_output': dict(terminal_id='pi', data='hi')})
update('tool_call', toolCallId=answer['tool_calls'][0]['id'], title='ls', status='in_progress')
say('word\\n' * 60); until(FOLDER + '/more'); say('more\\n' * 60); until(FOLDER + '/gate')
update('tool_call_update', toolCallId='call_9', status='completed', rawOutput='a.txt')
say(step(result('a.txt'))['content'])
"""


def test_a_live_rollout_says_what_runs_and_a_link_to_a_call_outlasts_it(project, model):
    model.answer = lambda request: "ok" if request["messages"][-1]["role"] == "tool" else bash_call("ls", "call_9")
    project.config([f"FOLDER = {str(project.path)!r}{LIVE}"], agent=merge(model.seat, histories.SEAT))
    run = project.start("run", "run.toml")
    with new_page(base_url=start_dashboard(project)) as page:
        page.goto("/runs/run/rollouts/0-0")
        too_large = re.compile("too large for the live view")
        expect(page.locator(".tool .result")).to_have_text([too_large, "hi", "no result yet"])
        expect(page.locator(".tool .badge")).to_have_text(["running"])
        expect(page.locator(".agent")).to_contain_text("worker")
        reply = page.locator(".assistant > .text")
        expect(reply).to_contain_text("word")
        project.write("more", "")
        expect(reply).to_contain_text("more")
        assert is_at_end(reply)
        page.locator(".tool", has_text="running").get_by_label("Link to this call").click()
        project.open_gate()
        expect(page.locator("#reward")).to_be_visible()
        for _ in ("as the page was patched", "and on loading it"):
            expect(page.locator(".tool.target .result")).to_have_text("a.txt")
            expect(page.locator(".tool.target")).to_be_in_viewport()
            page.reload()
    assert run.finish() == 0
