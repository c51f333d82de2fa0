"""Reading Harbor task folders and their Dockerfiles."""

import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import UsageError
from rollstream.pipeline.tasks import packing
from rollstream.pipeline.tasks.dockerfile import Dockerfile
from rollstream.workers.failures import NotInstalled
from rollstream.workers.rollout.harbor.variables import resolve

from ..support.harbor import ORACLE, plan, task


def test_a_worker_without_a_variable_of_the_task_says_so(monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    with pytest.raises(NotInstalled, match="JUDGE_KEY, named in taskset"):
        resolve({"KEY": "${JUDGE_KEY}"}, ["JUDGE_KEY"])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"environment/docker-compose.yaml": ""}, r"docker compose \(environment/docker-compose.yaml\)"),
        ({"settings": "[[steps]]\nname = 'one'"}, "multi-step"),
        ({"settings": "environment = { gpus = 1, os = 'windows' }"}, "environment.os = 'windows'.*environment.gpus"),
        ({"settings": "environment.network_mode = 'allowlist'"}, "allowlist"),
        ({"settings": "agent.network_mode = 'no-network'"}, "a separate agent.network_mode"),
        ({"settings": "verifier.environment_mode = 'separate'"}, "separate verifier"),
        ({"settings": "agent.timeout_sec = 'soon'"}, "task.toml:\n  agent.timeout_sec"),
        ({"settings": "oops"}, "not valid TOML"),
        ({"instruction": "# canary\n"}, "instruction.md is empty"),
        ({"tests/test.sh": "#!/bin/sh\r\n"}, "has Windows line ends or a BOM"),
    ],
)
def test_a_task_that_we_cannot_run_as_harbor_would_is_refused_by_name(project, given, words):
    task(project, "fine")
    task(project, "odd", **given)
    with pytest.raises(UsageError, match=f"(?s)tasks/odd.*{words}"):
        plan(project)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"runtime": {"type": "subprocess"}}, "set env.agent.runtime.type"),
        ({"runtime": {"type": "docker"}}, "has no image"),
        ({"harness": ORACLE}, "solution/solve.sh is missing"),
        ({"taskset": {"prompt": "a"}}, "taskset.prompt is a template"),
        ({"path": "tasks/one/tests"}, "has no Harbor tasks"),
        ({"path": "tasks/one/instruction.md", "harness": ORACLE}, "oracle harness is for Harbor tasks"),
    ],
)
def test_a_config_that_does_not_fit_harbor_tasks_is_refused(project, changes, words):
    task(project, "one")
    with pytest.raises(UsageError, match=words):
        plan(project, **changes)


def test_a_link_out_of_a_task_and_a_huge_file_are_refused_and_a_link_within_it_travels(project):
    task(project, "one", **{"shared.txt": "shared"})
    link = project.path / "tasks/one/tests/link"
    link.symlink_to("../shared.txt")
    [packed] = plan(project).tasks
    assert packing.unpack(packed.harbor.tests)["link"] == (stat.S_IFREG | 0o644, b"shared")
    for target, words in ((project.path / "run.toml", "link that leaves"), ("..", "folder that holds it")):
        link.unlink()
        link.symlink_to(target)
        with pytest.raises(UsageError, match=words):
            plan(project)
    link.unlink()
    with link.open("wb") as file:
        file.truncate(2**34)
    with pytest.raises(UsageError, match="limit of 64 MiB"):
        plan(project)


def test_the_hash_follows_the_tests_and_not_how_the_text_was_saved(project):
    task(project, "one", instruction="two\nlines", settings="agent.timeout_sec = 9\n")
    before = plan(project).hashes
    task(project, "one", instruction="\ufefftwo\r\nlines", settings="\ufeffagent.timeout_sec = 9\r\n")
    assert plan(project).hashes == before
    project.write("tasks/one/tests/more.py", "")
    assert plan(project).hashes != before


def test_a_timeout_in_the_config_goes_before_the_tasks(project):
    task(project, "one", settings="agent.timeout_sec = 9\nverifier.timeout_sec = 8")
    [packed] = plan(project, env={"agent": {"timeout": {"rollout": 1800}}}).tasks
    assert (packed.harbor.agent_seconds, packed.harbor.verifier_seconds) == (None, 8)


DOCKERFILE = """FROM a AS builder
WORKDIR /build
FROM b
# WORKDIR /commented
ENV ROOT=/opt/task PATH="/opt/bin:$PATH"
RUN cat <<EOF > notes
WORKDIR /inside-a-document
EOF
workdir $ROOT
WORKDIR app
COPY --from=builder /build /built
COPY --chown=1:1 *.txt \\
     ./
COPY ["data", "/data"]
COPY a.txt /etc/renamed
"""


def test_bwrap_takes_workdir_env_and_copies_from_the_last_stage(project):
    for name, text in {"Dockerfile": DOCKERFILE, "a.txt": "a", "data/deep/b.txt": "b"}.items():
        project.write(name, text)
    image = Dockerfile.of(packing.pack(project.path))
    assert (image.workdir, image.environment({"PATH": "/bin"})["PATH"]) == ("/opt/task/app", "/opt/bin:/bin")
    assert [(target, name, list(entries)) for target, name, entries in image.copies] == [
        ("/opt/task/app", None, ["a.txt"]),
        ("/data", None, ["deep", "deep/b.txt"]),
        ("/etc/renamed", "a.txt", ["a.txt"]),
    ]


@given(st.lists(st.sampled_from([*DOCKERFILE.split(), "\n", "\n", '"', "[", "[1]", "..", "/"])))
def test_any_dockerfile_is_read_without_a_crash(words):
    image = Dockerfile.of({"Dockerfile": (stat.S_IFREG, packing._text(" ".join(words).encode()))})
    assert all(folder.startswith("/") for folder, _, _ in image.copies)
