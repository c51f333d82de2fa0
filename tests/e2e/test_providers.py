"""Providers from the command line: `run`, `doctor` and judges."""

import json

import pytest

from ..support.model import Raw
from ..support.provider import Call, ErrorInside, Reply
from ..support.providers import in_order, strict
from ..support.rollouts import BASH

ECHO = Reply(calls=[Call("bash", {"command": "echo ok"})], reasoning="Run it.")
SECRET = "p+ss/w0rd=&of-the-gateway"


def calls_the_tool(conversation):
    return "ok" if conversation.messages[-1].role == "tool" or not conversation.tools else ECHO


def test_a_provider_and_a_model_are_enough_for_an_agent_and_for_a_judge(project):
    verdicts = in_order(ErrorInside("overloaded"), json.dumps({"verdicts": [True]}))
    with strict("anthropic", calls_the_tool) as agents, strict("openai", verdicts, "responses") as judges:
        judge = {"provider": "openai", "base_url": judges.base_url, "model": judges.model, "rubric": ["Good"]}
        seat = BASH | {"model": "scripted", "client": {"base_url": "builtin:scripted"}}
        project.config(["go"], agent=seat, rewards={"correct": {"fn": "judge", "args": judge}})
        words = ["run", "run.toml", "--env.agent.client.provider", "anthropic", "--env.agent.model", agents.model]
        words += ["--env.agent.client.base_url", agents.base_url]
        assert "ANTHROPIC_API_KEY" in project.run(*words, code=2, OPENAI_API_KEY=judges.key).stderr
        project.run(*words, ANTHROPIC_API_KEY=agents.key, OPENAI_API_KEY=judges.key)
    trace = project.traces()["0-0"]
    assert (trace["reward"], agents.refusals, judges.refusals, len(judges.requests)) == (1, [], [], 2)
    assert [(call["endpoint"], call["raw_finish_reason"]) for call in trace["calls"]] == [
        ("/messages", "tool_use"),
        ("/messages", "end_turn"),
    ]


def test_variables_in_headers_and_query_reach_the_provider_and_nothing_else(project, model):
    model.answer = lambda _: Raw(400, f"Refused {model.paths[-1]} with {model.headers[-1]}")
    named = {"headers": {"authorization": "Token ${PASS}", "x-team": "blue"}, "query": {"code": "${PASS}", "v": "1"}}
    seat = model.seat | {"client": {"base_url": model.url, **named}}
    judge = {"fn": "judge", "args": {"model": "j", "base_url": model.url, "rubric": ["Good"], **named}}
    prompts = ["say(call({'messages': []})[1] + str(os.environ))", "say('no call')"]
    project.config(prompts, agent=seat, rewards={"correct": judge})
    assert (
        "PASS, named in rewards.correct.args"
        in project.run(
            "run", "run.toml", "--env.agent.client.headers", "null", "--env.agent.client.query", "null", code=2
        ).stderr
    )
    done = project.run("run", "run.toml", code=1, PASS=SECRET + "\n")
    assert [(it["authorization"], it["x-team"]) for it in model.headers] == [(f"Token {SECRET}", "blue")] * 2
    assert set(model.paths) == {"/v1/chat/completions?code=p%2Bss/w0rd%3D%26of-the-gateway&v=1"}
    written = done.stdout + done.stderr + "".join(it.read_text() for it in project.path.glob("runs/run/*.json*"))
    assert ("Token [redacted]" in written, "of-the-gateway" in written) == (True, False)


@pytest.mark.parametrize(
    ("profile", "api", "script", "said"),
    [
        ("gemini", "chat", calls_the_tool, "ok      agent's model   gemini-3.1-pro-preview answered"),
        ("openai", "chat", calls_the_tool, 'Set client.api = "responses"'),
        pytest.param(
            "openai", "responses", calls_the_tool, "called a tool and took its result", marks=pytest.mark.slow
        ),
        pytest.param("anthropic", None, calls_the_tool, "set client.api", marks=pytest.mark.slow),
        pytest.param("vllm", "chat", in_order("I will not."), "did not call the tool", marks=pytest.mark.slow),
    ],
)
def test_doctor_makes_the_agents_calls(project, profile, api, script, said):
    with strict(profile, script, api) as provider:
        if not api:
            del provider.seat["client"]["api"]
        project.config(["go"], agent=provider.seat | BASH)
        found = project.run("doctor", "run.toml", code=int("client.api" in said), STRICT_KEY=provider.key, PATH="/bin")
    assert said in " ".join(found.stdout.split("\n" + " " * 24))
    assert all(request.body["stream"] and request.body["tools"] for request in provider.requests)
    if "ok " in said or "result" in said:
        assert (provider.requests[1].conversation.messages[-1].text, provider.refusals, provider.losses) == (
            "ok",
            [],
            [],
        )
