"""Compares rollstream with verifiers and with the floor (`workload/floor.py`), on the same agent, model and tasks."""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from rollstream.workers.presets.pi import Pi
from tests.support.project import Project, read_jsonl
from tests.support.world import ROLLSTREAM, ROOT

from .cost import cost_of
from .rig import AGENT, STREAMING_AGENT, WORKLOAD, configure, model, report, sums

VERIFIERS = ROOT / ".venv-verifiers"


class Sides:
    """The programs being compared. Each method runs all the tasks with one, checks the answers and returns the Cost."""

    def __init__(self, folder, url, agent, count, concurrency, turns=1, chunks=0, preset=None):
        """With `preset`, rollstream runs that in place of the command `agent`."""
        self._project, self._url, self._agent = Project(folder), url, agent
        self._count, self._concurrency = count, concurrency
        self._filler = count * turns * max(0, chunks - 4)
        """How many words of filler the replies must have in all. Each is a chunk, so this shows that none was lost."""
        configure(self._project, sums(count, turns, chunks=chunks), url, agent, preset=preset, concurrency=concurrency)

    def _run(self, argv, **env):
        return cost_of(argv, cwd=self._project.path, env=self._project.env | {"TMPDIR": str(self._project.path)} | env)

    def floor(self, **env):
        argv = [sys.executable, WORKLOAD / "floor.py", "run.jsonl", self._concurrency, *self._agent]
        cost = self._run(argv, OPENAI_BASE_URL=self._url, OPENAI_API_KEY="none", **env)
        assert list(map(int, cost.output.split())) == [self._count, self._filler]
        return cost

    def floor_sharing_a_cache(self):
        return self.floor(NODE_COMPILE_CACHE=str(self._project.path / "node-cache"))

    def rollstream(self):
        cost = self._run([ROLLSTREAM, "run", "run.toml", "--fresh"])
        traces = self._project.traces().values()
        assert [(trace["reward"], trace["rollout"]["attempt"]) for trace in traces] == [(1, 1)] * self._count
        assert sum(turn["reply"].count("word ") for trace in traces for turn in trace["turns"]) == self._filler
        return cost

    def verifiers(self):
        argv = [VERIFIERS / "bin/vf-eval", "verifiers-sums", "-c", self._concurrency, "-m", "adder", "--no-push"]
        argv += ["--env.agent.harness.id", "verifiers-agent", "--env.agent.runtime.type", "subprocess", "--no-rich"]
        argv += ["--client.base-url", self._url, "--client.api-key-var", "DUMMY", "-o", "peer", "--run.name", "sums"]
        cost = self._run(
            [*argv, "--clean"],
            HOME=str(VERIFIERS / "home"),
            PATH=f"{VERIFIERS}/bin:/usr/bin:/bin",
            PYTHONPATH=str(WORKLOAD),
            BENCH_TASKS="run.jsonl",
            BENCH_AGENT=json.dumps(self._agent),
            DUMMY="none",
            PRIME_RUNS_MODE="disabled",
            DO_NOT_TRACK="1",
        )
        traces = [episode["traces"][0] for episode in read_jsonl(self._project.path / "peer/sums/traces.jsonl")]
        assert [trace["rewards"]["correct"]["score"] for trace in traces] == [1] * self._count
        answers = [node["message"]["content"] for trace in traces for node in trace["nodes"] if node.get("sampled")]
        assert sum(answer.count("word ") for answer in answers) == self._filler
        return cost


@contextlib.contextmanager
def sides(count, concurrency, agent=AGENT, **options):
    with tempfile.TemporaryDirectory() as folder, model() as url:
        yield Sides(Path(folder), url, agent, count, concurrency, **options)


def _measure(names, count, concurrency, rounds, **options):
    """Return each side's median CPU seconds per rollout and rollouts per second.

    The sides alternate, so that a change in the machine's load affects them equally.
    """
    with sides(count, concurrency, **options) as run:
        costs = zip(*([getattr(run, name)() for name in names] for _ in range(rounds)), strict=True)
    figures = {}
    for name, its_costs in zip(names, costs, strict=True):
        cpu, rate = [cost.cpu / count for cost in its_costs], [count / cost.seconds for cost in its_costs]
        figures[name] = statistics.median(cpu), statistics.median(rate)
        each = ", ".join(f"{seconds * 1000:.1f}" for seconds in cpu)
        report(f"{name}, {count} rollouts", f"{each} ms of CPU a rollout; {figures[name][1]:.2f} rollouts/s")
    return figures


def _report_against_floor(figures, target):
    ratio = figures["rollstream"][0] / figures["floor"][0]
    report("CPU against the floor", f"{ratio:.2f} x", f"at most {target}", ratio <= target)


def single():
    """Time for one rollout, from the command's start to its exit; the median of 5 runs after a warm-up."""
    with sides(1, 1) as run:
        rounds = [(run.rollstream().seconds, run.verifiers().seconds) for _ in range(6)][1:]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    report("rollstream", f"{ours:.2f} s, and verifiers {theirs:.2f} s", "a quarter of its time", ours <= theirs / 4)


def overhead(rollouts=2000, peer_rollouts=200, rounds=3):
    """CPU cost and throughput with a light agent, 32 rollouts at once."""
    figures = _measure(["floor", "rollstream"], rollouts, 32, rounds)
    _report_against_floor(figures, 1.25)
    if peer_rollouts:
        ratio = figures["rollstream"][1] / _measure(["verifiers"], peer_rollouts, 32, 1)["verifiers"][1]
        report("rate against verifiers", f"{ratio:.1f} x", "at least 20", ratio >= 20)


def streamed(sessions=60, turns=8, chunks=200, rounds=3, peer_rounds=1):
    """CPU cost of long sessions that all run at once, with answers that arrive at 50 chunks a second."""
    shape = {"agent": STREAMING_AGENT, "turns": turns, "chunks": chunks}
    figures = _measure(["floor", "rollstream"], sessions, sessions, rounds, **shape)
    if peer_rounds:
        figures |= _measure(["verifiers"], sessions, sessions, peer_rounds, **shape)
    each = (f"{name} {cpu / turns / chunks * 1e6:.0f}" for name, (cpu, _) in figures.items())
    report("µs of CPU a chunk", ", ".join(each))
    _report_against_floor(figures, 1.2)


def pi(rollouts=24, rounds=3, peer_rounds=1):
    """CPU cost and throughput of the `pi` preset, with its compile cache, against Pi started plainly; 4 at once."""
    assert Pi.packages.compile_caches(), "run `rollstream harness install pi`, which makes the compile cache"
    how = {"agent": [str(WORKLOAD / "pi.sh"), str(Pi.packages.folder)], "preset": "pi"}
    figures = _measure(["floor", "rollstream", "floor_sharing_a_cache"], rollouts, 4, rounds, **how)
    if peer_rounds:
        _measure(["verifiers"], rollouts, 4, peer_rounds, **how)
    _report_against_floor(figures, 1.0)
    ratio = figures["rollstream"][0] / figures["floor_sharing_a_cache"][0]
    report("against a floor whose rollouts all write to one compile cache", f"{ratio:.2f} x")
