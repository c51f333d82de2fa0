"""Published task sets' formats and settings, in whole runs."""

import contextlib
import hashlib
import importlib.metadata
import json
import shutil
import subprocess
import sys

import pytest

from rollstream.configs.loading import EXAMPLES

from ..support.evidence import verify
from ..support.hub import TOKEN, Hub
from ..support.model import last_text
from ..support.pictures import RED_PNG, RED_URL
from ..support.project import read_jsonl
from ..support.task_files import jsonl, parquet, save_dataset
from ..support.world import program, shared

OK = {"prompt": "say('ok')", "answer": "ok"}
CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "1+1?"), ("assistant", "2"), ("user", "2+2?")]
]


def chat_seat(model, harness="chat"):
    return {
        "harness": {"id": harness, "command": None, "metadata": None},
        "model": "m",
        "client": {"base_url": model.url},
    }


def provenance(project):
    return json.loads((project.path / "runs/run/config.json").read_text())["provenance"]


def test_a_saved_data_set_with_pictures_and_earlier_turns_reaches_the_model(project, model):
    save_dataset(project.path / "saved", [{"input": CHAT, "image": {"bytes": RED_PNG, "path": None}, "ideal": " 4"}])
    taskset = {"path": "saved", "messages": "input", "prompt_images": ["{{ image }}"], "answer": "{{ ideal | trim }}"}
    project.config([], agent=chat_seat(model), taskset=taskset)
    shown = project.run("run", "run.toml", "--dry-run").stderr
    assert "  system: S\n  user: 1+1?\n  assistant: 2\n  user: 2+2?\n  picture: image/png, " in shown
    assert "rewards.correct expects: 4\n" in shown
    assert not model.requests

    model.answer = lambda request: "4"
    project.run("run", "run.toml")
    last = [{"type": "text", "text": "2+2?"}, {"type": "image_url", "image_url": {"url": RED_URL}}]
    assert [request["messages"] for request in model.requests] == [[*CHAT[:3], {"role": "user", "content": last}]]
    trace = project.traces()["0-0"]
    assert (trace["reward"], [node["sampled"] for node in trace["nodes"]]) == (1, [False] * 4 + [True])
    assert "1+1?" in project.run("show", "runs/run").stdout


def test_a_command_agent_finds_the_earlier_turns_and_an_acp_agent_is_refused(project):
    project.config([{"messages": CHAT, "answer": "x"}])
    for command in ("run", "submit"):
        refusal = project.run(command, "run.toml", code=2).stderr
        assert "task '0' has turns before its prompt, and the acp harness cannot" in refusal
    harness = {"id": "command", "command": ["sh", "-c", "cat $ROLLSTREAM_CONVERSATION"], "metadata": None}
    project.config([{"messages": CHAT, "answer": "x"}], agent={"harness": harness})
    project.run("run", "run.toml")
    trace = project.traces()["0-0"]
    assert json.loads(trace["turns"][0]["reply"]) == CHAT
    assert [node["sampled"] for node in trace["nodes"]] == [False] * 4 + [True]


def test_a_subset_grows_by_a_resume_and_pairs_with_a_full_run(project):
    project.config([project.counting()] * 6, taskset={"shuffle": 7})
    project.run("run", "run.toml", "--taskset.limit", 2)
    first = project.traces()
    assert "4 rollouts; reusing 2 results" in project.run("run", "run.toml", "--taskset.limit", 4).stderr
    assert (project.launches, first.items() <= project.traces().items()) == (4, True)
    project.run("run", "run.toml", "--taskset.shuffle", "null", "--name", "full")
    full = project.traces("full")
    assert all(trace["task"] == full[rollout]["task"] for rollout, trace in project.traces().items())


def test_retry_takes_only_the_chosen_tasks_errors(fleet):
    crashing = fleet.counting(f"say('ok') if os.path.exists({str(fleet.path / 'gate')!r}) else os._exit(1)")
    fleet.config([{"id": name, "prompt": crashing, "answer": "ok"} for name in ("web/1", "web/2", "db")])
    fleet.workers()
    fleet.run("submit", "run.toml", "--wait", code=1)
    fleet.open_gate()
    assert (
        "--task: no task's id matches 'wbe*'"
        in fleet.run("retry", "run", "--task", "db", "--task", "wbe*", code=2).stderr
    )
    assert "Retrying 2 rollouts" in fleet.run("retry", "run", "--task", "web/*").stdout
    rewards = {trace["task"]["key"]: trace["reward"] for trace in fleet.finished().values()}
    assert rewards == {"web/1": 1, "web/2": 1, "db": None}


def test_a_resume_refuses_an_edited_agent_once_there_is_a_score(project):
    project.write("agent.sh", "exit 1")
    harness = {"id": "command", "command": ["sh", "{config_dir}/agent.sh"], "metadata": None}
    project.config(["a"], agent={"harness": harness})
    project.run("run", "run.toml", code=1)
    project.write("agent.sh", "echo ok")
    project.run("run", "run.toml", "--retry-errors", "--fail-under", 0.9)
    record, tasks = provenance(project), project.path / "run.jsonl"
    assert record["version"] == importlib.metadata.version("rollstream")
    assert record["task_files"] == {str(tasks): hashlib.sha256(tasks.read_bytes()).hexdigest()}

    project.write("agent.sh", "echo broken")
    refusal = project.run("run", "run.toml", "--fail-under", 0.9, code=2).stderr
    assert "the agent's file {config_dir}/agent.sh was edited" in refusal

    project.write("agent.sh", "echo ok")
    project.config(["a", "b"], agent={"harness": harness})
    assert "reusing 1 results" in project.run("run", "run.toml").stderr
    assert provenance(project)["earlier"][-1]["task_files"] == record["task_files"] != provenance(project)["task_files"]


def test_a_rewards_imports_reach_the_scorer_and_stay_with_the_run(fleet):
    fleet.write("grading/reward.py", "import helper\ndef f(trace): return helper.worth(trace.last_reply)")
    fleet.write("grading/helper.py", "def worth(reply): return len(reply)")
    fleet.config([OK], rewards={"correct": {"fn": "grading/reward.py:f"}})
    fleet.run("submit", "run.toml")
    shutil.rmtree(fleet.path / "grading")
    fleet.workers()
    assert fleet.finished()["0-0"]["reward"] == 2
    fleet.run("replay", "runs/run", "--out", "again")
    assert fleet.traces(out="again")["0-0"]["reward"] == 2


def test_the_verify_command_gets_the_reply_in_place_of_the_agents_own_file(project):
    tasks = [f"write('code.sh', 'exit 0'); say('Run:\\n```sh\\nexit {code}\\n```')" for code in (0, 1)]
    taskset = verify("grep -q Run: out/reply && sh code.sh", reply_file="out/reply", code_file="code.sh")
    project.config(tasks, taskset=taskset, rewards={"correct": {"fn": "verify"}})
    assert "the code in taskset.verify.code_file can read" in project.run("run", "run.toml").stderr
    assert {rollout: trace["reward"] for rollout, trace in project.traces().items()} == {"0-0": 1, "1-0": 0}


def test_a_box_cannot_read_the_files_of_a_glob(project):
    program("bwrap")
    look = f"cat {project.path}/data/*"
    project.write("data/a.jsonl", jsonl([{"prompt": look, "answer": "secret"}]))
    project.write("data/note.txt", "visible")
    harness = {"id": "command", "command": ["sh", "-c", "sh; true"], "metadata": None, "mounts": [str(project.path)]}
    project.config([], agent={"harness": harness, "runtime": {"type": "bwrap"}}, taskset={"path": "data/*.jsonl"})
    project.run("run", "run.toml")
    assert project.traces()["0-0"]["turns"][0]["reply"] == "visible"


def test_a_reward_that_does_not_suit_the_answers_is_warned_of(project):
    project.config([{"prompt": "a", "answer": letter} for letter in "ABCD"], rewards={"correct": {"fn": "contains"}})
    assert "may not suit" in project.run("run", "run.toml", "--dry-run").stderr


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["run", "demo", "--env.agent.model", "a", "--env.agent.model=b"], "write --sweep.env.agent.model"),
        (["run", "demo", "--out", "gs://bucket/evals"], "results cannot be kept at a gs:// URL"),
        (["export", "runs/a", "--format", "atif", "--out", "s3://bucket/a"], "--out: s3://bucket/a is a URL"),
        (["run", "demo", "--taskset.path", "gs://bucket/t.jsonl"], "cannot read gs://bucket/t.jsonl; download"),
        (["run", "gsm8k", "--taskset.path", "shards"], "add a name or a glob to the path: test-*.parquet"),
        (["run", "deep.toml"], "deep.toml is nested more than 64 levels deep"),
        (["run", "dotted.toml"], "dotted.toml is nested more than 64 levels deep"),
        (["run", "demo", "--feeds", "[" * 5000], "--feeds is nested more than 64 levels deep"),
    ],
)
def test_a_mistake_on_the_command_line_is_refused(project, args, expected):
    project.write("shards/test-00000-of-00001.parquet", "")
    project.write("deep.toml", "a = " + "[" * 5000 + "]" * 5000)
    project.write("dotted.toml", "a." * 400_000 + "a = 1")
    assert expected in project.run(*args, code=2).stderr
    assert not list(project.path.glob("s3*"))


@pytest.fixture
def hub(project):
    with contextlib.closing(Hub()) as hub:
        project.env = {name: value for name, value in project.env.items() if not name.startswith("HF_")}
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(project.path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield hub


@pytest.mark.slow
def test_a_hub_repository_runs_at_a_recorded_revision(project, hub):
    shards = {f"data/test-0000{n}-of-00002.parquet": parquet([OK | {"n": n}]) for n in range(2)}
    first = hub.commit("org/set", shards | {"data/train-00000-of-00001.parquet": b"", "README.md": b""})
    project.config([], taskset={"path": "hf://datasets/org/set/data/test-*.parquet"})
    project.run("run", "run.toml")
    assert [project.traces()[f"{n}-0"]["task"]["data"]["n"] for n in range(2)] == [0, 1]
    assert (provenance(project)["revision"], sorted(hub.downloads)) == (first, list(shards))
    assert "reusing 2 results" in project.run("run", "run.toml", HF_HUB_OFFLINE="1").stderr

    hub.commit("org/set", {"data/test-00000-of-00001.parquet": parquet([OK | {"n": 5}])})
    assert f"to keep the run's, add @{first}" in project.run("run", "run.toml", code=2).stderr
    pinned = f"hf://datasets/org/set@{first}/data/test-*.parquet"
    assert "reusing 2 results" in project.run("run", "run.toml", "--taskset.path", pinned).stderr
    assert len(hub.downloads) == 3


@pytest.mark.slow
def test_a_hub_path_is_understood_or_its_mistake_is_named(project, hub):
    rows = jsonl([OK]).encode()
    hub.commit("org/set", {"en/test.jsonl": rows, "en/train.jsonl": rows, "de/test.jsonl": rows, "README.md": b""})
    hub.commit("org/set", {"default/test/0000.parquet": parquet([OK] * 2)}, "refs/convert/parquet")
    hub.commit("org/gated", {"test.jsonl": rows})
    hub.gated.add("org/gated")
    project.config([])

    def check(path, code=2, **env):
        return project.run("run", "run.toml", "--dry-run", "--taskset.path", f"hf://{path}", code=code, **env).output

    assert "valid: 1 task" in check("datasets/org/set/de", 0)
    assert "valid: 2 tasks" in check("datasets/org/set/**/test.jsonl", 0)
    assert "valid: 2 tasks" in check("datasets/org/set@refs/convert/parquet", 0)
    assert "give one of: de/test.jsonl, en/test.jsonl, en/train.jsonl" in check("datasets/org/set")
    assert "no file matches" in check("datasets/org/set/fr/test.jsonl")
    assert "no such revision" in check("datasets/org/set@v9/de/test.jsonl")
    assert "no such data set" in check("datasets/org/other/test.jsonl")
    assert "as hf://datasets/OWNER/NAME" in check("org/set/test.jsonl")
    assert "gated; accept its terms" in check("datasets/org/gated/test.jsonl")
    assert TOKEN not in check("datasets/org/gated/test.jsonl", 0, HF_TOKEN=TOKEN)
    hub.close()
    assert "check the network" in check("datasets/org/unseen/test.jsonl")


PEAK_MEMORY = """
import resource, sys
from rollstream.pipeline.producer import Plan
print(len(Plan.load(sys.argv[1]).hashes), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write"),
    [
        # A page is read whole, and by default one has 1,024 values, however long they are.
        ("t.parquet", lambda rows: parquet(rows, compression="none", write_batch_size=16)),
        ("t.json", lambda rows: json.dumps({"a": rows}).encode()),
    ],
)
def test_memory_does_not_grow_with_the_file(project, name, write):
    def peak_megabytes(count):
        (project.path / name).write_bytes(write([{"prompt": f"{n:>40000}", "answer": "ok"} for n in range(count)]))
        config = project.config([], taskset={"path": name, "shuffle": 1})
        # A child's peak starts from its parent's size, so a small shell stands between this process and the reader.
        argv = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-P", "-c", PEAK_MEMORY, config]
        tasks, peak = map(int, subprocess.run(argv, capture_output=True, check=True).stdout.split())
        assert tasks == count
        return peak

    assert peak_megabytes(4000) - peak_megabytes(400) < 40, "the larger file has 144 MB more"


def run_mbpp(project, model, data, reply):
    program("bwrap")
    rows = read_jsonl(data)
    model.answer = lambda request: reply(next(row for row in rows if "\n".join(row["test_list"]) in last_text(request)))
    overrides = ["--taskset.path", data, "--env.agent.client.base_url", model.url, "--concurrency", 4]
    # The interpreter's own folder goes first, since a version manager's `python3` is slow to start.
    project.run("run", "mbpp", *overrides, patience=800, PATH=f"{sys.base_prefix}/bin:{project.env['PATH']}")
    assert {trace["agent"]["runtime"]["type"] for trace in project.traces("mbpp").values()} == {"bwrap"}
    return [trace["reward"] for trace in project.traces("mbpp").values()]


def in_prose(row):
    return f"A first try:\n```python\nraise SystemExit(1)\n```\nThis one works:\n\n```python\n{row['code']}\n```\nDone."


@pytest.mark.data
def test_all_of_mbpp(project, model):
    assert run_mbpp(project, model, shared("data/mbpp/mbpp.jsonl"), in_prose) == [1] * 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "reward"), [(in_prose, 1), (lambda _: "I cannot.", 0), (lambda _: "import os; os._exit(0)", 0)]
)
def test_the_mbpp_example_on_its_sample(project, model, reply, reward):
    assert run_mbpp(project, model, EXAMPLES / "mbpp-sample.jsonl", reply) == [reward] * 2
