"""Answers as real providers write them: which are judged, and which are the provider's failure."""

import json

import pytest

from rollstream.schemas.messages import Message, Usage
from rollstream.workers.gateway import delivery

from ..support.model import SSE, Raw, bash_call, breaking_stream, event, render, stream_of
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
    return await Attempt(f"call({request!r}, '/v1{path}'); say('42')", agent=model.seat, gateway={"retries": 0})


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
    assert reason in attempt.error.message
    assert {call.raw_finish_reason for call in attempt.trace.calls} == {reason}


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
    [call] = attempt.trace.calls
    assert (attempt.replies, call.finish_reason, call.raw_finish_reason) == (["42"], recorded, reason)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
async def test_an_empty_answer_is_judged_only_if_the_model_wrote_tokens(model, path, stream):
    assert (await ending_with(model, path, stream, None, text="", tokens=1)).replies == ["42"]
    attempt = await ending_with(model, path, stream, None, text="", tokens=0)
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")


async def test_reasoning_with_no_answer_and_no_finish_reason_is_the_providers_failure(model):
    model.answer = lambda _: stream_of(event({"reasoning_content": "Let me see"}), DONE)
    attempt = await Attempt("hi", agent=model.seat | BASH, gateway={"retries": 1})
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")


async def test_a_server_that_never_gives_a_finish_reason_is_usable_for_the_price_of_one_call(model):
    model.answer = lambda _: stream_of(event({"content": "4"}), event(usage=NO_TOKENS), DONE)
    attempt = await Attempt("a", "b", "c", agent=model.seat | BASH, gateway={"retries": 0})
    assert (attempt.replies, len(model.requests), len(attempt.trace.calls)) == (["4"] * 3, 4, 4)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_first_answer_with_no_finish_reason_fails_if_the_server_does_give_them(model, stream):
    model.answer = lambda _: {"content": "The answer is 4", "finish_reason": None} if len(model.requests) == 1 else "42"
    code = f"call({REQUESTS['/chat/completions'] | {'stream': stream}}); say('4')"
    attempt = await Attempt(code, agent=model.seat, gateway={"retries": 0})
    assert (attempt.error.type, "has no finish reason" in attempt.error.message) == ("ProviderUnavailable", True)


@pytest.mark.parametrize(
    ("completion", "reasoning", "total", "output"),
    [
        (10, None, 940, 910),
        (10, 900, 940, 910),
        (10, 900, None, 910),
        (600, 300, 930, 900),
        (910, 900, 940, 910),
        (910, 900, None, 910),
    ],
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
async def test_the_reasoning_and_signature_of_a_tool_call_go_back_as_they_came(model, name):
    call = bash_call("true")["tool_calls"][0] | {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    calls_then_done(model, {name: "First, "}, {name: "look."}, {"tool_calls": [call | {"index": 0}]})
    assert (await Attempt("go", agent=model.seat | BASH)).replies == ["done"]
    expected = {"role": "assistant", "content": "", name: "First, look.", "tool_calls": [call]}
    assert model.requests[1]["messages"][-2] == expected


async def test_reasoning_stops_going_back_to_a_server_that_refuses_it(model):
    def answer(request):
        if any("reasoning_content" in message for message in request["messages"]):
            return Raw(400, "messages.2.reasoning_content: Extra inputs are not permitted")
        size = len(request["messages"])
        return bash_call("true", f"call_{size}") | {"reasoning_content": "hm"} if size < 12 else "done"

    model.answer = answer
    attempt = await Attempt("go", agent=model.seat | BASH)
    assert (attempt.replies, len(attempt.trace.calls), len(model.requests)) == (["done"], 6, 8)


async def test_content_that_comes_as_parts_is_read(model):
    thinking = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]
    parts = [{"content": thinking}, {"content": [{"type": "text", "text": "y"}]}, {"content": "es"}]
    model.answer = lambda _: stream_of(*map(event, parts), event({}, "stop"), DONE)
    attempt = await Attempt("go", agent=model.seat | BASH)
    said = attempt.trace.nodes[-1].message
    assert (attempt.replies, said.content, said.reasoning_content) == (["yes"], "yes", "hm")


@pytest.mark.parametrize("ending", ["", DONE, event({}, "abort"), 'data: {"error": {"message": "busy"}}\n\n'])
async def test_the_bash_agent_calls_again_after_a_stream_that_it_saw_break(model, ending):
    model.answer = lambda _: breaking_stream("The answer is 7, or", ending) if len(model.requests) == 2 else "42"
    attempt = await Attempt("one", "two", agent=model.seat | BASH)
    assert (attempt.replies, [bool(call.error) for call in attempt.trace.calls]) == (["42", "42"], [False, True, False])


@pytest.mark.parametrize("shown", ["The answer is 7, or", "The answer is"])
async def test_text_that_an_agent_showed_of_a_broken_answer_is_not_judged(model, shown):
    model.answer = lambda _: (
        breaking_stream("The answer is 7, or", "") if len(model.requests) == 1 else "The answer is 42"
    )
    code = f"call({REQUESTS['/chat/completions'] | {'stream': True}}); say({shown!r}); say(chat('hi'))"
    assert (await Attempt(code, agent=model.seat)).replies == ["The answer is 42"]


async def test_a_secret_with_a_quote_is_redacted_inside_a_tool_calls_arguments(model, monkeypatch):
    monkeypatch.setenv("PASS", secret := 'pass"word-12345')
    model.answer = lambda _: bash_call(f": '{secret}'") if len(model.requests) == 1 else "done"
    attempt = await Attempt("go", agent=model.seat | {"harness": BASH["harness"] | {"forward_env": ["PASS"]}})
    assert b"word-12345" not in attempt._redactor.encode(attempt.trace.model_dump())


async def test_an_error_before_any_content_never_reaches_the_agent(model):
    failing = stream_of(event({"role": "assistant"}), 'data: {"error": {"code": 429, "message": "busy"}}\n\n')
    model.answer = lambda _: failing if len(model.requests) == 1 else "42"
    attempt = await Attempt(f"say(call({REQUESTS['/chat/completions'] | {'stream': True}})[1])", agent=model.seat)
    assert ("busy" in attempt.replies[0], attempt.replies[0].count('"role"')) == (False, 1)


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


async def test_a_slow_refusal_keeps_its_status(model, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    model.answer = lambda _: model.closing.wait(0.2) or Raw(400, "prompt is too long")
    attempt = await Attempt(f"say(call({REQUESTS['/chat/completions'] | {'stream': True}}))", agent=model.seat)
    assert attempt.replies == ["(400, 'prompt is too long')"]


async def test_a_call_id_that_is_used_again_gets_its_own_reasoning_back(model):
    steps = [
        bash_call(f"echo {n}", "call_0") | {"reasoning_content": it} for n, it in enumerate([None, "two", "three"])
    ]
    model.answer = lambda _: steps.pop(0) if steps else "done"
    await Attempt("go", agent=model.seat | BASH)
    answers = [message for message in model.requests[-1]["messages"] if message["role"] == "assistant"]
    assert [message.get("reasoning_content") for message in answers] == [None, "two", "three"]


async def test_a_refused_value_does_not_rename_the_limit(model):
    model.answer = lambda _: Raw(400, "max_tokens value 100000 is not supported")
    await Attempt("chat('a', max_tokens=100000)", agent=model.seat)
    assert [request.get("max_tokens") for request in model.requests] == [100000]


async def test_a_key_that_an_error_quotes_with_escapes_is_redacted(model, monkeypatch):
    monkeypatch.setenv("MY_KEY", "abc/def ghi-12345")
    model.answer = lambda _: Raw(401, r"abc\/def ghi-12345 or abc%2Fdef%20ghi-12345")
    seat = {"model": "m", "client": {"base_url": model.url, "api_key_var": "MY_KEY"}}
    assert "[redacted] or [redacted]" in (await Attempt("chat('a')", agent=seat)).error.message
