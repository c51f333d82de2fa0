"""What a rollout records so that it can be read in order, live and afterwards."""

import sys

from rollstream.cli.conversation import conversation
from rollstream.cli.dashboard.live_trace import TOO_LARGE, live_traces

from ..support.rollouts import Attempt
from ..support.world import ROOT

FRESH_CALL = f"import runpy, sys; print('>', runpy.run_path({str(ROOT / 'tests/support/puppet.py')!r})['chat']('?'))"


async def test_a_command_agents_calls_keep_their_turns_though_they_are_equal_and_lack_the_prompt(model):
    harness = {"id": "command", "command": [sys.executable, "-c", FRESH_CALL], "metadata": None}
    trace = (await Attempt("one", "two", agent=model.seat | {"harness": harness})).trace
    assert ([call.turn for call in trace.calls], len(trace.nodes)) == ([0, 1], 2)
    told = [(it.turn, [step.message.content for step in it.steps]) for it in conversation(trace).sections]
    assert told == [(1, ["one", "?", "?", "> ?\n"]), (2, ["two", "?", "?", "> ?\n"])]


async def test_an_event_that_is_too_large_still_names_its_call_and_holds_no_secret(model):
    prompt = "update('tool_call', toolCallId='a', title=os.environ['OPENAI_API_KEY'], rawInput={'text': 'x' * 70_000})"
    attempt = await Attempt(f"{prompt}; say('y' * 70_000)", agent=model.seat)
    data = attempt.events("update")[0].data
    assert (data["title"], data["left_out"], "rawInput" in data) == ("[redacted]", ["rawInput"], False)
    events = [
        {"type": it.type, "turn": "" if it.turn is None else str(it.turn), "attempt": "1", "data": it.data}
        for it in attempt.buffer.pending()
    ]
    [trace] = live_traces(attempt.spec, "0-0", b"", events)
    _, call, reply = conversation(trace).steps
    assert (call.tools[0].anchor, TOO_LARGE in call.tools[0].call.arguments) == ("call-a", True)
    assert (reply.message.content, trace.turns[0].stop_reason) == (TOO_LARGE, "end_turn")
