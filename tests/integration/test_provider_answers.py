"""Answers as real providers write them: which are judged, and which are the provider's failure."""

import json

import pytest

from rollstream.schemas.messages import Message, Usage

from ..support.model import SSE, Raw, bash_call, event, render, stream_of
from ..support.rollouts import BASH, Attempt

DONE = "data: [DONE]\n\n"
NO_TOKENS = {"prompt_tokens": 10, "completion_tokens": 0, "total_tokens": 10}
REQUESTS = {
    "/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
    "/messages": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9},
    "/responses": {"input": "hi"},
}


async def ending_with(model, path, stream, reason, text="The answer is 4", tokens=4):
    """Run an agent that ignores what the model answers, with a model whose answer has that finish reason."""

    def answer(request):
        said = Message(role="assistant", content=text)
        body = render(path, request, said, Usage(prompt_tokens=10, completion_tokens=tokens))
        if reason:
            body = body.replace('"stop"', f'"{reason}"').replace('"end_turn"', f'"{reason}"')
            body = body.replace('"usage": {"in', f'"incomplete_details": {{"reason": "{reason}"}}, "usage": {{"in')
        return Raw(200, body, SSE if stream else {})

    model.answer = answer
    request = REQUESTS[path] | {"model": "m", "stream": stream}
    return await Attempt(f"call({request!r}, '/v1{path}'); say('42')", agent=model.seat)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/chat/completions", "insufficient_system_resource"),
        ("/chat/completions", "network_error"),
        ("/messages", "a_word_of_next_year"),
        ("/responses", "aborted"),
    ],
)
async def test_an_unknown_finish_reason_is_the_providers_failure(model, path, reason, stream):
    attempt = await ending_with(model, path, stream, reason)
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")
    assert reason in attempt.trace.calls[0].error.message


@pytest.mark.parametrize(
    ("path", "reason", "recorded"),
    [
        ("/chat/completions", "eos", "stop"),
        ("/chat/completions", "STOP", "stop"),
        ("/chat/completions", "model_length", "length"),
        ("/chat/completions", "content_filter", None),
        ("/chat/completions", "content_filter: PROHIBITED_CONTENT", None),
        ("/messages", "refusal", None),
        ("/responses", "content_filter", None),
        ("/responses", "max_output_tokens", "length"),
    ],
)
async def test_the_models_own_ending_is_judged(model, path, reason, recorded):
    attempt = await ending_with(model, path, True, reason)
    assert (attempt.replies, attempt.trace.calls[0].finish_reason) == (["42"], recorded)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
async def test_an_empty_answer_is_judged_only_if_the_model_wrote_tokens(model, path, stream):
    assert (await ending_with(model, path, stream, None, text="", tokens=1)).replies == ["42"]
    attempt = await ending_with(model, path, stream, None, text="", tokens=0)
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")


async def test_reasoning_with_no_answer_and_no_finish_reason_is_the_providers_failure(model):
    model.answer = lambda _: stream_of(event({"reasoning_content": "Let me see"}), DONE)
    attempt = await Attempt("hi", agent=model.seat | BASH)
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")


async def test_a_server_that_gives_no_finish_reason_and_counts_no_tokens_is_usable(model):
    model.answer = lambda _: stream_of(event({"content": "4"}), event(usage=NO_TOKENS), DONE)
    assert (await Attempt("hi", agent=model.seat | BASH)).replies == ["4"]


@pytest.mark.parametrize(
    ("completion", "reasoning", "total", "output"),
    [(10, 900, 940, 910), (10, 900, None, 910), (600, 300, 930, 900), (910, 900, 940, 910), (910, 900, None, 910)],
)
async def test_reasoning_tokens_count_once_and_against_the_cap(model, completion, reasoning, total, output):
    usage = {"prompt_tokens": 30, "completion_tokens": completion, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    model.answer = lambda _: bash_call("true") | {"usage": usage}
    trace = (await Attempt("go", agent=model.seat | BASH | {"max_output_tokens": 500})).trace
    assert (trace.usage.completion_tokens, trace.stop_condition) == (output, "max_output_tokens")
    assert len(model.requests) == 1


def calls_then_done(model, *deltas):
    first = stream_of(*map(event, deltas), event({}, "tool_calls"), DONE)
    model.answer = lambda _: first if len(model.requests) == 1 else "done"


@pytest.mark.parametrize("index", [{}, {"index": 0}, {"index": None}], ids=str)
@pytest.mark.parametrize("repeats_id", [False, True])
async def test_parallel_tool_calls_are_told_apart_by_their_ids(model, index, repeats_id):
    deltas = []
    for word in ("one", "two"):
        start = {"id": word, "type": "function", "function": {"name": "bash", "arguments": '{"command": '}}
        rest = {"function": {"arguments": f'"echo {word}"}}'}} | ({"id": word} if repeats_id else {})
        deltas += [{"tool_calls": [index | part]} for part in (start, rest)]
    calls_then_done(model, *deltas)
    attempt = await Attempt("go", agent=model.seat | BASH)
    results = [(it["tool_call_id"], it["content"].strip()) for it in model.requests[1]["messages"][-2:]]
    assert (attempt.replies, results) == (["done"], [("one", "one"), ("two", "two")])
    recorded = attempt.trace.nodes[attempt.trace.calls[0].node].message.tool_calls
    assert [json.loads(call.arguments)["command"] for call in recorded] == ["echo one", "echo two"]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
async def test_the_bash_agent_sends_back_the_reasoning_and_signature_of_a_tool_call(model, name):
    call = bash_call("true")["tool_calls"][0] | {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    calls_then_done(model, {name: "First, "}, {name: "look."}, {"tool_calls": [call | {"index": 0}]})
    assert (await Attempt("go", agent=model.seat | BASH)).replies == ["done"]
    expected = {"role": "assistant", "content": "", name: "First, look.", "tool_calls": [call]}
    assert model.requests[1]["messages"][-2] == expected


@pytest.mark.parametrize(
    "filler",
    [": keep-alive\n\n", 'data: {"type": "ping"}\n\n', event({"role": "assistant", "content": ""}), event()],
    ids=["comments", "pings", "empty deltas", "no choices"],
)
async def test_a_stream_that_only_keeps_itself_alive_is_silent(model, filler):
    def pieces():
        yield event({"content": "The answer"})
        while not model.closing.wait(0.02):
            yield filler

    model.answer = lambda _: stream_of(pieces())
    attempt = await Attempt("hi", agent=model.seat | BASH, gateway={"timeout": 1})
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")
    assert "only keep-alives" in attempt.error.message


async def test_a_stream_of_reasoning_may_outlast_the_gateways_timeout(model):
    def pieces():
        for _ in range(25):
            model.closing.wait(0.1)
            yield event({"reasoning_details": [{"type": "reasoning.text", "text": "hm"}]})
        yield event({"content": "4"}, "stop") + DONE

    model.answer = lambda _: stream_of(pieces())
    assert (await Attempt("hi", agent=model.seat | BASH, gateway={"timeout": 2})).replies == ["4"]
