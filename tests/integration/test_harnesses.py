"""The `command` harness and our own `bash` agent."""

import asyncio
import json
import os
import sys

import pytest

from rollstream.workers.harnesses.bash import AGENT_FOLDER

from ..support.model import bash_call, last_text
from ..support.rollouts import BASH, Attempt
from ..support.world import eventually, processes_of


def command(*argv, **seat):
    return {"harness": {"id": "command", "command": list(argv)}, **seat}


async def test_a_command_gets_the_prompt_on_stdin_and_its_stdout_is_the_reply_byte_for_byte():
    text = "  é\r\n$(id) `id`\n\n" + "😀" * 100_000
    assert (await Attempt(text, agent=command("cat"))).replies == [text]


async def test_a_command_is_launched_again_on_the_conversation_in_the_same_workspace():
    script = 'if [ -e seen ]; then cat "$ROLLSTREAM_CONVERSATION"; else touch seen; echo first; fi'
    attempt = await Attempt("one", "two", data={"system_prompt": "rules"}, agent=command("sh", "-c", script))
    conversation = [(message["role"], message["content"]) for message in json.loads(attempt.replies[1])]
    assert conversation == [("system", "rules"), ("user", "one"), ("assistant", "first\n"), ("user", "two")]


async def test_a_command_that_fails_is_an_error_and_one_that_times_out_is_judged():
    failed = await Attempt("x" * 10**6, agent=command("sh", "-c", "echo why >&2; exit 5"))
    assert failed.error.message == "the agent exited with code 5; its stderr ends:\nwhy"
    slow = await Attempt("x", agent=command("sh", "-c", "echo so far; sleep 600", timeout={"rollout": 2}))
    assert (slow.replies, slow.trace.is_timeout) == (["so far\n"], True)
    assert (await Attempt("x", agent=command("yes"))).error.type == "LimitExceeded"


def run_the_prompt(request):
    """A model that runs the user's text as a command, and replies with the output."""
    if request["messages"][-1]["role"] == "user":
        return bash_call(last_text(request), f"call_{len(request['messages'])}") | {"content": "Let me see."}
    return last_text(request) or "(nothing)"


async def shell(model, *commands, **harness):
    model.answer = run_the_prompt
    return await Attempt(*commands, agent=model.seat | {"harness": BASH["harness"] | harness})


async def test_the_shells_state_lasts_across_turns(model):
    attempt = await shell(model, "mkdir sub; cd sub; NAME=kept; f() { echo $NAME; }", 'f; basename "$PWD"')
    assert attempt.replies == ["(nothing)", "kept\nsub\n"]
    roles = [node.message.role for node in attempt.trace.nodes]
    assert roles == ["system", *["user", "assistant", "tool", "assistant"] * 2]
    assert [node.parent for node in attempt.trace.nodes] == [None, *range(8)]
    assert [tool["name"] for tool in attempt.trace.tools] == ["bash"]


async def test_the_shell_survives_what_models_type(model):
    cases = {
        "X=1; echo 'it'\"'\"'s' >&2; false": "it's\n\n[exit status 1]",
        "echo 'open": "[exit status 2]",
        "cat; read line; printf 'no newline'": "no newline",
        "cat <<'END'\n$X\nEND": "$X\n",
        "printf '\\xff'": "\ufffd",
        "sleep 600 & echo ${OPENAI_API_KEY:-hidden} $X": "hidden 1\n",
        "seq 200000": "199999\n200000\n",
        "exec >/dev/null 2>&1; set -x": "(nothing)",
        "exit 7": "[the shell exited with status 7; the next command gets a new one]",
        "echo again": "again\n",
    }
    replies = (await shell(model, *cases)).replies
    assert [reply[-len(ending) :] for reply, ending in zip(replies, cases.values(), strict=True)] == list(
        cases.values()
    )
    assert "bytes left out" in replies[6]
    assert len(replies[6]) < 17_000


async def test_a_command_past_its_timeout_is_ended_with_its_jobs(model):
    attempt = await shell(
        model, "echo begun; (sleep 3; touch late) | cat", "sleep 0.7", "sleep 0.7; ls", tool_timeout=2
    )
    assert attempt.replies == [
        "begun\n\n[stopped after 2 seconds; the next command gets a new shell]",
        *["(nothing)"] * 2,
    ]


async def test_a_malformed_tool_call_is_explained_to_the_model(model):
    broken = {"tool_calls": [{"id": "c", "type": "function", "function": {"name": "bash", "arguments": "{oops"}}]}
    model.answer = lambda request: broken if len(request["messages"]) == 2 else last_text(request)
    attempt = await Attempt("go", data={"system_prompt": "Own rules.\r\n"}, agent=model.seat | BASH)
    assert attempt.replies == ['The only tool is bash, and it takes {"command": "..."}.']
    assert model.requests[0]["messages"] == [
        {"role": "system", "content": "Own rules.\r\n"},
        {"role": "user", "content": "go"},
    ]


async def test_an_answer_cut_at_max_tokens_is_judged_as_it_stands(model):
    model.answer = lambda _: {"content": "The answer is", "finish_reason": "length"}
    attempt = await Attempt("go", agent=model.seat | BASH)
    assert (attempt.replies, attempt.trace.stop_condition) == (["The answer is"], "max_tokens")


@pytest.mark.parametrize("during", ["a command", "a model call"])
@pytest.mark.slow
async def test_the_official_client_can_drive_and_cancel_it(model, tmp_path, during, open_route):
    import acp

    class Client:
        text = ""

        async def session_update(self, session_id, update, **_):
            if update.session_update == "agent_message_chunk":
                self.text += update.content.text

    def sleepers():
        return [process for process in processes_of(tmp_path) if process.name() == "sleep"]

    route, origin = await open_route()
    client, env = Client(), route.environment(origin) | {"PATH": os.environ["PATH"]}
    model.answer = run_the_prompt if during == "a command" else model.stay_silent
    async with acp.spawn_agent_process(client, sys.executable, str(AGENT_FOLDER), env=env) as (agent, _):
        await agent.initialize(protocol_version=1)
        session = (await agent.new_session(cwd=str(tmp_path), mcp_servers=[])).session_id

        def prompt(text):
            return agent.prompt(session_id=session, prompt=[acp.schema.TextContentBlock(type="text", text=text)])

        pending = asyncio.create_task(prompt("sleep 600"))
        await eventually(sleepers if during == "a command" else lambda: model.requests)
        await agent.cancel(session_id=session)
        assert (await pending).stop_reason == "cancelled"
        await eventually(lambda: not sleepers())
        model.answer = run_the_prompt
        assert (await prompt("echo alive")).stop_reason == "end_turn"
    assert client.text.endswith("alive\n")
