"""The manual's commands and snippets run, where they need no outside service."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from .support.world import ROOT, program

# Installs, endpoints and images; and honcho with a Redis on its public port, which test_fleet.py covers.
OUTSIDE = re.compile(r"^make |pip install|harness install|podman|honcho", re.M)
RUN_ELSEWHERE = ("from rollstream.pipeline import Run", "xreadgroup")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def run_commands(project, page):
    """In one shell, as a reader would. Each must succeed, unless its comment says that it exits with 1."""
    lines = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"]
    for block in (block for block in blocks(page, "sh") if not OUTSIDE.search(block)):
        block = re.sub(r"(rollstream dashboard[^&]*?)(--port \d+ )?&", r"\1--port 0 &", block)
        block = block.replace("redis-cli", 'redis-cli -s "${REDIS_URL#unix://}"')
        lines.append(re.sub(r"^(.*?) +#.*exits with 1.*", r"\1 && exit 9 || test $? = 1", block, flags=re.M))
    assert len(lines) > 2
    path = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    shell = project.start("-c", "\n".join(lines), program="bash", PATH=path)
    assert shell.finish() == 0, shell.output
    return shell.output


@pytest.mark.slow
def test_the_readme_takes_a_newcomer_from_a_csv_to_a_fleet(project):
    program("redis-server")
    project.write("tasks.csv", *blocks("README.md", "csv"))
    for text in blocks("README.md", "python") + blocks("README.md", "toml"):
        project.write(re.match(r"# ([\w.]+)", text)[1], text)
    output = run_commands(project, "README.md")
    assert [trace["reward"] for _, trace in sorted(project.traces("eval").items())] == [1, 0, None]
    assert "  | ZeroDivisionError" in output
    assert "1 tasks got better" in output
    assert project.summary("fleet")["scored"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("page", ["commands", "dashboard", "reports", "rewards", "runtimes", "traces"])
def test_a_pages_commands_run(fleet, page):
    fleet.run("run", "demo")
    shutil.copytree(fleet.path / "runs/demo", fleet.path / "runs/other")
    fleet.write("new.toml", '[rewards.said]\nfn = "contains"')
    assert run_commands(fleet, f"docs/{page}.md")


@pytest.mark.parametrize(
    ("page", "printed"),
    {"training": "1.0\n", "episodes": "['agent']", "traces": " scored ", "runtimes": "", "architecture": ""}.items(),
)
@pytest.mark.slow
def test_a_pages_snippets_run(project, page, printed):
    snippets = [code for code in blocks(f"docs/{page}.md", "python") if not any(it in code for it in RUN_ELSEWHERE)]
    shutil.copytree(ROOT / "tests/fixtures/trace-v3", project.path / "runs/demo")
    python = project.start("-c", "\n".join(snippets), program=sys.executable)
    assert (python.finish(), bool(snippets), printed in python.output) == (0, True, True), python.output


def test_the_smallest_acp_agent_answers(project):
    project.write("echo_agent.py", blocks("docs/agents.md", "python")[0])
    project.config(["ok"], agent={"harness": {"command": [sys.executable, "{config_dir}/echo_agent.py"]}})
    project.run("run", "run.toml")
    assert project.traces()["0-0"]["reward"] == 1
    assert "Nothing is left to run" in project.run("run", "run.toml").stderr
