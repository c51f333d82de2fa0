import asyncio
import json
import threading
import time
from email.utils import formatdate

import pytest

from rollstream.workers.gateway.errors import retry_after

from ..support.model import KEY, Raw, bash_call, event, last_text, stream_of
from ..support.redis_server import free_port
from ..support.rollouts import BASH, Attempt
from ..support.world import wait_for

HELLO = [{"role": "user", "content": "hello"}]
NO_RETRIES = {"retries": 0}


@pytest.fixture
def connect(open_route):
    """Opens a route, and gives it with the official client."""
    import openai

    async def connect(**seat):
        route, origin = await open_route(**seat)
        return route, openai.AsyncOpenAI(base_url=f"{origin}/v1", api_key=route.secret)

    connect.gateway = open_route.gateway
    return connect


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_gets_the_seats_model_sampling_and_key_and_is_recorded(connect, model, stream):
    usage = {"prompt_tokens": 10, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 6}}
    model.answer = lambda _: (
        bash_call("ls") | {"content": "Looking at the folder.", "reasoning_content": "hm", "usage": usage}
    )
    route, client = await connect(sampling={"temperature": 0.5, "max_tokens": 9, "top_k": 3})
    messages = [{"role": "developer", "content": [{"type": "text", "text": "rules"}]}, *HELLO]
    response = await client.chat.completions.create(
        model="other", messages=messages, temperature=1, seed=7, max_completion_tokens=99, stream=stream
    )
    if stream:
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in response]) == "Looking at the folder."
    else:
        assert response.choices[0].message.tool_calls[0].function.name == "bash"
    sent = {key: value for key, value in model.requests[0].items() if not key.startswith("stream")}
    assert sent == {
        "model": "seat-model",
        "messages": messages,
        "temperature": 0.5,
        "top_k": 3,
        "seed": 7,
        "max_tokens": 9,
    }
    assert model.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert [node.message.model_dump() for node in route.tree.nodes] == [
        {"role": "system", "content": "rules"},
        *HELLO,
        {
            "role": "assistant",
            "content": "Looking at the folder.",
            "reasoning_content": "hm",
            "tool_calls": [{"id": "call_1", "name": "bash", "arguments": '{"command": "ls"}'}],
        },
    ]
    [call] = route.calls
    assert (call.node, call.finish_reason) == (2, "tool_calls")
    assert call.usage.model_dump() == {"prompt_tokens": 4, "completion_tokens": 4, "cached_input_tokens": 6}


async def test_a_stream_is_passed_on_before_it_ends(connect, model):
    seen = threading.Event()

    def pieces():
        yield event({"content": "first"})
        seen.wait(60)
        yield event({"content": " second" if seen.is_set() else ""}, "stop") + event(usage={"completion_tokens": 2})

    model.answer = lambda _: stream_of(pieces())
    route, client = await connect()
    chunks = []
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(model="m", messages=HELLO, **options):
        chunks.append(chunk)
        seen.set()
    assert (route.tree.nodes[1].message.content, chunks[-1].usage.completion_tokens) == ("first second", 2)


async def test_each_message_is_stored_once_and_a_rewritten_history_branches(connect, model):
    model.answer = lambda _: bash_call("ls") | {"reasoning_content": "dropped by the agent"}
    route, client = await connect()
    echoed = bash_call("ls") | {"role": "assistant", "content": ""}
    echoed["tool_calls"][0]["function"]["arguments"] = '{"command":"ls"}'
    result = {"role": "tool", "tool_call_id": "call_1", "content": "a"}
    for messages in (HELLO, [*HELLO, echoed, result], [*HELLO, {"role": "user", "content": "summary"}]):
        await client.chat.completions.create(model="m", messages=messages)
    assert [(node.parent, node.sampled) for node in route.tree.nodes] == [
        (None, False),
        (0, True),
        (1, False),
        (2, True),
        (0, False),
        (4, True),
    ]
    assert [call.node for call in route.calls] == [1, 3, 5]


async def test_a_secret_opens_its_own_route_only_and_only_while_it_lives(connect, model):
    import openai

    (first, client), (second, other) = await connect(), await connect()
    await asyncio.gather(
        *(
            who.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])
            for who, text in ((client, "a"), (other, "b"))
        )
    )
    assert [route.tree.nodes[1].message.content for route in (first, second)] == ["a", "b"]
    assert [item.id async for item in client.models.list()] == ["seat-model"]
    with pytest.raises(openai.NotFoundError):
        await client.files.list()
    connect.gateway.close_route(first)
    for refused in (client, other.with_options(api_key=KEY)):
        with pytest.raises(openai.AuthenticationError):
            await refused.chat.completions.create(model="m", messages=HELLO)
    assert len(model.requests) == 2


async def test_a_provider_that_quotes_the_key_does_not_hand_it_to_the_agent(connect, model):
    import openai

    model.answer = lambda _: Raw(401, json.dumps({"error": {"message": f"Bad key {KEY}"}}))
    route, client = await connect()
    with pytest.raises(openai.AuthenticationError, match=r"Bad key \[redacted\]"):
        await client.chat.completions.create(model="m", messages=HELLO)
    assert KEY not in route.calls[0].model_dump_json()


async def test_backoff_heeds_retry_after(model):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return "ok" if len(times) > 2 else Raw(429, "slow down", {"Retry-After": "1"})

    model.answer = answer
    attempt = await Attempt("say(chat('hi'))", agent=model.seat)
    assert (attempt.replies, len(attempt.trace.calls)) == (["ok"], 1)
    assert times[2] - times[0] >= 2
    assert 25 < retry_after({"Retry-After": formatdate(time.time() + 30, usegmt=True)}) <= 30
    assert retry_after({"Retry-After": "soon"}) is None
    assert retry_after({"Retry-After": "2", "retry-after-ms": "1500"}) == 1.5


@pytest.mark.parametrize("agent", [{}, BASH], ids=["says end_turn", "answers with an error"])
@pytest.mark.parametrize(
    ("answer", "kind", "remedy", "quote"),
    [
        (Raw(400, "bad tool schema"), "ProviderRejected", "none", "400: bad tool schema"),
        (Raw(401, "no such key"), "ProviderDenied", "stop", "401: no such key"),
        (Raw(400, "API key not valid."), "ProviderDenied", "stop", "400: API key not valid"),
        (Raw(400, "Your credit balance is too low"), "ProviderDenied", "stop", "400: Your credit"),
        (Raw(404, "no such model"), "ProviderDenied", "stop", "404: no such model"),
        (Raw(429, "slow down"), "ProviderUnavailable", "retry", "429: slow down"),
        (Raw(503, "<h1>down</h1>"), "ProviderUnavailable", "retry", "503: <h1>down</h1>"),
        (Raw(200, "<h1>login</h1>"), "ProviderUnavailable", "retry", "not a chat completion"),
        (Raw(200, '{"choices": []}'), "ProviderUnavailable", "retry", "not a chat completion"),
        (Raw(200, '{"error": {"message": "busy"}}'), "ProviderUnavailable", "retry", "busy"),
    ],
)
async def test_the_gateway_not_the_agent_decides_that_a_turn_failed(model, agent, answer, kind, remedy, quote):
    model.answer = lambda _: answer
    attempt = await Attempt("chat('hi'); say('42')", agent=model.seat | agent, gateway=NO_RETRIES)
    assert (attempt.error.type, attempt.remedy) == (kind, remedy)
    assert quote in attempt.error.message
    assert attempt.trace.calls[0].error.type == kind


@pytest.mark.parametrize("ending", ["", 'data: {"error": {"message": "overloaded"}}\n\n', event({}, "error")])
async def test_a_stream_that_breaks_off_is_not_an_answer(model, ending):
    model.answer = lambda _: stream_of(event({"content": "The answer is 4"}), ending)
    attempt = await Attempt("hi", agent=model.seat | BASH, gateway={"retries": 1})
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")


async def test_an_endpoint_that_is_down_is_retryable():
    seat = {"model": "m", "client": {"base_url": f"http://127.0.0.1:{free_port()}/v1"}}
    attempt = await Attempt("chat('hi')", agent=seat, gateway={"retries": 1})
    assert (attempt.error.type, attempt.remedy) == ("ProviderUnavailable", "retry")


@pytest.mark.parametrize(
    ("code", "config"),
    [
        ("chat('hi')", {"gateway": {"timeout": 0.5}}),
        ("chat('hi')", {"env": {"agent": {"timeout": {"rollout": 2}}}}),
        ("import socket; socket.setdefaulttimeout(0.5)\ntry: chat('hi')\nexcept OSError: say('sorry')", {}),
        ("import threading; threading.Thread(target=chat, args=['hi'], daemon=True).start(); time.sleep(2)", {}),
    ],
    ids=["the gateway's timeout", "the rollout's timeout", "the agent's own timeout", "the agent stops waiting"],
)
async def test_a_silent_model_is_a_retryable_error_not_a_graded_timeout(model, code, config):
    model.answer = model.stay_silent
    attempt = await Attempt(code, agent=model.seat, **config)
    assert (attempt.error.type, attempt.remedy, attempt.trace.is_timeout) == ("ProviderUnavailable", "retry", False)


async def test_a_stream_that_opens_and_then_stalls_is_not_an_empty_answer(model):
    def pieces():
        yield event({"role": "assistant", "content": ""})
        model.closing.wait()

    model.answer = lambda _: stream_of(pieces())
    code = "import socket; socket.setdefaulttimeout(0.5)\ntry: chat('hi')\nexcept OSError: say('sorry')"
    assert (await Attempt(code, agent=model.seat)).error.type == "ProviderUnavailable"


async def test_a_side_call_that_ends_later_does_not_hide_a_failed_call(model, tmp_path):
    def answer(request):
        if request["messages"][0]["content"] == "main":
            return Raw(400, "no")
        (tmp_path / "asked").touch()
        wait_for((tmp_path / "failed").exists)
        return "A title"

    model.answer = answer
    code = (
        "import threading; title = threading.Thread(target=chat, args=['title']); title.start();"
        f"until('{tmp_path}/asked'); chat('main'); write('{tmp_path}/failed', ''); title.join()"
    )
    assert (await Attempt(code, agent=model.seat)).error.type == "ProviderRejected"


async def test_a_max_tokens_that_can_never_fit_is_an_error(model):
    model.answer = lambda _: Raw(
        400, "maximum context length is 4096 tokens (20 in the messages, 8192 in the completion)"
    )
    assert "lower sampling.max_tokens" in (await Attempt("chat('a')", agent=model.seat)).error.message


async def test_a_placeholder_key_does_not_change_what_the_model_said(model, monkeypatch):
    monkeypatch.setenv("MY_KEY", "anything")
    seat = {"model": "m", "client": {"base_url": model.url, "api_key_var": "MY_KEY"}}
    assert (await Attempt("say(chat('anything'))", agent=seat)).replies == ["anything"]


@pytest.mark.slow
async def test_an_agent_that_loops_on_a_healthy_model_is_a_graded_timeout(model):
    model.answer = lambda request: bash_call("true", f"call_{len(request['messages'])}")
    attempt = await Attempt("go", agent=model.seat | BASH | {"timeout": {"rollout": 4}})
    assert (attempt.trace.is_completed, attempt.trace.is_timeout, attempt.trace.stop_condition) == (
        True,
        True,
        "agent_timeout",
    )


async def test_an_agent_that_recovers_from_a_failed_call_is_judged(model):
    model.answer = lambda request: Raw(400, "no") if len(model.requests) == 1 else "ok"
    assert (await Attempt("chat('a'); say(chat('b'))", agent=model.seat)).replies == ["ok"]


@pytest.mark.parametrize(
    "call",
    ["call('{oops')", "call({'messages': [7]})", "call({}, '/v1/responses')", "call({}, '/v1/v1/chat/completions')"],
)
async def test_a_request_that_the_gateway_cannot_serve_is_not_scored(model, call):
    attempt = await Attempt(f"{call}; say('42')", agent=model.seat)
    assert (attempt.error.type, model.requests) == ("ProviderRejected", [])


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 8",
        "length 9 exceeds the max_model_len 8",
        "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
        "This model's maximum prompt length is 8 but the request contains 9 tokens.",
        "Input is too long for requested model.",
        "prompt too long",
        "Range of input length should be [1, 8]",
        "Your request exceeded model token limit: 8",
        "invalid params, context window exceeds limit",
        "The number of tokens to keep from the initial prompt is greater than the context length",
    ],
)
async def test_a_full_context_window_is_judged(model, words):
    model.answer = lambda _: Raw(400, json.dumps({"error": {"message": words}}))
    attempt = await Attempt("go", "more", agent=model.seat | BASH)
    assert (attempt.replies, attempt.trace.stop_condition) == ([""], "context_length")


@pytest.mark.parametrize(
    ("budget", "cap"), [("max_turns", 3), ("max_input_tokens", 30), ("max_output_tokens", 9), ("max_total_tokens", 29)]
)
async def test_a_spent_budget_is_judged_and_named(model, budget, cap):
    model.answer = lambda request: bash_call("true", f"call_{len(request['messages'])}")
    trace = (await Attempt("go", agent=model.seat | BASH | {budget: cap})).trace
    assert (trace.is_completed, trace.stop_condition, len(model.requests)) == (True, budget, 3)


TOOLS = {"tools": [{"type": "function", "function": {"name": "bash"}}]}


@pytest.mark.parametrize(
    ("code", "failed"),
    [
        ("say(chat('answer', **tools)); chat('fail')", False),
        ("chat('fail'); say(chat('answer', **tools))", False),
        ("chat('fail', **tools); say(chat('answer'))", False),
        ("say(chat('I will', **tools)); chat('use a tool', **tools); chat('fail')", True),
        ("chat('too long', **tools); chat('fail')", True),
        ("chat('no tools', **tools); say(chat('no tools')[:0] + 'answer')", False),
        ("chat('fail', **tools); chat('A title'); say('Sorry')", True),
        ("chat('fail', **tools); chat('fail'); chat('A title')", True),
        ("say(chat('A draft', **tools)); chat('fail', **tools)", True),
        ("say(chat('A draft')); chat('fail')", True),
        ("chat('answer', **tools); chat('fail'); say('Cannot compact')", True),
    ],
)
async def test_a_side_call_neither_fails_a_turn_nor_clears_its_failure(model, code, failed):
    odd = {
        "fail": Raw(400, "no"),
        "too long": Raw(400, "The engine prompt length 5000 exceeds the max_model_len 4096."),
        "use a tool": bash_call("ls"),
    }

    def answer(request):
        text = last_text(request)
        return odd.get("fail" if text == "no tools" and request.get("tools") else text, text)

    model.answer = answer
    attempt = await Attempt(f"tools = {TOOLS}; {code}", agent=model.seat)
    if failed:
        assert attempt.error.type == "ProviderRejected"
    else:
        assert attempt.replies == ["answer"]


async def test_a_title_does_not_stand_in_for_an_answer_that_never_came(model):
    model.answer = lambda request: model.stay_silent(request) if request.get("tools") else "A title"
    code = (
        f"import threading; threading.Thread(target=chat, args=['hi'], kwargs={TOOLS}, daemon=True).start();"
        "time.sleep(1); chat('title')"
    )
    assert (await Attempt(code, agent=model.seat)).error.type == "ProviderUnavailable"
