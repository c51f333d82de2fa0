"""The verify command, in whole runs."""

import json
import sys

import pytest

from rollstream.configs.loading import EXAMPLES

from ..support.evidence import verify
from ..support.model import bash_call
from ..support.project import read_jsonl
from ..support.world import program, shared


def test_work_is_judged_after_a_timeout_and_a_verify_timeout_is_not_a_score(project):
    tasks = ["write('a', 'exit 0'); time.sleep(600)", "write('a', 'exit 1')", "write('a', 'sleep 600')"]
    timeouts = {"timeout": {"rollout": 2, "finalize": 2}}
    project.config(tasks, agent=timeouts, taskset=verify("sh a"), rewards={"correct": {"fn": "verify"}})
    project.run("run", "run.toml", code=1)
    looped, wrong, hung = (project.traces()[f"{task}-0"] for task in range(3))
    assert (looped["reward"], looped["is_timeout"], looped["stop_condition"]) == (1, True, "agent_timeout")
    assert (wrong["reward"], hung["reward"], hung["info"]["verify"]["timed_out"]) == (0, None, True)


def run_humaneval(project, model, data, body):
    """The shipped config, with the bash agent appending a body to solution.py."""
    program("bwrap")
    problems = read_jsonl(data)

    def answer(request):
        if request["messages"][-1]["role"] == "tool":
            return "Done."
        [problem] = [row for row in problems if request["messages"][-1]["content"].endswith("\n\n" + row["prompt"])]
        return bash_call(f"cat >> solution.py <<'END_OF_BODY'\n{body or problem['canonical_solution']}\nEND_OF_BODY")

    model.answer = answer
    # The interpreter's own folder goes first, since a version manager's `python3` is slow to start.
    path = f"{sys.base_prefix}/bin:{project.env['PATH']}"
    overrides = ["--taskset.path", data, "--env.agent.client.base_url", model.url, "--concurrency", 8]
    project.run("run", "humaneval", *overrides, PATH=path)
    return [trace["reward"] for trace in project.traces("humaneval").values()]


@pytest.mark.data
@pytest.mark.parametrize(("body", "reward"), [(None, 1), ("    pass", 0)], ids=["canonical", "pass"])
def test_all_of_humaneval(project, model, body, reward):
    assert run_humaneval(project, model, shared("data/humaneval/HumanEval.jsonl"), body) == [reward] * 164


@pytest.mark.parametrize(("body", "reward"), [(None, 1), ("    import os; os._exit(0)", 0)], ids=["canonical", "exit"])
@pytest.mark.slow
def test_the_humaneval_example_on_its_sample(project, model, body, reward):
    assert run_humaneval(project, model, EXAMPLES / "humaneval-sample.jsonl", body) == [reward] * 2
    assert "def check" not in json.dumps(model.requests)
    assert all(
        "def " in trace["info"]["artifacts"]["solution.py"]["text"] for trace in project.traces("humaneval").values()
    )
