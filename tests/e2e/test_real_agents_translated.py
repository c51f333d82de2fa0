"""Real agents against strict endpoints that lack their API. `make test-agents` runs these, with no network."""

import json
import re

import pytest

from rollstream.schemas import WireTrace

from ..support.provider import Call, ErrorInside, HttpError, Reply
from ..support.providers import assert_usage_is_as_served, strict
from ..support.rollouts import Attempt
from ..support.world import STOCK_SERVER

pytestmark = pytest.mark.agents

OTHER_APIS = ["claude-code", "codex", "gemini-cli"]
PAIRS = [
    *((name, (profile, "chat")) for name in OTHER_APIS for profile in ("deepseek", "gemini", "vllm")),
    *((name, ("openai", "responses")) for name in ("pi", "claude-code", "gemini-cli")),
    *((name, ("anthropic", "messages", "claude-opus-5-5")) for name in ("pi", "codex", "gemini-cli")),
]
SHELLS = {"bash": "command", "Bash": "command", "run_shell_command": "command", "exec_command": "cmd"}


def news(conversation):
    """The messages after the model's last one."""
    roles = [message.role for message in conversation.messages]
    return conversation.messages[len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0 :]


def runs_commands(conversation):
    """Runs each [[COMMAND]] of the prompt, all in one answer, and then repeats what they printed."""
    if outputs := [message.text for message in news(conversation) if message.role == "tool"]:
        return Reply(f"Got {' '.join(outputs)}", reasoning="That worked.")
    commands = re.findall(r"\[\[(.*?)\]\]", " ".join(message.text for message in news(conversation)))
    shell = next(tool.name for tool in conversation.tools if tool.name in SHELLS)
    return Reply("On it.", [Call(shell, {SHELLS[shell]: command}) for command in commands], "I need the shell.")


@pytest.mark.parametrize(("name", "endpoint"), PAIRS, ids=lambda it: it if isinstance(it, str) else "-".join(it[:2]))
def test_two_turns_of_tool_calls_through_an_endpoint_of_another_api(name, endpoint, preset_seat, project):
    row = {
        "prompt": "[[echo $((6 * 7)) > a.txt]] [[echo b > b.txt]]",
        "followups": ["[[cat a.txt b.txt > c.txt; echo ran]]"],
    }
    verify = {"command": 'test "$(cat c.txt)" = "$(printf "42\\nb")"'}
    with strict(endpoint[0], runs_commands, *endpoint[1:]) as provider:
        agent = preset_seat(name, **provider.seat)
        project.config([row], agent=agent, taskset={"verify": verify}, rewards={"correct": {"fn": "verify"}})
        project.run("run", "run.toml", patience=500, STRICT_KEY=provider.key)
    trace = WireTrace.model_validate(project.traces()["0-0"])
    assert (trace.reward, "ran" in trace.last_reply, len(trace.calls)) == (1, True, 4)
    assert all(call.translated_from and not call.error for call in trace.calls)
    assert_usage_is_as_served(trace.calls, provider)
    assert [node.parent for node in trace.nodes] == [None, *range(len(trace.nodes) - 1)], "each message once"
    # Gemini CLI sets a temperature, which these two models refuse. The gateway then leaves it out.
    assert [it for it in provider.refusals if name != "gemini-cli" or not re.search("temperature|top_[pk]", it)] == []
    assert provider.losses == []


@pytest.mark.parametrize("name", [*OTHER_APIS, "pi"])
async def test_an_agent_calls_again_after_a_stream_that_breaks(name, preset_seat):
    def script(conversation):
        return ErrorInside(after=Reply("Lost " * 20_000)) if len(provider.requests) == 1 else "Found."

    with strict(*(("anthropic", script) if name == "pi" else ("openrouter", script))) as provider:
        attempt = await Attempt("Say it.", agent=preset_seat(name, **provider.seat))
    assert [bool(call.error) for call in attempt.trace.calls] == [True, False]
    assert attempt.replies == ["Found."]


@pytest.mark.parametrize("name", ["claude-code", "codex", "pi"])
async def test_an_agent_compacts_its_context_when_the_endpoint_says_that_it_is_full(name, preset_seat):
    prompts, full = [f"Note {number}: {'word ' * 9000}" for number in range(3)], []

    def script(conversation):
        if "The last one" in " ".join(message.text for message in news(conversation)) and not full:
            full.append(len(provider.requests))
            return HttpError("context")
        return "Noted."

    with strict("ollama", script, "messages" if name == "pi" else "chat") as provider:
        attempt = await Attempt(*prompts, "The last one.", "One more.", agent=preset_seat(name, **provider.seat))
    if name == "codex":
        # It ends the turn, and would compact at the start of the next. A full context ends the rollout before that.
        assert (attempt.trace.stop_condition, attempt.replies[-1]) == ("context_length", "")
        assert "ran out of room" in json.dumps([event.data for event in attempt.events()])
    else:
        sizes = [call.usage for call in attempt.trace.calls]
        assert (attempt.trace.stop_condition, attempt.replies[-2:]) == ("agent_completed", ["Noted."] * 2)
        assert sizes[-1].input_tokens < sizes[2].input_tokens


async def test_codex_uses_its_custom_tool_and_finds_a_namespace_through_chat_completions(preset_seat):
    steps = [
        Call("apply_patch", {"input": "*** Begin Patch\n*** Add File: a.txt\n+hi\n*** End Patch\n"}),
        Call("tool_search", {"query": "count_stock"}),
        Call("mcp__near__count_stock", {"item": "bolts"}),
    ]

    def script(conversation):
        return Reply(calls=[steps.pop(0)]) if steps else f"Got {conversation.messages[-1].text}"

    taskset = {"mcp_servers": {"near": {"command": ["{python}", STOCK_SERVER]}}, "verify": {"command": "grep hi a.txt"}}
    # Codex offers these tools only to a model that it knows, and this server answers to any name.
    with strict("sglang", script, "chat") as provider:
        attempt = await Attempt(
            "go", agent=preset_seat("codex", **provider.seat | {"model": "gpt-5.5"}), taskset=taskset
        )
    assert ("412" in attempt.replies[0], attempt.trace.info["verify"]["exit_code"], provider.refusals) == (True, 0, [])
