"""`_meta`: its order, its turn, and late updates. The tests check what a wait recorded, and never time it."""

import asyncio
import base64
import json

import pytest

from rollstream.schemas import MissingAcpMeta

from ..support.rollouts import Attempt

LONG = 1000  # A wait that would outlast the test's own timeout.
END = {"namespace": "ns", "match": {"phase": "over"}, "unless": {"more": False}}


def window(env=None, **metadata):
    return {"harness": {"metadata": metadata, "env": env or {}}}


async def test_every_carrier_is_kept_in_wire_order_by_namespace_and_turn():
    hooks = {
        "PUPPET_NEW": "meta('before the session')",
        "PUPPET_CLOSE": "send(id=received[-1]['id'], result={'_meta': {'ns': 'on close'}})",
        "PUPPET_EXIT": "meta('at exit')",
    }
    attempt = await Attempt(
        "meta({'n': 1}); meta({'n': 1}); say('a', _meta={'ns': None, 'other': [1]});"
        "send(method='session/update', params={'update': {'sessionUpdate': 'plan'}, '_meta': {'update': 'params'}});"
        "send(method='_vendor/note', params={'_meta': {'other': 2}}); respond(_meta={'ns': 'response'})",
        "update('tool_call', toolCallId='t', _meta={'ns': 'second turn'}); update('plan', _meta='no object')",
        agent=window(hooks),
    )
    trace = attempt.trace
    history = ["before the session", {"n": 1}, {"n": 1}, None, "response", "second turn", "on close", "at exit"]
    assert trace.info["acp_meta"] == {"ns": history, "other": [[1], 2], "update": ["params"]}
    assert [turn.meta for turn in trace.turns] == [{"ns": [1, 2, 3, 4], "other": [0, 1], "update": [0]}, {"ns": [5]}]
    assert (trace.meta("ns"), trace.meta("ns", turn=0), trace.meta("ns", -1)) == (
        history,
        history[1:5],
        ["second turn"],
    )
    published = [
        (event.turn, event.data["value"]) for event in attempt.events("meta") if event.data["namespace"] == "ns"
    ]
    assert published == list(zip([None, 0, 0, 0, 0, 1, None, None], history, strict=True))
    for missing in (("absent",), ("other", 1), ("ns", 2)):
        with pytest.raises(RuntimeError, match=repr(missing[0])) as error:
            trace.meta(*missing)
        assert error.type is MissingAcpMeta


async def test_a_burst_keeps_its_order():
    attempt = await Attempt("for n in range(3000): meta(n)")
    assert attempt.trace.meta("ns", turn=0) == list(range(3000))


async def test_with_no_meta_nothing_else_about_a_trace_changes():
    prompt = "say('ok', **json.loads(os.environ['EXTRA']))"
    plain, tagged = [
        (await Attempt(prompt, agent=window({"EXTRA": json.dumps(extra)}))).trace.model_dump(
            exclude={"id", "timing", "agent"}
        )
        for extra in ({"_meta": {}}, {"_meta": {"ns": 1}})
    ]
    assert (tagged["info"].pop("acp_meta"), tagged["turns"][0].pop("meta")) == ({"ns": [1]}, {"ns": [0]})
    assert plain == tagged


async def test_text_and_a_first_event_300_ms_late_belong_to_their_turn():
    late = "say('a'); respond(); time.sleep(0.3); say('b'); meta('late')"
    attempt = await Attempt(late, "say('c'); meta('second')", agent=window(grace=LONG))
    assert attempt.replies == ["ab", "c"]
    assert [attempt.trace.meta("ns", turn) for turn in (0, 1)] == [["late"], ["second"]]


LATE_TEXT = {
    "metadata, then text": "meta(1); say('ye'); respond(); later(0.3, 's')",
    "metadata inside the text": "say('y'); meta(1); say('e'); respond(); later(0.3, 's')",
    "the whole reply": "meta(1); respond(); later(0.3, 'yes')",
    "two chunks": "meta(1); say('y'); respond(); later(0.3, 'e'); later(0.7, 's')",
}


async def test_late_text_belongs_to_its_turn_although_the_turn_has_had_metadata():
    # The timers die with the agent, as an asynchronous agent's do, so only a wait can catch the last turn's text.
    timers = (
        "import threading\n"
        "def later(seconds, text): timer = threading.Timer(seconds, say, [text]); timer.daemon = True; timer.start()"
    )
    seat = window({"PUPPET_START": timers}, grace=1)
    attempts = await asyncio.gather(*(Attempt(code, code, agent=seat) for code in LATE_TEXT.values()))
    replies = {name: attempt.replies for name, attempt in zip(LATE_TEXT, attempts, strict=True)}
    assert replies == {name: ["yes", "yes"] for name in LATE_TEXT}


async def test_metadata_after_the_text_ends_the_turn_once_settle_has_passed():
    late = "say('ye'); meta(1); respond(); time.sleep(0.5); meta(2); say('s')"
    trace = (await Attempt(late, agent=window(grace=LONG, settle=0))).trace
    assert (trace.meta("ns", turn=0), trace.last_reply) == ([1], "yes")


@pytest.mark.parametrize("grace", [0, 0.05])
async def test_text_that_comes_before_the_agents_exit_ends_the_last_reply(grace):
    trace = (await Attempt("meta(1); say('ye')", agent=window({"PUPPET_EXIT": "say('s')"}, grace=grace))).trace
    assert (trace.last_reply, trace.root_reply, trace.nodes[-1].message.content) == ("yes", "yes", "yes")


async def test_text_after_a_cancelled_turn_is_not_judged():
    seat = window({"PUPPET_EXIT": "say('s')"}) | {"timeout": {"rollout": 0.3}}
    assert (await Attempt("say('ye'); until_cancelled()", agent=seat)).replies == ["ye"]


async def test_only_session_info_metadata_ends_the_grace():
    code = "say('a', _meta={'ns': 1}); update('session_info_update', title='t'); respond(); time.sleep(0.3); meta(2)"
    assert (await Attempt(code, agent=window(grace=LONG))).trace.meta("ns", turn=0) == [1, 2]


async def test_each_update_renews_the_settle_for_a_trailing_event():
    code = "meta(0); respond()\nfor n in range(1, 6): time.sleep(0.3); update('plan', _meta={'ns': n})"
    assert (await Attempt(code, agent=window(grace=LONG, settle=1))).trace.meta("ns", turn=0) == list(range(6))


async def test_a_turn_that_has_metadata_does_not_wait_out_the_grace():
    attempt = await Attempt("meta(1)", "meta(2)", agent=window(grace=LONG))
    assert attempt.trace.stop_condition == "agent_completed"


@pytest.mark.parametrize("first", ["pass", "meta(0)"])
async def test_the_grace_is_a_ceiling_for_an_agent_that_never_falls_silent(first):
    chatter = "import select\nwhile not select.select([0], [], [], 0.01)[0]: update('plan')"
    seat = window(grace=0.5, settle=LONG)
    assert (await Attempt(f"{first}; respond()\n{chatter}", agent=seat)).trace.stop_condition == "agent_completed"


async def test_the_grace_does_not_use_up_the_agents_time():
    attempt = await Attempt("say('a')", "say('b')", agent=window(grace=1.5) | {"timeout": {"rollout": 1.4}})
    assert (attempt.replies, attempt.trace.is_timeout) == (["a", "b"], False)


async def test_with_no_grace_a_late_event_is_still_recorded_but_in_no_turn():
    attempt = await Attempt("say('a'); respond(); receive(); meta('late')", agent=window(grace=0))
    assert (attempt.replies, attempt.trace.meta("ns"), attempt.trace.turns[0].meta) == (["a"], ["late"], {})


async def test_updates_before_the_first_prompt_are_in_the_stream_and_the_trace_but_not_in_a_reply():
    hooks = {"PUPPET_NEW": "say('early')", "PUPPET_GREET": "say(' hello')"}
    attempt = await Attempt("say('ok'); meta(1)", agent=window(hooks, grace=LONG, settle=0.5))
    assert attempt.replies == ["ok"]
    assert [update["content"]["text"] for update in attempt.trace.info["updates_outside_turns"]] == ["early", " hello"]
    assert (attempt.events("update")[0].turn, attempt.events("update")[0].data["content"]["text"]) == (
        None,
        "early hello",
    )


async def test_text_between_turns_belongs_to_the_turn_before():
    one_write = "lines, write_out, raw = [], raw, lambda line: lines.append(line); respond(); say('between');"
    attempt = await Attempt(f"say('a'); {one_write} raw = write_out; raw('\\n'.join(lines))", "say('b')")
    assert (attempt.replies, len(attempt.trace.info["updates_outside_turns"])) == (["abetween", "b"], 1)
    texts = [(event.turn, event.data["content"]["text"]) for event in attempt.events("update")]
    assert texts == [(0, "a"), (None, "between"), (1, "b")]


async def test_a_named_end_of_turn_event_is_awaited_whatever_the_grace():
    attempt = await Attempt(
        "meta({'phase': 'busy'}); meta({'phase': 'over'}, 'other'); respond();"
        "time.sleep(0.3); say('late'); meta({'phase': 'over'})",
        "meta({'phase': 'over', 'early': True})",
        "meta({'more': False})",
        agent=window(grace=0, end_of_turn=END),
    )
    assert attempt.replies == ["late", "", ""]
    assert attempt.trace.meta("ns", turn=0) == [{"phase": "busy"}, {"phase": "over"}]


async def test_an_end_of_turn_event_that_never_comes_ends_at_the_timeout_or_the_exit():
    silent = await Attempt("say('a')", agent=window(end_of_turn=END) | {"timeout": {"rollout": 1}})
    assert (silent.replies, silent.trace.is_timeout) == (["a"], True)
    assert (await Attempt("respond(); os._exit(1)", agent=window(end_of_turn=END))).error.type == "AgentCrashed"


@pytest.mark.parametrize("when", ["", "respond(); ", "respond(); receive(); "])
async def test_passing_the_size_limit_is_an_error_whenever_it_happens(when):
    attempt = await Attempt(f"{when}meta('x' * 2000)", agent=window(grace=0.2, max_bytes=1000))
    assert attempt.error.type == "LimitExceeded"
    assert "harness.metadata.max_bytes" in attempt.error.message


async def test_no_secret_reaches_a_trace_or_an_event(model, monkeypatch, tmp_path):
    monkeypatch.setenv("FORWARDED", 'forwarded "value"\n')
    code = (
        f"key, other = os.environ['OPENAI_API_KEY'], os.environ['FORWARDED'].strip()\n"
        f"write({str(tmp_path / 'key')!r}, key)\n"
        "meta({key: [other]}, key); raw(key); print(key, file=sys.stderr); write('out', key); chat(key + other)\n"
        "update('tool_call', toolCallId='t', rawInput={'other': other})\n"
        "write('binary', b'\\xff' + key.encode(), 'wb'); raw('x' * 950 + ' ' + key)\n"
        "for letter in key: say(letter, _meta={'ns': 1}); update('usage_update')"
    )
    taskset = {"artifacts": ["out", "binary"], "verify": {"command": "cat out"}}
    attempt = await Attempt(code, agent=model.seat | {"harness": {"forward_env": ["FORWARDED"]}}, taskset=taskset)
    streamed = "".join(event.data.get("content", {}).get("text", "") for event in attempt.events("update"))
    everything = attempt.line.decode() + str(attempt.events()) + streamed
    assert (tmp_path / "key").read_text()[3:20] not in everything
    assert base64.b64decode(attempt.trace.info["artifacts"]["binary"]["base64"]) == b"\xff[redacted]"
    assert "forwarded " not in everything
    assert attempt.replies == [streamed] == [attempt.trace.info["verify"]["stdout"]] == ["[redacted]"]
