"""Each preset's real program, against a directed model. `make test-agents` runs these, with no network."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from rollstream.configs.registry import PRESETS
from rollstream.schemas import WireTrace
from rollstream.workers import prime_agent
from rollstream.workers.presets.base import default_preset

from ..support import harbor
from ..support.director import Director
from ..support.images import BASE, base_image
from ..support.model import Raw
from ..support.pictures import RED_URL, pictures_in
from ..support.project import merge
from ..support.rollouts import Attempt
from ..support.world import STOCK_SERVER, program

pytestmark = pytest.mark.agents

ALL = [name for name in PRESETS if name != "pool"]
CALLS = [("near", "bolts"), ("far", "washers")]


@pytest.fixture
def director(model):
    return Director(model)


@pytest.fixture
def image_with_bash():
    with base_image(f"{BASE}-bash", bash=program("bash-static")) as name:
        yield name


@pytest.fixture
def seat(model, preset_seat):
    return lambda name, harness=None, **more: preset_seat(name, harness, **merge(model.seat, more))


@pytest.mark.parametrize("name", ALL)
def test_two_turns_with_a_tool_call_that_verify_confirms(name, seat, director, project):
    row = {"prompt": "[[sh:echo $((6 * 7)) > made.txt]]", "followups": ["[[sh:echo second >> made.txt; echo ran]]"]}
    verify = {"command": 'test "$(cat made.txt)" = "$(printf "42\\nsecond")"'}
    project.config([row], agent=seat(name), taskset={"verify": verify}, rewards={"correct": {"fn": "verify"}})
    project.run("run", "run.toml", patience=500)
    trace = WireTrace.model_validate(project.traces()["0-0"])
    assert (trace.reward, [turn.stop_reason for turn in trace.turns]) == (1, ["end_turn"] * 2)
    assert trace.last_reply.strip() == trace.nodes[-1].message.content.strip()
    assert "ran" in trace.last_reply
    assert [call.usage for call in trace.calls] == director.served
    assert len(trace.calls) == 4, "no side calls"
    if name == "openclaw":
        assert len(trace.nodes) == 4 * len(trace.calls), "it ends each request with a note that it then drops"
    else:
        assert [node.parent for node in trace.nodes] == [None, *range(len(trace.nodes) - 1)], "each message once"
    assert list(Path(os.environ["HOME"]).iterdir()) == []


@pytest.mark.parametrize("name", ALL)
async def test_an_outage_in_the_middle_of_a_turn_is_waited_out(name, seat, director, model):
    """The outage lasts for OUTAGE_SECONDS, if that is set."""
    refused, seconds = [], float(os.environ.get("OUTAGE_SECONDS", 10))

    def answer(request):
        if not director.served or (refused and time.monotonic() > refused[0] + seconds):
            return director.answer(request)
        refused.append(time.monotonic())
        return Raw(503, "overloaded")

    model.answer = answer
    attempt = await Attempt("[[sh:echo ran]]", agent=seat(name), gateway={"retries": 1})
    assert (attempt.trace.errors, attempt.trace.stop_condition) == ([], "agent_completed")
    assert ("ran" in attempt.trace.last_reply, len(director.served), len(refused) > 5) == (True, 2, True)


@pytest.mark.parametrize("name", [name for name in ALL if default_preset(name).packages])
async def test_two_turns_in_bwrap_and_in_an_image_with_neither_python_nor_node(name, seat, director, isolated, request):
    if "image" in isolated and default_preset(name).needs_bash:
        assert "add it to the image" in (await Attempt("hi", agent=seat(name, runtime=isolated))).error.message
        isolated["image"] = request.getfixturevalue("image_with_bash")
    prompts = "[[sh:echo $((6 * 7)) > made.txt]]", "[[sh:echo second >> made.txt; echo ran]]"
    verify = {"command": 'test "$(cat made.txt)" = "$(printf "42\\nsecond")"'}
    attempt = await Attempt(*prompts, agent=seat(name, runtime=isolated), taskset={"verify": verify})
    assert ("ran" in attempt.replies[1], attempt.trace.info["verify"]["exit_code"]) == (True, 0), attempt.replies
    assert [call.usage for call in attempt.trace.calls] == director.served


@pytest.mark.parametrize("name", ALL)
async def test_a_failed_model_call_is_an_error_whatever_the_agent_says(name, seat, director):
    attempt = await Attempt("[[fail:]]", agent=seat(name))
    assert (attempt.error.type, "directed to fail" in attempt.error.message) == ("ProviderRejected", True)


@pytest.mark.parametrize("name", ALL)
async def test_mcp_tools_and_pictures_reach_the_agent(name, seat, director, stock_url):
    prompts = [f'[[tool:{server}_count_stock {{"item": "{item}"}}]]' for server, item in CALLS]
    if name == "rlm":
        prompts = [f"[[py:print(await {server}_count_stock(item={item!r}))]]" for server, item in CALLS]
    elif name == "prime-agent":
        prompts = [f"[[py:print(await mcp.call_tool({s!r}, 'count_stock', dict(item={item!r})))]]" for s, item in CALLS]
    servers = {"near": {"command": ["{python}", STOCK_SERVER]}, "far": {"url": stock_url}}
    images = [RED_URL] if default_preset(name).takes_images else []
    attempt = await Attempt(*prompts, images=images, agent=seat(name), taskset={"mcp_servers": servers})
    assert "412" in attempt.replies[0] and "1530" in attempt.replies[1], attempt.replies
    assert len(set(pictures_in(attempt.trace))) == len(images)


@pytest.mark.parametrize("name", [name for name in ALL if PRESETS[name].config_type().asks_before])
async def test_a_denied_command_does_not_run(name, seat, director):
    agent = seat(name, {"permissions": {"execute": "deny"}})
    taskset = {"verify": {"command": "test ! -e made.txt"}}
    trace = (await Attempt("[[sh:touch made.txt]]", "[[sh:ls]]", agent=agent, taskset=taskset)).trace
    assert trace.info["verify"]["exit_code"] == 0, trace.errors
    assert [(item["kind"], item["decision"]) for item in trace.info["permissions"]] == [("execute", "deny")] * 2


@pytest.mark.parametrize("name", ["pi", "openclaw", "prime-agent"])
async def test_model_settings_shape_the_request_and_it_has_no_store(name, seat, director, model):
    settings = {"maxTokens": 1234, "compat": {"maxTokensField": "max_tokens"}}
    assert (await Attempt("[[say:Hi]]", agent=seat(name, {"model_settings": settings}))).replies == ["Hi"]
    [request] = model.requests
    assert (request.get("max_tokens"), "store" in request) == (1234, False)


async def test_pi_that_refuses_its_model_settings_is_not_judged_on_its_own_notice(seat, director):
    attempt = await Attempt("[[say:Hi]]", agent=seat("pi", {"model_settings": {"contextWindow": "large"}}))
    assert (attempt.error.type, "Retrying" in attempt.error.message) == ("NoModelCall", True)


async def test_claude_code_takes_a_mode_and_an_option(seat, director, model):
    agent = seat("claude-code", {"mode": "plan", "config_options": {"effort": "low"}})
    assert (await Attempt("[[say:Hi]]", agent=agent)).replies == ["Hi"]
    [request] = model.requests
    assert (request["output_config"]["effort"], "Plan mode is active" in json.dumps(request)) == ("low", True)
    refused = await Attempt("[[say:Hi]]", agent=seat("claude-code", {"mode": "plans"}))
    assert (refused.error.type, '"acceptEdits", "plan"' in refused.error.message) == ("Unsupported", True)


async def test_codex_demands_authentication_and_signs_in(seat, director):
    """With `requires_openai_auth`, Codex wants to sign in although its requests go to the gateway."""
    settings = {"model_providers": {"rollstream": {"requires_openai_auth": True}}}
    refused = await Attempt("[[say:Hi]]", agent=seat("codex", {"settings": settings}))
    assert (refused.error.type, "one of 'api-key'" in refused.error.message) == ("AgentNotAuthenticated", True)
    agent = seat("codex", {"settings": settings, "auth_method": "api-key"})
    assert (await Attempt("[[say:Hi]]", agent=agent)).replies == ["Hi"]


def test_each_dependency_of_hermes_is_pinned(seat):
    seat("hermes")
    packages = default_preset("hermes").packages
    frozen = subprocess.check_output([packages.interpreter, "-m", "pip", "freeze"], text=True).split()
    assert set(frozen) - set(packages.pins) == {f"hermes-agent=={packages.version}"}


async def test_rlm_keeps_its_kernel_across_turns_and_a_compaction(seat, director, model):
    agent = seat("rlm", {"settings": {"summarize_at_tokens": 103}})
    attempt = await Attempt("[[py:kept = 1237 * 89; print('set')]]", "[[py:print(kept)]]", "[[say:bye]]", agent=agent)
    outputs = [node.message.content for node in attempt.trace.nodes if node.message.role == "tool"]
    assert [output.strip() for output in outputs] == ["set", "110093"]
    assert attempt.trace.info["agent_metrics"]["num_compactions"] == 1
    assert [node.parent for node in attempt.trace.nodes].count(0) == 2, "the compacted history is a branch"


def verdicts(trace, *guards):
    assert trace.is_completed, trace.errors
    return [getattr(prime_agent, guard)(trace) for guard in guards]


def child(order):
    """The subagent's instruction is split in two, so that the parent's model does not read it as its own."""
    return f"await rlm('[' + '[{order}]' + ']', name='helper')"


async def test_prime_agent_with_a_subagent(seat, director):
    trace = (await Attempt(f"[[py:{child('say:CHILD')}]]", agent=seat("prime-agent"))).trace
    assert verdicts(trace, "spawned_and_finished", "child_failed") == [1, 0]
    [node] = [index for index, node in enumerate(trace.nodes) if node.message.content == "CHILD"]
    [usage] = [call.usage for call in trace.calls if call.node == node]
    assert verdicts(trace, "subagent_tokens") == [usage.input_tokens + usage.completion_tokens]
    assert trace.meta(prime_agent.NAMESPACE, turn=0)[-1]["phase"] == "terminalQuiescence"


async def test_prime_agent_with_a_killed_child(seat, director):
    code = f"import asyncio; {child('stall:')}; await asyncio.sleep(3); await rlm.delete_subagent('helper')"
    trace = (await Attempt(f"[[py:{code}]]", agent=seat("prime-agent"))).trace
    assert verdicts(trace, "spawned_and_finished", "child_failed") == [0, 1]


@pytest.mark.parametrize(("gate", "expected"), [("false", [1, 1, 1]), ("true", [0, 0, 0])])
async def test_prime_agent_with_a_gate(seat, director, gate, expected):
    agent = seat("prime-agent", {"autonomous": True, "gates": [gate], "max_continuations": 2})
    trace = (await Attempt("[[say:Trying]]", agent=agent)).trace
    assert verdicts(trace, "autonomous_continued", "gate_attempted", "gate_failed") == expected


async def test_prime_agent_with_a_goal(seat, director):
    trace = (await Attempt("/goal --budget 300 Say hello.", agent=seat("prime-agent"))).trace
    assert verdicts(trace, "goal_progressed", "goal_or_refinement") == [1, 1]


@pytest.mark.parametrize("edits", [[], [{"action": "create", "kind": "memory", "title": "Tone", "content": "Brief."}]])
async def test_prime_agent_with_a_refinement(seat, director, edits):
    director.without_tools = json.dumps({"summary": "s", "rationale": "r", "expectedOutcome": "e", "edits": edits})
    trace = (await Attempt("[[say:Hi]]", "/refine", agent=seat("prime-agent"))).trace
    assert verdicts(trace, "refinement_applied") == [len(edits)]


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("rlm", "prime-agent")])
def test_a_harbor_tasks_skills_reach_the_model_in_each_step(name, seat, director, model, project):
    skill = "---\nname: sailor-talk\ndescription: How sailors greet each other.\n---\nSay ahoy.\n"
    files = {f"steps/{it}/instruction.md": f"[[say:{it}]]" for it in "ab"} | {
        "environment/skills/sailor-talk/SKILL.md": skill
    }
    harbor.task(
        project, "one", settings="environment.skills_dir = 'skills'\nsteps = [{name = 'a'}, {name = 'b'}]", **files
    )
    harbor.config(project, env={"agent": seat(name)})
    project.run("run", "run.toml", patience=500)
    assert [turn["reply"].strip() for turn in project.traces()["one-0"]["turns"]] == ["a", "b"]
    assert ["sailor-talk" in str(request) for request in model.requests] == [True, True]
