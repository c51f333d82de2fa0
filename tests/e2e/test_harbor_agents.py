"""What a Harbor task gives a real agent, and what the trace and the summary then say."""

import json
import re
import sys

import pytest

from ..support.director import Director
from ..support.harbor import BWRAP, ORACLE, config, task
from ..support.redis_server import free_port
from ..support.world import ROOT, STOCK_SERVER, accepts, wait_for

BASH = {"id": "bash"}
REWARD = "/logs/verifier/reward.txt"


def stepped(project, name, instructions, settings=None, **files):
    """A step scores 1 if the file `done` is there. `settings` has lines of TOML by the step's index."""
    tables = [f"[[steps]]\nname = 's{it}'\n{(settings or {}).get(it, '')}\n" for it in range(len(instructions))]
    files |= {f"steps/s{it}/instruction.md": text for it, text in enumerate(instructions)}
    task(project, name, f"rm done && echo 1 > {REWARD} || echo 0 > {REWARD}", settings="".join(tables), **files)


def outcomes(trace):
    return [(it["stop_condition"], it["verify"]["verdict"]["reward"]) for it in trace["info"]["steps"]]


def test_each_step_has_a_new_agent_and_its_own_time_and_all_share_the_budgets(project, model):
    Director(model)
    done = "[[sh:touch done]]"
    stepped(project, "slow", ["[[sh:sleep 600]]", done], {0: "agent.timeout_sec = 2"})
    stepped(project, "spent", [done] * 4)
    config(project, harness=BASH, env={"agent": model.seat | {"max_turns": 4}})
    project.run("run", "run.toml")
    slow, spent = project.traces()["slow-0"], project.traces()["spent-0"]
    assert (slow["reward"], outcomes(slow)) == (0.5, [("agent_timeout", 0), ("agent_completed", 1)])
    assert (slow["stop_condition"], slow["is_timeout"]) == ("agent_timeout", True)
    assert (spent["reward"], outcomes(spent)) == (0.5, [("agent_completed", 1)] * 2 + [("max_turns", 0)] * 2)
    assert {sum(it["role"] == "user" for it in request["messages"]) for request in model.requests} == {1}
    shown = project.run("show", "runs/run", "slow-0").stdout
    assert ('verdict of s0: {"reward": 0.0}' in shown, 'verdict of s1: {"reward": 1.0}' in shown) == (True, True)


def test_a_step_that_cannot_be_judged_is_an_error_unless_the_agents_own_work_stopped_it(project):
    broken = {"steps/s1/workdir/setup.sh": "echo no base; exit 3"}
    stepped(project, "after-failure", ["true", "true"], **broken)
    stepped(project, "after-success", ["touch done", "true"], **broken)
    stepped(project, "no-verdict", ["touch done"] * 3, **{"steps/s1/tests/test.sh": "echo the log"})
    settings = "artifacts = ['/workspace/big']\nverifier.environment_mode = 'separate'"
    task(project, "too-large", instruction="truncate -s 200M big", settings=settings)
    config(project, env={"agent": {"retries": {"max_retries": 0}}})
    project.run("run", "run.toml", code=1)
    traces = project.traces()
    [first] = (gated := traces.pop("after-failure-0"))["info"]["steps"]
    assert (gated["reward"], first["gate"].endswith("s1 exited with code 3:\nno base")) == (0, True)
    assert {name: (it["reward"], it["errors"][-1]["type"]) for name, it in traces.items()} == {
        "after-success-0": (None, "SetupError"),
        "no-verdict-0": (None, "RewardError"),
        "too-large-0": (None, "ArtifactLost"),
    }
    assert "in the step s1, the tests wrote neither" in traces["no-verdict-0"]["errors"][-1]["message"]


def test_a_flow_that_leaves_steps_out_gets_no_score(project):
    stepped(project, "two", ["touch done"] * 2)
    project.write("flow.py", "async def flow(rollout):\n    await (await rollout.open('agent')).turn('touch done')\n")
    config(project, env={"id": "flow.py:flow"})
    project.run("run", "run.toml", code=1)
    assert "seat.next_step()" in project.traces()["two-0"]["errors"][-1]["message"]


def test_the_tests_files_and_results_are_kept_and_the_summary_says_what_did_not_run(project):
    tests = [{"name": "test_a", "status": "passed"}, {"name": "test_b", "status": "failed", "message": "1 != 2"}]
    report = {"tests/report": json.dumps({"results": {"tests": tests}}), "solution/solve.sh": "true"}
    writes = (
        "cd /logs/verifier; cp /tests/report ctrf.json; printf '\\377%s' $KEY > bin; head -c 5000 /dev/zero > large"
    )
    task(project, "report", f"{writes}; echo 0 > {REWARD}", settings="verifier.env.KEY = '${KEY}'", **report)
    task(project, "runner", f"no-such-runner; echo 0 > {REWARD}", **{"solution/solve.sh": "true"})
    task(project, "unbuilt", f"./main; echo 0 > {REWARD}", **{"solution/solve.sh": "echo no compiler; exit 4"})
    task(project, "windows", settings="environment.os = 'windows'")
    taskset = {"forward_env": ["KEY"], "artifact_max_bytes": 1000, "skip_unsupported": True}
    config(project, harness=ORACLE, taskset=taskset)
    said = project.run("run", "run.toml", KEY="a-secret-key").stdout
    assert re.search(r"in 1 scored rollouts the tests may not have started, as in runner-0: .*no-such-runner", said)
    assert "1 scored rollouts the oracle's solve.sh failed, as in unbuilt-0: exit status 4, after: no compiler" in said
    assert "Skipped as unsupported, and not in these figures: 1 task" in said
    verify = project.traces()["report-0"]["info"]["verify"]
    assert (verify["tests"], verify["files"]["bin"]["base64"]) == (tests, "/1tyZWRhY3RlZF0=")  # "\xff[redacted]"
    assert verify["files"]["large"] == {"skipped": "over taskset.artifact_max_bytes"}
    shown = project.run("show", "runs/run", "report-0").stdout
    assert "tests, 1 passed, 1 failed:\n  | passed test_a\n  | failed test_b: 1 != 2" in shown


SSE_SERVER = f"import runpy, sys; runpy.run_path({STOCK_SERVER!r})['server'].run('sse', port=int(sys.argv[1]))"


@pytest.mark.slow
def test_the_bash_agent_gets_a_tasks_skills_and_its_mcp_servers_of_each_transport(project, model, stock_url):
    Director(model)
    project.start("-c", SSE_SERVER, port := free_port(), program=sys.executable)
    wait_for(lambda: accepts(port), "the SSE server")
    servers = {
        "http": f"transport = 'http', url = '{stock_url}', headers.Authorization = 'Bearer ${{KEY:-none}}'",
        "sse": f"url = 'http://127.0.0.1:{port}/sse'",
        "stdio": f"transport = 'stdio', command = 'python3', args = ['{STOCK_SERVER}']",
    }
    skill = {"environment/skills/count/SKILL.md": "---\nname: count\ndescription: >\n  How to\n  count.\n---\nText"}
    for name, keys in servers.items():
        settings = f"[environment]\nskills_dir = 'skills'\nmcp_servers = [{{ name = 'stock', {keys} }}]"
        task(project, name, instruction='[[tool:stock_count_stock {"item": "nuts"}]]', settings=settings, **skill)
    config(project, BWRAP | {"network": True}, BASH | {"mounts": [STOCK_SERVER]}, env={"agent": model.seat})
    project.run("run", "run.toml")
    assert [it["root_reply"] for it in project.traces().values()] == ["Got 97"] * 3
    assert "- /workspace/skills/count/SKILL.md: How to count." in model.requests[0]["messages"][0]["content"]


def test_an_agent_calls_an_mcp_server_that_runs_as_another_service(project, engine, model):
    """The image has no Python, so the service mounts the host's, which `allow_host` must permit."""
    Director(model)
    code = "import runpy; runpy.run_path('/stock.py')['server'].run('streamable-http', host='0.0.0.0', port=8000)"
    mounted = [sys.base_prefix, sys.prefix, "/usr/lib", "/lib", "/lib64"]
    volumes = [f"{it}:{it}:ro" for it in mounted if (ROOT / it).exists()] + [f"{STOCK_SERVER}:/stock.py:ro"]
    stock = {"image": engine.image, "entrypoint": [sys.executable, "-c", code], "volumes": volumes}
    files = {"environment/docker-compose.yaml": json.dumps({"services": {"stock": stock}})}
    settings = "[environment]\nnetwork_mode = 'no-network'\n"
    settings += "mcp_servers = [{ name = 'stock', transport = 'streamable-http', url = 'http://stock:8000/mcp' }]"
    task(project, "one", instruction='[[tool:stock_count_stock {"item": "bolts"}]]', settings=settings, **files)
    config(project, engine.runtime, BASH, env={"agent": model.seat})
    assert "asks for the host's files" in project.run("run", "run.toml", code=2).stderr
    project.run("run", "run.toml", "--taskset.allow_host", '["files"]')
    assert project.traces()["one-0"]["root_reply"] == "Got 412"
