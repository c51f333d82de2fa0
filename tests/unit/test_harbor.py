"""Reading Harbor task folders."""

import stat

import pytest

from rollstream.configs import UsageError, load_config
from rollstream.pipeline.producer import Plan
from rollstream.pipeline.tasks import packing
from rollstream.schemas.task import Task
from rollstream.workers.failures import NotInstalled
from rollstream.workers.rollout.harbor.variables import resolve

from ..support import harbor_features
from ..support.harbor import ORACLE, config, plan, task
from ..support.world import ROOT


def test_a_worker_without_a_variable_of_the_task_says_so(monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    with pytest.raises(NotInstalled, match="JUDGE_KEY, named in taskset"):
        resolve({"KEY": "${JUDGE_KEY}"}, ["JUDGE_KEY"])


STEP = "[[steps]]\nname = 'one'\n"
ONE = {"steps/one/instruction.md": "do"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"settings": "agent.timeout_sec = 'soon'"}, "task.toml: agent.timeout_sec"),
        ({"settings": "oops"}, "not valid TOML"),
        ({"instruction": "# canary\n"}, "instruction.md is empty"),
        ({"tests/test.sh": "#!/bin/sh\r\n"}, "has Windows line ends or a BOM"),
        ({"settings": STEP, "steps/one/workdir/setup.sh": "true\r\n", **ONE}, "setup.sh has Windows line ends"),
        ({"settings": STEP}, "steps/one/instruction.md"),
        ({"settings": STEP + STEP.replace("one", "ONE"), **ONE}, "two steps are named 'one'"),
        ({"settings": STEP.replace("one", "../fine")}, "cannot be the name of a folder"),
        ({"settings": STEP.replace("one", "..")}, "cannot be the name of a folder"),
        ({"settings": "artifacts = ['/app/../etc']"}, "without '..'"),
        ({"settings": "artifacts = [{ source = '/a', service = 'db' }]"}, "the service 'db', which"),
        ({"settings": "verifier = { environment_mode = 'shared', environment = {} }"}, "no environment of its own"),
        ({"settings": "agent.allowed_hosts = ['a.test']"}, "needs network_mode"),
        ({"settings": "agent = { network_mode = 'allowlist', allowed_hosts = ['https://a.test'] }"}, "is not a host"),
        ({"settings": "environment = { memory = '2G', memory_mb = 1 }"}, "memory and memory_mb differ"),
        ({"settings": "environment.mcp_servers = [{ name = 'a' }]"}, "needs a url"),
        ({"tests/.harborignore": "*.sh"}, "leaves out tests/test.sh"),
        ({"environment/docker-compose.yaml": "services: ["}, "not YAML that can be read"),
    ],
)
def test_a_task_that_is_not_valid_is_named_and_cannot_be_skipped(project, given, words):
    task(project, "fine")
    task(project, "odd", **given)
    with pytest.raises(UsageError, match=rf"(?s)1 of the 2 tasks.*Not valid.*{words}.*\n      odd$"):
        plan(project, taskset={"skip_unsupported": True})


def test_all_unsupported_tasks_are_listed_by_cause_and_can_be_skipped(project):
    task(project, "fine")
    task(project, "windows", settings="environment.os = 'Windows'")
    task(project, "tpu", settings="environment = { tpu = { type = 'v4' }, gpus = 1 }")
    task(project, "gpu", settings="verifier.environment.gpus = 1", **{"trajectory.json": "{}"})
    task(project, "secret", settings="environment.mcp_servers = [{ name = 'a', url = 'http://a/${KEY}' }]")
    task(project, "line", **{"environment/Dockerfile": 'FROM a\nENV A="open'})
    causes = {
        "bwrap gives no GPU; use docker or podman": ["gpu", "tpu"],
        "earlier context (trajectory.json) is not supported": ["gpu"],
        "bwrap cannot apply the Dockerfile's line 'ENV A=\"open'; use docker or podman": ["line"],
        "the task reads KEY from the worker; allow that in taskset.forward_env": ["secret"],
        "TPUs are not supported": ["tpu"],
        "Windows is not supported": ["windows"],
    }
    with pytest.raises(
        UsageError, match=r"(?s)5 of the 6 tasks.*other 1 without these, set taskset\.skip_uns"
    ) as error:
        plan(project)
    for cause, names in causes.items():
        assert f"{len(names)} x {cause}\n      {', '.join(names)}\n" in str(error.value)
    skipping = plan(project, taskset={"skip_unsupported": True})
    assert ([it.info.key for it in skipping.tasks], skipping.spec.skipped_tasks) == (["fine"], causes)


def test_a_task_that_is_asked_for_by_name_is_the_only_one_read(project, monkeypatch):
    task(project, "wanted")
    task(project, "broken", settings="oops")
    monkeypatch.setattr("rollstream.pipeline.tasks.harbor.task_set.list_tasks", None)
    assert [it.info.key for it in plan(project, taskset={"include": "wanted"}).tasks] == ["wanted"]
    fed = Plan(load_config(config(project)), project.path, only="wanted")
    assert fed.first.info.key == fed.tasks.from_memory("wanted").info.key == "wanted"


def test_a_step_inherits_what_it_does_in_harbor(project):
    settings = """
    agent = { timeout_sec = 9, user = 1000, network_mode = "no-network" }
    verifier = { timeout_sec = 8, user = "checker", environment_mode = "separate" }
    [[steps]]
    name = "one"
    [[steps]]
    name = "two"
    agent = { network_mode = "allowlist", allowed_hosts = [" *.Example.test. ", "10.0.0.0/8"] }
    verifier = { timeout_sec = 7, environment = { docker_image = "checks", network_mode = "no-network" } }
    """
    task(project, "a", settings=settings, **ONE, **{"steps/two/instruction.md": "more"})
    [packed] = plan(project, runtime={"type": "docker", "image": "any"}).tasks
    one, two = packed.harbor.steps
    assert (packed.info.data.prompt, two.prompt) == ("do", "more")
    assert [(it.agent.seconds, it.agent.user, it.verifier.seconds, it.verifier.user) for it in (one, two)] == [
        (9, "1000", None, "checker"),
        (9, "1000", 7, "checker"),
    ]
    networks = [it.network.mode for it in (one.agent, one.verifier, two.agent, two.verifier)]
    assert networks == ["no-network", "public", "allowlist", "no-network"]
    assert two.agent.network.hosts == ["*.example.test", "10.0.0.0/8"]
    assert ([it.image for it in packed.harbor.verifier_boxes], one.tests, two.tests) == ([None, "checks"], {}, None)
    [packed] = plan(project, runtime={"type": "docker", "image": "any", "network": True}).tasks
    assert {it.network.mode for step in packed.harbor.steps for it in (step.agent, step.verifier)} == {"public"}


def test_tasks_that_an_earlier_release_queued_are_read_and_keep_their_hashes(project):
    lines = (ROOT / "tests/fixtures/released/harbor-tasks.jsonl").read_text().splitlines()
    for line, now in zip(lines, plan(project, harness=ORACLE, path=ROOT / "tests/fixtures/harbor").tasks, strict=True):
        before = Task.model_validate_json(line)
        now.harbor.folder, now.harbor.steps[0].artifacts = before.harbor.folder, []
        assert before.model_dump() == now.model_dump()


@pytest.mark.parametrize("name", ["separate-verifier", "steps", "last-step-counts", "skills-and-tools"])
def test_the_hash_follows_every_file_of_a_task_with_newer_features(project, name):
    harbor_features.write(project, {name: (files := harbor_features.ON_ANY_RUNTIME[name])})
    hashes = {plan(project, harness=ORACLE).first.info.hash}
    for path, text in files.items():
        project.write(f"tasks/{name}/{path}", f"metadata.a = 1\n{text}" if path == "task.toml" else f"{text}\n# more")
        hashes.add(plan(project, harness=ORACLE).first.info.hash)
    assert len(hashes) == len(files) + 1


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
    assert [(step.agent.seconds, step.verifier.seconds) for step in packed.harbor.steps] == [(None, 8)]
