"""`rollstream.workers.run`, and the check of rewards that `Run` shares with it."""

import concurrent.futures
import json
import os
import signal
import sys
import tomllib

import pytest

from rollstream.configs import UsageError, load_config
from rollstream.pipeline import Run
from rollstream.workers import run
from rollstream.workers.runtimes.mounts import hide

from ..support.world import boxes_in, wait_for

OK = "say('ok')"


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.delenv("REDIS_URL", raising=False)
    # `run` adds to this variable, and monkeypatch puts it back.
    monkeypatch.setenv("ROLLSTREAM_HIDE", "")


def test_it_returns_the_report_resumes_and_starts_over(project):
    project.config([project.counting(), project.counting("say('no')"), "os._exit(1)"])
    notes, counts = [], []
    report = run("run.toml", on_note=notes.append, on_progress=counts.append)
    assert report == json.loads(project.run("report", "runs/run", "--json").stdout)
    assert (report["scored"], report["errors"], report["reward"]["mean"]) == (2, 1, 0.5)
    assert "Run run: 3 rollouts." in notes
    assert counts[-1].items() >= {"total": 3, "scored": 2, "errors": 1, "done": True, "mean_reward": 0.5}.items()
    assert (run(load_config("run.toml")), project.launches) == (report, 2)
    assert run("run.toml", fresh=True, overrides={"taskset.limit": "1"})["rollouts"] == 1
    assert (len(project.traces("run.1")), project.launches) == (3, 3)


async def test_it_takes_a_dict_and_works_where_a_loop_is_running_as_in_a_notebook(project, start_redis, monkeypatch):
    monkeypatch.setenv("REDIS_URL", (server := start_redis()).url)
    table = tomllib.loads(project.config([OK]).read_text()) | {"name": "mine"}
    assert run(table, out=project.path / "elsewhere")["reward"]["mean"] == 1
    assert (len(project.traces("mine", "elsewhere")), len(server.entries("mine", "traces"))) == (1, 1)


def test_two_runs_at_once_in_one_process_keep_apart(project):
    configs = [project.config([project.gated()] * count, name) for count, name in enumerate(("one", "two"), 1)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        reports = threads.map(run, configs)
        try:
            wait_for(lambda: project.launches == 3)
        finally:
            project.open_gate()
    assert [(report["run"], report["scored"]) for report in reports] == [("one", 1), ("two", 2)]


@pytest.mark.slow
def test_ctrl_c_saves_finished_work_before_it_reaches_the_caller(project):
    project.config([OK, project.gated()], concurrency=1)
    code = "from rollstream.workers import run\ntry: run('run.toml')\nexcept KeyboardInterrupt: print('caught')"
    python = project.start("-c", code, program=sys.executable)
    wait_for(lambda: project.launches)
    python.send_signal(signal.SIGINT)
    assert (python.finish(), python.output.splitlines()[-1], list(project.traces())) == (0, "caught", ["0-0"])


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_slow_reward(project):
    project.write("r.py", "import pathlib, time\ndef f(trace): pathlib.Path('scoring').touch(); time.sleep(600)")
    project.config([OK, project.gated("pass")], rewards={"slow": {"fn": "r.py:f"}})
    code = "from rollstream.workers.local import run, stages\nstages.FLUSH_SECONDS = 600\nrun.run('run.toml')"
    python = project.start("-c", code, program=sys.executable)
    wait_for(lambda: project.launches and (project.path / "scoring").exists())
    python.send_signal(signal.SIGINT)
    wait_for(lambda: not boxes_in(os.environ["TMPDIR"]), "the agent to be ended")
    assert python.poll() is None
    python.send_signal(signal.SIGINT)
    assert (python.wait(30), project.traces()) == (-signal.SIGINT, {})


@pytest.mark.parametrize("stop", [SystemExit, KeyboardInterrupt, LookupError])
def test_an_exception_from_a_callback_ends_the_run_and_reaches_the_caller(project, stop):
    def on_progress(counts):
        if project.launches:
            raise stop("enough")

    with pytest.raises(stop, match="enough"):
        run(project.config([project.counting("until_cancelled()")]), on_progress=on_progress)
    assert project.traces() == {}


def test_paths_that_threads_hide_at_the_same_time_are_all_hidden(project):
    folders = [project.path / str(number) for number in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(hide, folders))
    assert set(os.environ["ROLLSTREAM_HIDE"].split(os.pathsep)) == set(map(str, folders))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"workers": 0}, "1 or more"), ({"overrides": {"rolouts": "2"}}, "'rollouts'"), ({"redis": "nowhere"}, "URL")],
)
def test_bad_arguments_raise_before_anything_is_written(project, arguments, words):
    with pytest.raises(UsageError, match=words):
        run(project.config([OK]), **arguments)
    assert not (project.path / "runs").exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        pytest.param("def f(trace:", "SyntaxError", marks=pytest.mark.slow),
        ("def g(trace): return 1", "defines no function 'f'"),
        pytest.param("def f(trace, needed): return 1", "missing a required argument", marks=pytest.mark.slow),
    ],
)
def test_a_broken_reward_is_refused_alike_by_run_and_by_a_trainers_run(project, start_redis, source, words):
    server = start_redis()
    project.write("r.py", source)
    config = project.config([OK], rewards={"own": {"fn": "r.py:f"}})
    with pytest.raises(UsageError, match=words) as local:
        run(config)
    with pytest.raises(UsageError) as trainers:
        Run(config, redis=server.url)
    assert (str(trainers.value), server.client.keys()) == (str(local.value), [])


@pytest.mark.slow
def test_a_module_that_only_the_scorers_may_have_stops_run_and_warns_a_trainer(project, start_redis, caplog):
    config = project.config([OK], rewards={"own": {"fn": "only_on_the_scorers:f"}})
    with pytest.raises(UsageError, match="install that module"):
        run(config)
    with Run(config, redis=start_redis().url) as opened:
        assert opened.status()["open"]
    assert "No module named 'only_on_the_scorers'" in caplog.text
