"""Each maker's own client as the agent, against a strict endpoint of each other API."""

import contextlib
import json
import threading

import pytest

from rollstream.workers.gateway import delivery

from ..support.clients import ANSWER_SCHEMA, CLIENTS, RULES, SCHEMA, Chat, Gemini, Messages, Responses
from ..support.model import Raw, breaking_stream, event, stream_of
from ..support.pictures import RED_URL
from ..support.provider import Call, HttpError, Reply
from ..support.providers import assert_usage_is_as_served, counts, in_order, strict

# Each of these refuses, or goes without, its reasoning unless it gets it back as it sent it.
ENDPOINTS = {
    "chat": ("openrouter", "chat"),
    "responses": ("openai", "responses"),
    "messages": ("anthropic", "messages", "claude-opus-5-5"),
}
PAIRS = [(agent, endpoint) for agent in CLIENTS for endpoint in ENDPOINTS if agent != endpoint]
CALLS = [Call("bash", {"command": "cat é.png"}), Call("bash", {"command": "ls"})]
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def connect(open_route):
    """Gives the agent's client, the provider and the route between them."""
    with contextlib.ExitStack() as stack:

        async def connect(agent, endpoint, script, stream=True, **seat):
            profile, *rest = ENDPOINTS.get(endpoint) or endpoint
            provider = stack.enter_context(strict(profile, script, *rest))
            route, origin = await open_route(**provider.seat | seat)
            client = CLIENTS[agent](origin, route.secret, stream)
            client.user("What is here?")
            return client, provider, route

        yield connect


@both_ways
@pytest.mark.parametrize(("agent", "endpoint"), PAIRS)
async def test_a_conversation_with_tools_pictures_and_reasoning(connect, agent, endpoint, stream):
    script = in_order(
        Reply("Looking.", CALLS, "I need two commands."), Reply("A red square.", reasoning="Red."), "Bye."
    )
    client, provider, route = await connect(agent, endpoint, script, stream)
    client.user("And in this?", picture=True)
    first = await client.ask()
    client.results(first.calls, ["a picture", "é.png"], picture=True)
    second = await client.ask()
    client.user("Thanks.")
    third = await client.ask()

    assert (provider.refusals, provider.losses) == ([], [])
    assert [(name, arguments) for _, name, arguments in first.calls] == [(it.name, it.arguments) for it in CALLS]
    said = first, second, third
    assert [(it.text, it.ending) for it in said] == [
        ("Looking.", "tool_calls"),
        ("A red square.", "stop"),
        ("Bye.", "stop"),
    ]
    assert first.reasoning == ("I need two commands." if endpoint == "chat" else "")
    assert [it.usage for it in said] == [counts(usage)[:3] for usage in provider.served]
    assert third.usage[1] > 0, "the prompt is cached"
    assert_usage_is_as_served(route.calls, provider)

    seen = provider.requests[-1].conversation
    assert (seen.system, [(tool.name, tool.parameters) for tool in seen.tools]) == (RULES, [("bash", SCHEMA)])
    assert [it.calls for it in seen.messages if it.role == "assistant"] == [CALLS, []]
    results = [(it.call_id, it.text) for it in seen.messages if it.role == "tool"]
    assert results == [(first.calls[0][0], "a picture"), (first.calls[1][0], "é.png")]
    assert [url for message in seen.messages for url in message.images] == [RED_URL, RED_URL]
    assert {(call.translated_from, call.endpoint) for call in route.calls} == {(client.path, CLIENTS[endpoint].path)}
    assert [node.parent for node in route.tree.nodes] == [None, *range(len(route.tree.nodes) - 1)], "each message once"


@pytest.mark.parametrize(("agent", "endpoint"), PAIRS)
async def test_tool_choice_structured_output_and_stop_reasons(connect, agent, endpoint):
    script = in_order(Reply("Half", ending="length"), Reply("No.", ending="refusal"), "None.", '{"number": 4}')
    client, provider, _ = await connect(agent, ("anthropic",) if endpoint == "messages" else endpoint, script)
    start, said = list(client.history), []
    for options in ({"choice": "required"}, {"choice": "bash"}, {"choice": "none"}, {"schema": ANSWER_SCHEMA}):
        client.history = list(start)
        said.append(await client.ask(**options))
    assert provider.refusals == []
    assert [it.ending for it in said] == ["length", "refusal", "stop", "stop"]
    assert [it.conversation.tool_choice for it in provider.requests] == ["required", "bash", "none", None]
    assert provider.requests[-1].conversation.schema.items() >= ANSWER_SCHEMA.items()


CONTEXT_WORDS = {
    "chat": "exceeds the context window",
    "responses": "exceeds the context window",
    "messages": "prompt is too long",
    "gemini": "exceeds the maximum number of tokens allowed",
}


@both_ways
@pytest.mark.parametrize("agent", CLIENTS)
async def test_a_full_context_is_told_in_the_agents_own_words(connect, agent, stream):
    client, _, route = await connect(
        agent, ("ollama", "messages" if agent == "chat" else "chat"), in_order(HttpError("context")), stream
    )
    with pytest.raises(Exception, match=CONTEXT_WORDS[agent]) as raised:
        await client.ask()
    assert type(raised.value).__name__ in ("BadRequestError", "ClientError", "APIError")
    assert route.calls[0].error.type == "ContextExceeded"


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        ("chat", "server error"),
        ("responses", "server error"),
        ("messages", "overloaded_error"),
        ("gemini", "UNAVAILABLE"),
    ],
)
async def test_a_stream_that_breaks_is_an_error_that_the_agent_may_retry(open_route, model, agent, words):
    model.answer = lambda _: breaking_stream("The answer is", "") if len(model.requests) == 1 else "4"
    route, origin = await open_route(client={"base_url": model.url, "api": "chat"})
    client = CLIENTS[agent](origin, route.secret)
    client.user("hi")
    with pytest.raises(Exception, match=words):
        await client.ask()
    assert type(route.outcome.failure).__name__ == "ProviderUnavailable"
    assert ((await client.ask()).text, route.outcome.failure) == ("4", None)


@pytest.mark.parametrize("agent", CLIENTS)
async def test_an_agent_is_kept_alive_while_its_call_is_made_again(connect, agent, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    client, provider, _ = await connect(agent, ("deepseek", "chat"), in_order(HttpError("overloaded"), "4"))
    written, write = [], delivery.Delivery._write
    monkeypatch.setattr(
        delivery.Delivery, "_write", lambda *args, **more: written.append(args[1]) or write(*args, **more)
    )
    assert ((await client.ask()).text, len(provider.requests)) == ("4", 2)
    assert b"data" not in b"".join(written[:3])


@pytest.mark.parametrize("agent", ["responses", "messages", "gemini"])
async def test_text_and_a_whole_tool_call_are_passed_on_before_the_answer_ends(open_route, model, agent):
    import aiohttp

    seen = threading.Event()
    call = {"index": 0, "id": "a", "function": {"name": "bash", "arguments": '{"command": "marker"}'}}

    def pieces():
        yield event({"content": "first"}) + event({"tool_calls": [call]})
        yield event({}, "tool_calls" if seen.wait(60) else "error")

    model.answer = lambda _: stream_of(pieces())
    route, origin = await open_route(client={"base_url": model.url, "api": "chat"})
    path = "/v1beta/models/m:streamGenerateContent?alt=sse" if agent == "gemini" else f"/v1/{agent}"
    body = {"stream": True, "input": "hi", "messages": [{"role": "user", "content": "hi"}], "contents": []}
    async with aiohttp.request("POST", origin + path, json=body, headers={"x-api-key": route.secret}) as response:
        await response.content.readuntil(b"first")
        await response.content.readuntil(b"marker")
        seen.set()
        await response.read()
    assert route.calls[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("agent", ["messages", "gemini"])
async def test_tokens_are_estimated_if_the_endpoint_cannot_count(connect, agent):
    client, provider, route = await connect(agent, "chat", in_order("unused"))
    short = await client.count()
    client.user("word " * 800)
    assert (short < 20, 1000 <= await client.count() - short < 1020) == (True, True)
    assert (provider.requests, route.calls) == ([], [])


async def test_tokens_are_counted_by_an_endpoint_that_can(connect):
    client, provider, _ = await connect("gemini", ("anthropic",), in_order("unused"))
    assert (await client.count(), [it.api for it in provider.requests]) == (12, ["count_tokens"])


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
STOCK = {"type": "namespace", "name": "mcp__far", "description": "", "tools": [{"type": "function", "name": "count"}]}
PATCH = '*** Begin Patch\n+say("hi")\n'


@both_ways
@pytest.mark.parametrize("endpoint", ["chat", ("anthropic",)])
async def test_custom_namespace_and_searched_tools_with_previous_response_id(connect, endpoint, stream):
    first_calls = [Call("apply_patch", {"input": PATCH}), Call("tool_search", {"query": "stock"})]
    script = in_order(Reply(calls=first_calls), Reply(calls=[Call("mcp__far__count", {"item": "bolts"})]), "412")
    client, provider, route = await connect("responses", endpoint, script, stream)
    tools = [
        {"type": "custom", "name": "apply_patch", "format": GRAMMAR},
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
        {"type": "web_search"},
    ]
    first = await client.create(instructions="old", input="go", tools=tools)
    patch, search = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "stock"})
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "patched"},
        {"role": "developer", "content": "A note between the results."},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [STOCK]},
    ]
    second = await client.create(instructions="new", input=results, tools=tools, previous_response_id=first.id)
    [count] = second.output
    assert (count.namespace, count.name) == ("mcp__far", "count")
    result = {"type": "function_call_output", "call_id": count.call_id, "output": "412"}
    third = await client.create(input=[result], tools=tools, previous_response_id=second.id)

    seen = provider.requests[-1].conversation
    assert (third.output_text, provider.refusals) == ("412", [])
    assert [it.conversation.system for it in provider.requests] == ["old", "new", ""]
    assert [message.role for message in seen.messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "user",
        "assistant",
        "tool",
    ]
    assert (seen.messages[1].calls, GRAMMAR["definition"] in seen.tools[0].description) == (first_calls, True)
    assert [tool.name for tool in seen.tools] == ["apply_patch", "tool_search", "mcp__far__count"]
    assert route.calls[0].left_out == ["the tool web_search", "tools.format"]


DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
PICTURE = {"type": "input_image", "image_url": RED_URL}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": [DOCUMENT]}]}, "'document'"),
        ("/v1/messages", {"messages": HELLO, "tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference'"),
        ("/v1/responses", {"input": "hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": [{"role": "developer", "content": [PICTURE]}]}, "a picture in a system message"),
        ("/v1/chat/completions", {"messages": HELLO, "response_format": {"type": "regex"}}, "'regex'"),
        ("/v1/responses", {"input": "hi", "conversation": "conv_1"}, "conversation"),
        ("/v1/chat/completions", {"messages": HELLO, "n": 2}, "translate n "),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True}, "logprobs"),
        ("/v1beta/models/m:generateContent", {"contents": [], "cachedContent": "c"}, "cachedContent"),
        ("/v1beta/models/m:streamGenerateContent", {"contents": []}, "alt=sse"),
    ],
)
async def test_what_cannot_be_carried_is_refused_by_name(open_route, model, path, body, named):
    import aiohttp

    route, origin = await open_route(client={"base_url": model.url, "api": "messages" if "chat" in path else "chat"})
    async with aiohttp.request("POST", origin + path, json=body, headers={"x-goog-api-key": route.secret}) as response:
        assert named in (await response.json())["error"]["message"]
    assert (named in str(route.outcome.failure), model.requests) == (True, [])


async def test_an_agents_field_that_the_model_refuses_is_left_out_once_and_recorded(connect):
    client, provider, route = await connect("messages", ("openai", "chat", "gpt-4.1"), in_order("4"))
    options = {"model": "m", "max_tokens": 99, "messages": HELLO, "output_config": {"effort": "high"}}
    async with client.sdk() as sdk:
        for _ in range(2):
            await sdk.messages.create(**options, metadata={"user_id": "u"}, extra_body={"top_k": 3})
    assert (len(provider.refusals), provider.requests[-1].conversation.max_tokens) == (1, 99)
    assert [call.left_out for call in route.calls] == [["metadata", "reasoning_effort", "top_k"]] * 2


@pytest.mark.parametrize(
    ("api", "refusal", "limits"),
    [
        ("chat", "'max_tokens' is too large: 2000. This model's maximum context length is 1024 tokens", [2000, None]),
        ("messages", "input length and `max_tokens` exceed context limit: 9000 + 32000 > 10000", [32000, 1000]),
        ("messages", "'max_tokens' is too large. The maximum context length is 4096", [32000, 8000, 2000, 500]),
        ("chat", "Invalid max_tokens value, the valid range of max_tokens is [1, 1024]", [2000, None]),
        ("messages", "max_tokens: 32000 > 1024, which is the maximum allowed number of output tokens", [32000, 1024]),
    ],
)
async def test_an_output_limit_that_the_user_did_not_choose_gives_way(open_route, model, api, refusal, limits):
    from rollstream.schemas.messages import Message, Usage

    answer = Message(role="assistant", content="4"), Usage(prompt_tokens=1, completion_tokens=1)
    model.answer = lambda request: Raw(400, refusal) if request.get("max_tokens", 0) > 1024 else answer
    route, origin = await open_route(client={"base_url": model.url, "api": api})
    client = (Messages if api == "chat" else Chat)(origin, route.secret)
    client.user("hi")
    assert ((await client.ask()).text, [it.get("max_tokens") for it in model.requests]) == ("4", limits)
    assert route.calls[0].left_out == ["max_tokens"]


async def test_a_signature_that_a_rewritten_history_has_voided_is_dropped(connect):
    client, provider, route = await connect("chat", "messages", in_order(Reply(calls=CALLS, reasoning="Hm."), "4"))
    client.results((await client.ask()).calls, "ab")
    client.history[0] = {"role": "user", "content": "A summary."}
    assert ((await client.ask()).text, len(provider.refusals)) == ("4", 1)
    assert route.calls[-1].left_out == ["reasoning"]


@pytest.mark.parametrize("kind", [Responses, Messages, Gemini])
async def test_tool_calls_with_no_id_or_the_same_id_stay_apart(open_route, model, kind):
    calls = [{"function": {"name": "bash", "arguments": json.dumps({"command": it})}} for it in "ab"]
    parts = [calls[0], calls[1], calls[0] | {"id": "same"}]
    model.answer = lambda _: stream_of(*(event({"tool_calls": [it]}) for it in parts), event({}, "stop"))
    route, origin = await open_route(client={"base_url": model.url, "api": "chat"})
    client, ids = kind(origin, route.secret), []
    client.user("hi")
    for _ in range(3):
        said = await client.ask()
        assert [arguments["command"] for _, _, arguments in said.calls] == ["a", "b", "a"]
        client.results(said.calls, "123")
        ids += [call_id for call_id, _, _ in said.calls]
    assert len(set(ids)) == 9
    assert [it["tool_call_id"] for it in model.requests[-1]["messages"] if it["role"] == "tool"] == ids[:6]
