"""Sweeps, under `run`, `submit` and Python."""

import json
import shutil
import signal
from collections import Counter

import pytest
from playwright.sync_api import expect

from rollstream.workers import run

from ..support.browser import new_page, start_dashboard
from ..support.project import read_jsonl
from ..support.service import A_DOLLAR_A_CALL, OVERLOADED, Service, asking
from ..support.week import Week
from ..support.world import wait_for


def stored(project):
    folders = sorted(project.path.glob("runs/*/config.json"))
    return {it.parent.name: read_jsonl(it.with_name("traces.jsonl")) for it in folders if "." not in it.parent.name}


@pytest.mark.slow
def test_a_week_is_interrupted_resumed_with_another_model_and_ends_in_a_page(project):
    with Week(project, tasks=8) as week:
        week.write("small", "large")
        listed = project.run("run", "week.toml", "--dry-run")
        assert "week-chat-words-large" in listed.stderr
        assert (len(json.loads(listed.stdout)["runs"]), (project.path / "runs").exists()) == (8, False)

        week.answers_left = 30
        command = project.start("run", "week.toml")
        wait_for(lambda: week.answers_left <= -6, "every session to be held")
        status = json.loads(project.run("status", "week", "--json").stdout)
        assert (status["total"], status["running"], status["done"], len(status["runs"])) == (64, 6, False, 8)
        begun = [it["total"] - it["backlog"]["session"] for it in status["runs"]]
        assert max(begun) - min(begun) <= 1
        command.send_signal(signal.SIGINT)
        assert command.finish() == 130
        assert sum(map(len, stored(project).values())) == 30
        assert "Unfinished" in project.run("report", "runs/week").stdout

        week.release()
        week.write("small", "medium", "large")
        week.asked.clear()
        result = project.run("run", "week.toml", code=1)
        assert "Sweep week: 12 runs, 96 rollouts; reusing 30 results." in result.stderr
        assert len(week.asked) == len(set(week.asked)) == 66
        assert [provider.refusals for provider in week.providers.values()] == [[], [], []]
    assert {len({trace["rollout"]["id"] for trace in traces}) for traces in stored(project).values()} == {8}

    board = json.loads(project.run("report", "runs/week", "--json", "--html", "week.html").stdout)
    assert [(it["name"], len(it["runs"])) for it in board["task_sets"]] == [("sums.jsonl", 6), ("words.jsonl", 6)]
    for task_set in (board["runs"][:6], board["runs"][6:]):
        means = [it["reward"]["mean"] for it in task_set]
        assert means == sorted(means, reverse=True)
        assert task_set[-1]["values"]["models"] == "small"
    assert (len(board["comparisons"]), sum(it["errors"] for it in board["runs"])) == (30, 1)
    assert "bash-sums-small: 1 x ProviderRejected" in result.stdout

    url = start_dashboard(project)
    with new_page(viewport={"width": 390, "height": 800}) as page:
        page.goto(url)
        page.locator("#sweeps a").click()
        expect(page.locator(".ranking td.name")).to_have_text([it["name"][5:] for it in board["runs"]])
        expect(page.locator(".scatter .point")).to_have_count(12)
        expect(page.locator("#failures")).to_contain_text("<b>policy</b>")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        live = page.locator(".task-set").all_text_contents()
        page.locator(".matrix .no-score a").click()
        expect(page.locator("h1")).to_contain_text("sum-1")

        page.goto(f"{url}compare")
        page.locator("[name=first]").select_option("week-bash-sums-large")
        page.locator("[name=second]").select_option("week-bash-sums-small")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("#verdict")).to_contain_text("With only 7 tasks")
        expect(page.locator(".lost")).to_contain_text("Lost to errors in week-bash-sums-small: 1 task")
        expect(page.locator(".lost td:first-child a")).to_have_text(["sum-1"])

    with new_page(viewport={"width": 390, "height": 800}, offline=True, java_script_enabled=False) as page:
        page.goto((project.path / "week.html").as_uri())
        assert page.locator(".task-set").all_text_contents() == live
        page.locator("#failures .cause a").click()
        expect(page.locator(":target")).to_contain_text("<b>policy</b>")
        expect(page.locator(":target .code", has_text="echo $((1 + 100))")).to_be_visible()


@pytest.mark.slow
def test_the_runs_share_the_cap_also_with_one_that_was_taken_out(project, service):
    project.env |= service.env
    agent, tasks = service.seat(price=A_DOLLAR_A_CALL), [asking(number) for number in range(4)]

    def sweep(turns, cap, *more, code):
        limits = {"max_cost": cap, "max_live": 1}
        config = project.config(tasks, agent=agent, limits=limits, sweep={"env.agent.max_turns": turns})
        return project.run("run", config, *more, code=code)

    assert "The sweep has spent its limits.max_cost of $4" in sweep([5, 6, 7], 4, code=1).stderr
    assert (len(service.answered()), service.most_in_flight) == (4, 1)
    assert sorted(map(len, stored(project).values())) == [1, 1, 2]
    shutil.copytree(project.path / "runs/run-max_turns-5", project.path / "runs/run-max_turns-5-copy")
    project.write("runs/run-notes/config.json", "notes")
    sweep([6, 7], 5, code=1)
    assert len(service.answered()) == 5
    for name in ("run-max_turns-5-copy", "run-notes"):
        shutil.rmtree(project.path / "runs" / name)
    sweep([6], 5, "--fresh", code=0)
    assert (len(service.answered()), list(stored(project))) == (9, ["run-max_turns-6"])


def test_broken_runs_do_not_stop_the_others(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.delenv("REDIS_URL", raising=False)
    commands = {"fine": ["echo", "ok"], "crashes": ["false"], "missing": ["/no/such/agent"]}
    harnesses = [{"id": "command", "command": command, "label": label} for label, command in commands.items()]
    keyless = {"id": "command", "command": ["true"], "forward_env": ["UNSET_KEY"]}
    config = project.config(["a", "b"], sweep={"env.agent.harness": [*harnesses, keyless]})
    board = run(config)
    assert [(it["name"], it["scored"]) for it in board["runs"]][:2] == [("run-fine", 2), ("run-crashes", 0)]
    assert "UNSET_KEY" in board.pop("not_run")["run-true"]
    assert board == json.loads(project.run("report", "runs/run", "--json").stdout)


def test_a_refused_resume_changes_no_run_and_no_value_takes_anothers_results(project):
    def sweep(*values, name="run", code=2, **changes):
        config = project.config(["a"], sweep={"env.agent.harness": list(values)}, **changes)
        return project.run("run", config, "--name", name, *["--fresh"] * (name != "run"), code=code).stderr

    right, wrong = ({"id": "command", "command": ["echo", reply]} for reply in ("ok", "no"))
    sweep(right, wrong | {"label": "echo-b"}, code=0)
    before = {path: path.read_bytes() for path in project.path.glob("runs/*/*.json*")}
    assert "cannot resume" in sweep(right, right | {"label": "echo-b", "env": {"A": "b"}}, rollouts=3)
    assert "run-echo-b would now be named run-echo" in sweep(wrong)
    assert "the sweep run already has a run named run-echo-b" in sweep(wrong | {"label": "b"}, name="run-echo")
    assert {path: path.read_bytes() for path in project.path.glob("runs/*/*.json*")} == before


@pytest.mark.slow
@pytest.mark.parametrize("answers", [0, 1], ids=["it never answered", "an outage"])
def test_a_run_whose_endpoint_is_down_does_not_hold_the_others_sessions(project, service, answers):
    with Service() as down:
        down.fail_after(answers, OVERLOADED)
        project.env |= service.env | {"DOWN_KEY": down.provider.key}
        clients = [down.client(api_key_var="DOWN_KEY", label="down"), service.client(label="up")]
        tasks, gateway = [asking(number) for number in range(40)], {"retries": 2}
        config = project.config(
            tasks, agent=service.seat(), concurrency=4, gateway=gateway, sweep={"env.agent.client": clients}
        )
        command = project.start("run", config)
        wait_for(lambda: len(stored(project).get("run-up", ())) == 40, "the healthy run to finish")
        assert len(down.refused()) < 40
        down.fault = lambda text: None
        assert (command.finish(), project.summary("run-down")["scored"]) == (0, 40)


@pytest.mark.slow
def test_a_fleet_takes_a_sweep_by_its_name(fleet):
    config = fleet.config([fleet.gated()] * 3, limits={"max_live": 2}, sweep={"env.agent.max_turns": [5, 6]})
    assert "2 runs, 6 rollouts; added 6" in fleet.run("submit", config).stdout
    fleet.workers()
    wait_for(lambda: fleet.launches == 2)
    assert [it["running"] for it in fleet.status()["runs"]] == [1, 1]
    fleet.run("cancel", "run")
    names = ["run-max_turns-5", "run-max_turns-6"]
    assert Counter(trace["stop_condition"] for it in names for trace in fleet.finished(it).values()) == {"cancelled": 6}
    assert "is a sweep" in fleet.run("tail", "run", code=2).stderr
    assert "in all" in fleet.run("status", "run").stdout

    def expiring():
        return [fleet.redis.client.ttl(f"rollstream:{name}:run") > 0 for name in names]

    wait_for(lambda: all(expiring()))
    fleet.run("retry", names[0])
    assert expiring() == [False, False]
    fleet.open_gate()
    fleet.finished(names[0])
    assert fleet.run("retry", "run").stdout.count("Retrying 3") == 1
    added = ["--sweep.env.agent.max_turns", "[5, 6, 7]", "--wait"]
    assert "added 3" in fleet.run("submit", config, *added).stdout
    assert (fleet.status()["scored"], fleet.status()["done"]) == (9, True)
    wait_for(lambda: all(expiring()))
    fleet.run("forget", "run")
    assert fleet.redis.client.keys("rollstream:run*") + fleet.redis.client.keys("rollstream:.sweep*") == []
    assert "added 0, reusing 9" in fleet.run("submit", config, *added, "--resume", "runs/run").stdout


def test_a_new_cap_holds_for_a_removed_run_and_a_cancelled_run_sets_no_pace(fleet, service):
    def submit(turns, cap):
        agent, sweep = service.seat(price=A_DOLLAR_A_CALL), {"env.agent.max_turns": turns}
        config = fleet.config(["a"] * 20, agent=agent, limits={"max_cost": cap}, sweep=sweep)
        return fleet.run("submit", config).stderr

    submit([4, 5, 6], 10)
    fleet.run("cancel", "run-max_turns-4")
    fleet.redis.client.hset("rollstream:.sweep:run", mapping={"run-gone": 2, ".usd": 2})
    assert "unfinished run-max_turns-4, run-max_turns-5;" in submit([6, 7], 3)
    assert fleet.redis.client.llen("rq:queue:rollouts") == 3
    submit([6], 1)
    assert "The sweep has spent its limits.max_cost of $1" in fleet.status("run-max_turns-5")["stopped_because"]


def test_a_run_that_is_added_later_gets_more_turns(fleet):
    config = fleet.config([fleet.gated()] * 10, sweep={"env.agent.max_turns": [5]})
    fleet.run("submit", config)
    fleet.worker("session", "--concurrency", 3)
    wait_for(lambda: fleet.launches == 3)
    fleet.run("submit", config, "--sweep.env.agent.max_turns", "[5, 6]")
    assert [fleet.redis.client.scard(f"rollstream:run-max_turns-{turns}:admitted") for turns in (5, 6)] == [1, 3]
