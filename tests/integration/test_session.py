"""ACP sessions, over real pipes."""

import asyncio
import json
import sys

import pytest

from rollstream.configs.harness import MetadataConfig
from rollstream.workers import SessionContext, make_agent
from rollstream.workers.harnesses.transcript import STDERR_TAIL_BYTES, Transcript
from rollstream.workers.redaction import Redactor
from rollstream.workers.session.events import MAX_PENDING_BYTES, EventBuffer

from ..support.project import puppet_seat
from ..support.rollouts import Attempt
from ..support.world import eventually


def hooks(**code):
    return {"harness": {"env": {f"PUPPET_{name.upper()}": text for name, text in code.items()}}}


async def test_all_turns_share_one_process_and_one_session():
    from acp import schema

    attempt = await Attempt("kept = os.urandom(4).hex(); say(kept)", "say(kept)", "say(json.dumps(received))")
    first, second, received = attempt.replies
    assert first == second
    messages = json.loads(received)
    assert [message["method"] for message in messages] == ["initialize", "session/new", *["session/prompt"] * 3]
    for message, model in zip(
        messages, (schema.InitializeRequest, schema.NewSessionRequest, schema.PromptRequest), strict=False
    ):
        model.model_validate(message["params"])
    assert [(event.type, event.turn) for event in attempt.events()] == [
        (kind, turn) for turn in range(3) for kind in ("turn.started", "update", "turn.ended")
    ]
    assert attempt.trace.stop_condition == "agent_completed"


SDK_AGENT = """
import asyncio, acp
from acp import schema

class Agent:
    def on_connect(self, client):
        self.client = client
    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=protocol_version)
    async def new_session(self, **_):
        return schema.NewSessionResponse(session_id="sdk")
    async def prompt(self, prompt, session_id, **_):
        options = [schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once")]
        tool = schema.ToolCallUpdate(tool_call_id="t")
        answer = await self.client.request_permission(options=options, session_id=session_id, tool_call=tool)
        text = schema.TextContentBlock(type="text", text=f"{prompt[0].text} {answer.outcome.option_id}")
        chunk = schema.AgentMessageChunk(session_update="agent_message_chunk", content=text)
        await self.client.session_update(session_id=session_id, update=chunk)
        return schema.PromptResponse(stop_reason="end_turn")

asyncio.run(acp.run_agent(Agent()))
"""


@pytest.mark.slow
async def test_an_agent_written_with_the_official_sdk_works():
    attempt = await Attempt("one", "two", agent={"harness": {"command": [sys.executable, "-c", SDK_AGENT]}})
    assert attempt.replies == ["one yes", "two yes"]


async def test_the_agent_gets_a_fresh_folder_and_a_minimal_environment(model, monkeypatch):
    for name in ("REDIS_URL", "MY_KEY", "FORWARDED", "UNRELATED"):
        monkeypatch.setenv(name, f"value-of-{name}")
    seat = {"model": "m", "client": {"base_url": model.url, "api_key_var": "MY_KEY"}}
    harness = {"env": {"DEBUG": "1"}, "forward_env": ["FORWARDED"]}
    code = "say(json.dumps([dict(os.environ), os.getcwd(), os.listdir(), os.listdir(os.environ['HOME'])]))"
    attempt = await Attempt(code, data={"files": {"a/b.txt": "x"}}, agent=seat | {"harness": harness})
    env, cwd, files, home = json.loads(attempt.replies[0])
    model_variables = {f"{a}_{b}" for a in ("OPENAI", "ANTHROPIC") for b in ("BASE_URL", "API_KEY", "MODEL")}
    model_variables |= {"GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "GEMINI_MODEL"}
    assert env.keys() == {"PATH", "HOME", "TMPDIR", "LANG", "DEBUG", "FORWARDED"} | model_variables
    assert (files, home, env["FORWARDED"], env["OPENAI_API_KEY"]) == (["a"], [], "[redacted]", "[redacted]")
    assert env["OPENAI_BASE_URL"] == env["ANTHROPIC_BASE_URL"] + "/v1" != model.url
    assert attempt.trace.runtime.id in cwd


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [
        (["reject_once", "allow_always", "allow_once"], {"outcome": "selected", "optionId": "2"}),
        (["allow_always", "reject_once"], {"outcome": "selected", "optionId": "0"}),
        (["novel", "reject_once"], {"outcome": "selected", "optionId": "1"}),
        ([], {"outcome": "cancelled"}),
    ],
)
async def test_permission_is_answered_by_kind(kinds, chosen):
    options = [{"optionId": str(index), "kind": kind, "name": "Allow"} for index, kind in enumerate(kinds)]
    attempt = await Attempt(f"say(json.dumps(ask('session/request_permission', options={options})['result']))")
    assert json.loads(attempt.replies[0]) == {"outcome": chosen}


async def test_the_system_prompt_leads_the_first_prompt_only():
    code = "say([block['text'][:9] for block in received[-1]['params']['prompt']][:-1])"
    attempt = await Attempt(code, code, data={"system_prompt": "Be brief."})
    assert attempt.replies == ["['Be brief.']", "[]"]


async def test_nodes_come_from_updates_when_the_gateway_saw_no_call():
    attempt = await Attempt(
        "update('agent_thought_chunk', content={'type': 'text', 'text': 'hm'}); say('Look', messageId='a');"
        "update('tool_call', toolCallId='t', title='ls', rawInput={});"
        "update('tool_call_update', toolCallId='t', rawInput={'path': '.'});"
        "update('tool_call_update', toolCallId='t', status='completed', rawOutput='a.txt');"
        "say('One ', messageId='b'); say('file', messageId='b')"
    )
    call = {"id": "t", "name": "ls", "arguments": '{"path":"."}'}
    assert [node.model_dump() for node in attempt.trace.nodes[1:]] == [
        {
            "parent": 0,
            "sampled": True,
            "message": {"role": "assistant", "content": "Look", "reasoning_content": "hm", "tool_calls": [call]},
        },
        {"parent": 1, "sampled": False, "message": {"role": "tool", "content": "a.txt", "tool_call_id": "t"}},
        {"parent": 2, "sampled": True, "message": {"role": "assistant", "content": "One file"}},
    ]
    assert attempt.replies == ["One file"]


async def test_without_message_ids_a_tool_call_ends_a_message():
    tool = "update('tool_call', toolCallId='t');"
    attempt = await Attempt(f"say('Step 1'); {tool} say('4'); say('2')", f"say('42'); {tool} say(' ')")
    assert attempt.replies == ["42", "42 "]


async def test_closing_cancels_a_pending_prompt_first_and_survives_cancellation(tmp_path):
    agent = make_agent(puppet_seat(**hooks(exit="time.sleep(0.2); update('plan', entries=[])")))
    transcript = Transcript(EventBuffer(Redactor(), lambda: None), MetadataConfig(), None)
    box = agent.new_box()
    await box.start()
    try:
        session = await agent.harness.open_session(SessionContext(box, agent.config.harness.env, None, transcript))
        code = (
            f"write({str(tmp_path / 'up')!r}, ''); say(receive()['method']);"
            "say(ask('session/request_permission', options=[{'optionId': 'y', 'kind': 'allow_once'}])['result']);"
            "respond('cancelled')"
        )
        turn = asyncio.create_task(session.turn(code))
        await eventually((tmp_path / "up").exists)
        closing = asyncio.create_task(session.close())
        await asyncio.sleep(0)
        closing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await closing
        assert transcript.info()["updates_outside_turns"] == [{"sessionUpdate": "plan", "entries": []}]
        await asyncio.gather(session.close(), session.close())
        assert await turn == "cancelled"
        assert transcript.turns[0].reply == "session/cancel{'outcome': {'outcome': 'cancelled'}}"
        with pytest.raises(RuntimeError, match="closed"):
            await session.turn("say(1)")
    finally:
        await box.close()


@pytest.mark.parametrize("reason", ["max_tokens", "max_turn_requests", "refusal"])
async def test_a_spent_budget_ends_the_turns_and_is_judged(reason):
    attempt = await Attempt(f"say('part'); respond({reason!r})", "say('never')")
    assert (attempt.replies, attempt.trace.stop_condition) == (["part"], reason)


@pytest.mark.parametrize(
    ("code", "kind", "expected"),
    [
        ("print('boom', file=sys.stderr); os._exit(3)", "AgentCrashed", "exited with code 3; its stderr ends:\nboom"),
        ("os.kill(os.getpid(), 9)", "AgentCrashed", "killed by signal 9"),
        (
            "os.system('sleep 600 &'); print('bye', file=sys.stderr); os._exit(4)",
            "AgentCrashed",
            "code 4; its stderr ends:\nbye",
        ),
        ("send(id=prompt_id, error={'code': -32603, 'message': 'sad'}); prompt_id = None", "AgentCrashed", "sad"),
        ("respond(None)", "ProtocolError", "no stopReason"),
        ("respond('cancelled')", "ProtocolError", "nobody had cancelled"),
        ("send(id=prompt_id, result=7); prompt_id = None", "ProtocolError", "no result object"),
        ("say('x' * 17 * 2**20)", "LimitExceeded", "over the limit of 16 MiB"),
        ("while True: raw(b'x' * 2**20)", "LimitExceeded", "over the limit of 16 MiB"),
        pytest.param(
            "while True: say('x' * 2**20)",
            "LimitExceeded",
            "exceeded the limit of 67,108,864 bytes",
            marks=pytest.mark.slow,
        ),
    ],
)
async def test_a_broken_agent_is_an_error_and_is_not_run_again(code, kind, expected):
    attempt = await Attempt(code)
    assert (attempt.error.type, attempt.remedy, attempt.trace.reward) == (kind, "none", None)
    assert expected in attempt.error.message
    assert len(attempt.line) < 100_000


async def test_a_missing_agent_or_variable_calls_for_stopping_the_run():
    for harness, name in (({"command": ["no-such-agent"]}, "no-such-agent"), ({"forward_env": ["UNSET_"]}, "UNSET_")):
        attempt = await Attempt("say(1)", agent={"harness": harness})
        assert (attempt.error.type, attempt.remedy) == ("NotInstalled", "stop")
        assert name in attempt.error.message


async def test_an_agent_that_dies_before_it_answers_calls_for_stopping_the_run():
    attempt = await Attempt("say(1)", agent={"harness": {"command": [sys.executable, "mistyped.py"]}})
    assert (attempt.error.type, attempt.remedy, "mistyped.py" in attempt.error.message) == (
        "AgentDidNotStart",
        "stop",
        True,
    )


async def test_an_agent_silent_at_initialize_is_bounded():
    seat = {"harness": {"command": ["sh", "-c", "echo loading >&2; sleep 600"]}, "timeout": {"setup": 2}}
    attempt = await Attempt("say(1)", agent=seat)
    assert (attempt.error.type, attempt.trace.is_timeout) == ("SetupError", False)
    assert "took over 2 s (env.agent.timeout.setup); if it does not speak ACP" in attempt.error.message
    assert attempt.error.message.endswith("its stderr ends:\nloading")


async def test_an_agent_that_never_exits_keeps_its_result():
    stubborn = hooks(close="pass", exit="import signal; signal.signal(15, signal.SIG_IGN); time.sleep(600)")
    assert (await Attempt("say('ok')", agent=stubborn)).replies == ["ok"]


async def test_much_stderr_leaves_a_bounded_tail():
    attempt = await Attempt("sys.stderr.write('e' * 5_000_000 + 'END'); sys.stderr.flush(); say('ok')")
    stderr = attempt.trace.info["stderr"]
    assert (attempt.replies, len(stderr), stderr[-3:]) == (["ok"], STDERR_TAIL_BYTES, "END")


async def test_a_large_update_is_intact_in_the_trace_and_cut_in_the_events():
    attempt = await Attempt("say('x' * 5_000_000)")
    assert attempt.replies == ["x" * 5_000_000]
    assert attempt.events("update")[0].data["truncated"] > 5_000_000


async def test_events_that_redis_does_not_take_are_bounded():
    attempt = await Attempt("for _ in range(5000): update('plan', entries=['x' * 2000])")
    events = attempt.buffer.pending()
    assert sum(len(event.data) for event in events) < 1.1 * MAX_PENDING_BYTES
    assert (events[-1].type, events[-1].seq) == ("turn.ended", 5003)


async def test_junk_is_passed_over_and_the_trace_says_so():
    attempt = await Attempt(
        "raw('Loading...'); raw('42'); raw('[' * 100000); raw(''); update('novel', x=float('nan'));"
        "send(method='session/update', params=[]); send(method='_auth/status'); send(id=99, result={});"
        "say(ask('fs/read_text_file')['error']['code']); respond('paused')"
    )
    ignored = attempt.trace.info["ignored"]
    assert attempt.replies == ["-32601"]
    assert ignored["counts"] == {
        "not_json_rpc": 4,
        "unknown_update": 1,
        "malformed_update": 1,
        "unknown_method": 2,
        "unknown_stop_reason": 1,
    }
    assert ignored["examples"][0] == {"kind": "not_json_rpc", "text": "Loading..."}
    assert attempt.events("update")[0].data == {"sessionUpdate": "novel", "x": None}


async def test_text_cut_in_the_middle_of_a_character_is_stored_and_loads_back():
    line = json.dumps(
        {
            "method": "session/update",
            "params": {"update": {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "é"}}},
        },
        ensure_ascii=False,
    ).encode()
    cut = line.index(b"\xa9")
    attempt = await Attempt(
        r"say('a\ud83d'); say('\ude00'); say('b\ud83d')",
        f"raw({line[:cut]!r}); time.sleep(0.05); raw({line[cut:]!r} + b'\\n');"
        f"raw({line[:cut] + line[cut + 1 :]!r} + b'\\n')",
    )
    assert attempt.replies == ["a😀b\ufffd", "é\ufffd"]
    assert json.loads(attempt.line.decode())["root_reply"] == "é\ufffd"


async def test_a_failed_teardown_is_noted_and_hides_nothing(monkeypatch):
    from rollstream.workers.runtimes.subprocess import SubprocessRuntime

    close = SubprocessRuntime.close

    async def close_and_fail(box):
        await close(box)
        raise OSError("device busy")

    monkeypatch.setattr(SubprocessRuntime, "close", close_and_fail)
    good, bad = await Attempt("say('ok')"), await Attempt("os._exit(3)")
    assert (good.replies, bad.error.type) == (["ok"], "AgentCrashed")
    assert good.trace.info["teardown_errors"] == bad.trace.info["teardown_errors"] == ["the box: OSError: device busy"]


async def test_a_timeout_inside_the_harness_is_an_error_and_not_a_spent_budget(monkeypatch):
    async def time_out(*_):
        await asyncio.wait_for(asyncio.Event().wait(), 0.01)

    monkeypatch.setattr("rollstream.workers.harnesses.base.HarnessSession.turn", time_out)
    attempt = await Attempt("say('42')")
    assert (attempt.error.type, attempt.trace.is_timeout) == ("TimeoutError", False)
