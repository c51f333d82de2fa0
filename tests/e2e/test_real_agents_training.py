"""Real agents of other APIs give exact tokens through translation. `make test-agents` runs these, with no network."""

import json

import pytest

from rollstream.schemas import WireTrace

from ..support.inference import END

pytestmark = pytest.mark.agents
SHELLS = {"bash": "command", "Bash": "command", "run_shell_command": "command", "exec_command": "cmd"}


def uses_the_shell_in_each_turn(request):
    names = [tool["function"]["name"] for tool in request.get("tools", [])]
    roles = [message["role"] for message in request["messages"]]
    if not names or "tool" in roles[len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0 :]:
        return {"content": "Done."}
    shell = next(name for name in names if name in SHELLS)
    function = {"name": shell, "arguments": json.dumps({SHELLS[shell]: "echo x >> count.txt"})}
    return {"content": "On it.", "tool_calls": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini-cli", "pi"])
def test_the_samples_are_the_ids_that_the_server_served(name, preset_seat, project, inference):
    server = inference(reply=uses_the_shell_in_each_turn, version="3")
    seat = preset_seat(name, **{key: server.seat()[key] for key in ("model", "client")})
    taskset = {"verify": {"command": 'test "$(wc -l < count.txt)" = 2'}}
    rows = [{"prompt": "Count.", "followups": ["Count again."]}]
    project.config(rows, agent=seat, taskset=taskset, rewards={"correct": {"fn": "verify"}})
    project.run("run", "run.toml", patience=500)
    trace = WireTrace.model_validate(project.traces()["0-0"])
    samples, served = trace.samples(), [it.prompt + it.completion for it in server.answered]
    assert (trace.reward, len(served) >= 4, {it.policy_versions for it in samples}) == (1, True, {(3, 3)})
    longest = [ids for ids in served if not any(len(it) > len(ids) and it[: len(ids)] == ids for it in served)]
    assert sorted(sample.token_ids for sample in samples) == sorted(longest)
    sampled = [token for it in samples for token, bit in zip(it.token_ids, it.mask, strict=True) if bit]
    assert (sorted(sampled), sampled.count(END)) == (
        sorted(token for it in server.answered for token in it.completion),
        len(served),
    )
    assert f"each rollout: {len(samples):.2f} on average" in project.run("report", "runs/run").stdout
