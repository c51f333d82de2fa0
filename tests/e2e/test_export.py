"""`rollstream export`, and the JSON Schemas."""

import json
from importlib.resources import files

import jsonschema
import pytest

from rollstream.pipeline import read_episodes
from rollstream.schemas import json_schemas

from ..support.model import Raw, bash_call
from ..support.pictures import RED_PNG, RED_URL
from ..support.project import read_jsonl
from ..support.rollouts import BASH
from ..support.tokens import training, with_tokens
from ..support.world import ROOT, ask, program


@pytest.fixture
def episodes(fleet, model):
    """A right, a wrong and a failed rollout on bwrap, with tokens, a tool call, a picture and a judge."""

    def answer(request):
        messages = request["messages"]
        if request["model"] != "m":
            return "SCORE: 0"
        if "fail" in str(messages[1]):
            return Raw(400, "no")
        if messages[-1]["role"] == "tool":
            return with_tokens([1, 2, 3, 4], [5, 6], message={"content": "ok"})
        return with_tokens([1, 2], [3], message=bash_call("echo hi") | {"reasoning_content": "hm"})

    program("bwrap")
    model.answer = answer
    rows = [
        {"id": name, "prompt": name, "answer": answer}
        for name, answer in (("right", "ok"), ("wrong", "no"), ("fail", "ok"))
    ]
    seat = training(model) | BASH | {"runtime": {"type": "bwrap"}}
    client = {"base_url": model.url, "api": "chat", "max_calls": 4, "price": {"input": 1, "output": 2}}
    env = {"id": "agentic-judge", "judge": model.seat | {"client": client, "max_cost": 1}}
    fleet.config(rows, agent=seat, env=env, taskset={"prompt_images": RED_URL}, concurrency=1)
    fleet.run("run", "run.toml", code=1)
    return list(read_episodes(fleet.path / "runs/run"))


def export(fleet, kind, *options):
    fleet.run("export", "runs/run", "--format", kind, "--out", f"out/{kind}", *options)
    return fleet.path / "out" / kind


def test_messages_parquet_and_the_schemas(fleet, episodes):
    import pyarrow.parquet

    [line] = read_jsonl(export(fleet, "messages", "--min-reward", 1))
    assert [message["role"] for message in line["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    assert line["messages"][2]["tool_calls"] == bash_call("echo hi")["tool_calls"]
    assert line["tools"][0]["function"]["name"] == "bash"
    assert (
        "never overwrites"
        in fleet.run("export", "runs/run", "--format", "atif", "--out", "out/messages", code=2).stderr
    )
    rows = pyarrow.parquet.read_table(export(fleet, "parquet")).to_pylist()
    assert {(row["task"], row["seat"]): (row["reward"], row["rewards.correct"], row["error_type"]) for row in rows} == {
        ("right", "agent"): (1, 1, None),
        ("right", "judge"): (None, None, None),
        ("wrong", "agent"): (0, 0, None),
        ("wrong", "judge"): (None, None, None),
        ("fail", "agent"): (None, None, "ProviderRejected"),
    }

    shipped = {name: files("rollstream.schemas").joinpath(name).read_text() for name in json_schemas.build()}
    assert shipped == json_schemas.build(), "run: python -m rollstream.schemas.json_schemas"
    trace, episode, event = (json.loads(shipped[f"{name}.schema.json"]) for name in ("trace", "episode", "event"))
    lines = read_jsonl(fleet.path / "runs/run/traces.jsonl") + read_jsonl(ROOT / "tests/fixtures/trace-v3/traces.jsonl")
    for schema, records in ((trace, lines), (episode, read_jsonl(export(fleet, "verifiers"))), (event, fleet.events())):
        validator = jsonschema.Draft202012Validator(schema)
        assert [list(validator.iter_errors(record)) for record in records] == [[]] * len(records) != []
        assert not validator.is_valid(records[0] | {"task": 7, "seq": "x"})
    data = {
        it["if"]["properties"]["type"]["const"]: it["then"]["properties"]["data"]["contentSchema"]
        for it in event["allOf"]
    }
    for entry in fleet.events():
        jsonschema.validate(json.loads(entry["data"]), data[entry["type"]])


@pytest.mark.slow
def test_verifiers_and_harbor_read_what_we_export(fleet, episodes):
    code = (
        "from verifiers.v1 import WireEpisode\n"
        "episodes = [WireEpisode.model_validate_json(line) for line in open(sys.argv[1])]\n"
        "print(json.dumps([[it.ok, it.traces[0].reward, [t.agent.name for t in it.traces],"
        " [[b.token_ids, b.sampled_mask, b.logprobs] for b in it.traces[0].branches]] for it in episodes]))"
    )
    ours = [
        [it.ok, it.reward or 0, [trace.agent.name for trace in it.traces], list(map(list, it.traces[0].samples()))]
        for it in episodes
    ]
    assert ask("verifiers", code, export(fleet, "verifiers")) == ours
    assert ours[0][3][0][:2] == [[1, 2, 3, 4, 5, 6], [False, False, True, False, True, True]]

    folder = export(fleet, "atif")
    code = (
        "from harbor.utils.trajectory_validator import TrajectoryValidator as Validator\n"
        "print(json.dumps([(it := Validator()).validate(path) or it.get_errors() for path in sys.argv[1:]]))"
    )
    assert ask("harbor", code, *folder.glob("*.json")) == [True] * 5
    steps = json.loads((folder / "right-0.agent.json").read_text())["steps"]
    assert steps[2]["observation"] == {"results": [{"source_call_id": "call_1", "content": "hi\n"}]}
    assert (folder / steps[1]["message"][1]["source"]["path"]).read_bytes() == RED_PNG


@pytest.mark.slow
def test_verifiers_reads_the_same_tokens_from_our_own_lines(project, model):
    calls = [with_tokens([1, 2], [3]), with_tokens([1, 2, 3, 4], [5]), with_tokens([1, 4], [6, 7])]
    model.answer = lambda _: calls[len(model.requests) - 1]
    project.config(["[chat(it) for it in 'abc']"], agent=training(model))
    project.run("run", "run.toml")
    code = (
        "from verifiers.v1 import WireTrace\ntrace = WireTrace.model_validate_json(open(sys.argv[1]).read())\n"
        "print(json.dumps([[b.token_ids, b.sampled_mask, b.logprobs] for b in trace.branches]))"
    )
    [episode] = read_episodes(project.path / "runs/run")
    samples = list(map(list, episode.traces[0].samples()))
    assert (ask("verifiers", code, project.path / "runs/run/traces.jsonl"), len(samples)) == (samples, 2)
