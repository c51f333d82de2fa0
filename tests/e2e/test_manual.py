"""The manual's commands and snippets run, where they need no outside service."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from ..support.world import PATIENCE, ROOT, program

# Blocks that need an install, an endpoint or an image are skipped. So is honcho, which test_fleet.py covers.
OUTSIDE = re.compile(r"^make |pip install|harness install|podman|honcho", re.M)
# The last four need an engine, a store, an inference server or a trainer. Other tests run them.
NOT_RUN_HERE = {"benchmarks", "deploying", "object-stores", "samples", "trainers"}
RUN_ELSEWHERE = ("from rollstream.pipeline import Run", "xreadgroup")


def opening_of(page):
    return (ROOT / page).read_text().partition("\n## ")[0]


def blocks(page, language):
    """Those of the README, or those after a page's opening."""
    text = (ROOT / page).read_text().removeprefix("" if page == "README.md" else opening_of(page))
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def run_script(project, scripts):
    """In one shell, as a reader would. Each command must succeed, unless its comment says that it exits with 1."""
    lines = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"]
    for block in (block for block in scripts if not OUTSIDE.search(block)):
        block = re.sub(r"(rollstream dashboard[^&]*?)(--port \d+ )?&", r"\1--port 0 &", block)
        block = re.sub("redis-cli(?! -s)", 'redis-cli -s "${REDIS_URL#unix://}"', block)
        lines.append(re.sub(r"^(.*?) +#.*exits with 1.*", r"\1 && exit 9 || test $? = 1", block, flags=re.M))
    assert len(lines) > 2, "nothing here can be run"
    path = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    shell = project.start("-c", "\n".join(lines), program="bash", PATH=path)
    assert shell.wait(3 * PATIENCE) == 0, shell.output
    return shell.output


def run_commands(project, page):
    return run_script(project, blocks(page, "sh"))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted({path.stem for path in (ROOT / "docs").glob("*.md")} - NOT_RUN_HERE))
def test_a_page_opens_with_an_example_that_runs(project, page):
    """In an empty folder. A block after a line that ends in "`NAME`:" is that file, and a `text` block is output."""
    scripts, expected = [], []
    pattern = r"(?:`([\w./-]+)`:\n\n)?```(\w+)\n(.*?)```"
    for name, language, text in re.findall(pattern, opening_of(f"docs/{page}.md"), re.S):
        if name and re.search(r"\.\w+$|Dockerfile$", name):
            project.write(name, text)
        elif language == "text":
            expected += [line.strip() for line in text.splitlines() if line.strip() != "..."]
        else:
            assert language == "sh", f"name the file that this {language} block goes in"
            scripts.append(text)
    output = run_script(project, scripts)
    assert [line for line in expected if line not in output] == [], output


@pytest.mark.slow
def test_the_readme_takes_a_newcomer_from_a_csv_to_a_fleet(project):
    program("redis-server")
    project.write("tasks.csv", *blocks("README.md", "csv"))
    *files, excerpt = blocks("README.md", "python")
    for text in files + blocks("README.md", "toml"):
        project.write(re.match(r"# ([\w.]+)", text)[1], text)
    output = run_commands(project, "README.md")
    written = (project.path / "mine/agent.py").read_text()
    assert [part for part in excerpt.partition("\n")[2].split("    ...\n") if part not in written] == []
    assert "of the agent's messages follow ACP" in output
    assert [trace["reward"] for _, trace in sorted(project.traces("eval").items())] == [1, 0, None]
    assert "  | ZeroDivisionError" in output
    assert "1 task got better" in output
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
    {"training": "1.0\n", "episodes": "['agent']", "traces": " scored ", "runtimes": ""}.items(),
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


@pytest.mark.slow
def test_the_page_on_samples_prints_one(project, inference):
    [code] = re.findall(r"```python\n(.*?)```", opening_of("docs/samples.md"), re.S)
    code = code.replace("http://127.0.0.1:8000/v1", inference(version="4").url)
    python = project.start("-c", code, program=sys.executable)
    assert (python.finish(), python.output.endswith(" 9 (4, 4) {'temperature': 0.7}\n")) == (0, True), python.output
