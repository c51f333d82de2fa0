"""The Responses and Messages APIs, through the official clients."""

import json
import threading
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas.messages import Message, ToolCall, Usage
from rollstream.workers.failures import Failure
from rollstream.workers.gateway.apis.neutral import MALFORMED
from rollstream.workers.gateway.server import APIS, Gateway

from ..support.damage import damaged
from ..support.model import KEY, Raw, render, stream_of
from ..support.pictures import RED_URL
from ..support.rollouts import Attempt
from ..support.world import eventually

LS = ToolCall(id="call_1", name="bash", arguments='{"command": "ls"}')
LOOKING = Message(role="assistant", content="Looking.", reasoning_content="hm", tool_calls=[LS])
DONE = Message(role="assistant", content="Done.")
USAGE = Usage(prompt_tokens=4, completion_tokens=5, cached_input_tokens=6)
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
PICTURE = {"type": "image_url", "image_url": {"url": RED_URL}}


class Responses:
    path = "/responses"
    tools = [{"type": "function", "name": "bash", "parameters": SCHEMA, "strict": False}]
    picture = {"type": "input_image", "image_url": RED_URL, "detail": "auto"}

    def __init__(self, origin, key):
        import openai

        self.errors = openai
        self.client = openai.AsyncOpenAI(base_url=f"{origin}/v1", api_key=key)

    def user(self, text, *more):
        return {"role": "user", "content": [{"type": "input_text", "text": text}, *more]}

    def result(self, text, *more):
        return {"type": "function_call_output", "call_id": LS.id, "output": self.user(text, *more)["content"]}

    async def ask(self, history, stream=False, system="rules"):
        """Call the model, and return the items to add to the history."""
        options = {"model": "other", "instructions": system, "input": history, "tools": self.tools}
        if not stream:
            return [item.to_dict() for item in (await self.client.responses.create(**options)).output]
        async with self.client.responses.stream(**options) as events:
            return [item.to_dict() for item in (await events.get_final_response()).output]

    async def events(self):
        return await self.client.responses.create(model="m", input="hello", stream=True)


class Messages:
    path = "/messages"
    tools = [{"name": "bash", "input_schema": SCHEMA}]
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED_URL.split(",")[1]}}

    def __init__(self, origin, key):
        import anthropic

        self.errors = anthropic
        self.client = anthropic.AsyncAnthropic(base_url=origin, api_key=key)

    def user(self, text, *more):
        return {"role": "user", "content": [{"type": "text", "text": text}, *more]}

    def result(self, text, *more):
        block = {"type": "tool_result", "tool_use_id": LS.id, "content": self.user(text, *more)["content"]}
        return {"role": "user", "content": [block]}

    async def ask(self, history, stream=False, system="rules"):
        history = json.loads(json.dumps(history))
        history[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        options = {"model": "other", "max_tokens": 99, "system": system, "messages": history, "tools": self.tools}
        if stream:
            async with self.client.messages.stream(**options) as events:
                message = await events.get_final_message()
        else:
            message = await self.client.messages.create(**options)
        return [{"role": "assistant", "content": [block.to_dict() for block in message.content]}]

    async def events(self):
        return await self.client.messages.create(model="m", max_tokens=9, messages=[self.user("hello")], stream=True)


@pytest.fixture(params=[Responses, Messages])
def connect(request, open_route):
    async def connect(kind=request.param, **seat):
        route, origin = await open_route(**seat)
        return route, kind(origin, route.secret)

    return connect


def events_of(path, said=DONE):
    return [f"{event}\n\n" for event in render(path, {"model": "m", "stream": True}, said, USAGE).split("\n\n")[:-1]]


def until_first_delta(path):
    events = events_of(path)
    return events[: 1 + next(index for index, event in enumerate(events) if event.split()[1].endswith("delta"))]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_scripted_model_answers_the_official_clients(connect, stream):
    route, api = await connect(client={"base_url": "builtin:scripted"})
    history = [api.user("Use the shell to multiply 6 by 7.")]
    history += await api.ask(history, stream)
    assert "echo $((6 * 7))" in json.dumps(history[-1])
    assert "The result is 42." in json.dumps(await api.ask([*history, api.result("42")], stream))
    assert [call.finish_reason for call in route.calls] == ["tool_calls", "stop"]


@pytest.mark.parametrize("stream", [False, True])
async def test_tools_reasoning_pictures_and_cached_tokens_are_recorded_alike(connect, model, stream):
    model.answer = lambda _: (LOOKING if len(model.requests) == 1 else DONE, USAGE)
    route, api = await connect()
    history = [api.user("What is here?", api.picture)]
    history += [*await api.ask(history, stream), api.result("a.png", api.picture)]
    await api.ask(history, stream)
    messages = [node.message.model_dump() for node in route.tree.nodes]
    assert json.loads(messages[2]["tool_calls"][0].pop("arguments")) == {"command": "ls"}
    assert messages == [
        {"role": "system", "content": "rules"},
        {"role": "user", "content": [{"type": "text", "text": "What is here?"}, PICTURE]},
        LOOKING.model_dump() | {"tool_calls": [{"id": "call_1", "name": "bash"}]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "a.png"}, PICTURE]},
        DONE.model_dump(),
    ]
    assert [(call.node, call.finish_reason, call.endpoint, call.usage) for call in route.calls] == [
        (2, "tool_calls", api.path, USAGE),
        (4, "stop", api.path, USAGE),
    ]
    assert route.tools["bash"]["parameters"] == SCHEMA
    assert (model.paths[0], model.requests[0]["model"]) == (f"/v1{api.path}", "seat-model")
    assert (model.headers[0]["Authorization"], model.headers[0]["X-Session-ID"]) == (f"Bearer {KEY}", "rollout-id")
    assert route.secret not in json.dumps(model.headers)


async def test_a_trace_grows_by_two_nodes_a_turn_and_a_compaction_branches(connect, model):
    model.answer = lambda _: (DONE, USAGE)
    route, api = await connect()
    history = []
    for turn in range(20):
        history.append(api.user(f"turn {turn}"))
        history += await api.ask(history)
    await api.ask([api.user("a summary")])
    await api.ask([api.user("a part of the work")], system="a subagent's rules")
    assert [node.parent for node in route.tree.nodes] == [None, *range(40), 0, 41, None, 43, 44]


async def test_a_response_that_names_its_predecessor_extends_that_path(open_route, model):
    model.answer = lambda _: (DONE, USAGE)
    route, origin = await open_route()
    create = Responses(origin, route.secret).client.responses.create
    first = await create(model="m", instructions="rules", input="one")
    await create(model="m", instructions="rules", input="two", previous_response_id=first.id)
    await create(model="m", instructions="other rules", input="two", previous_response_id=first.id)
    assert [node.parent for node in route.tree.nodes] == [None, 0, 1, 2, 3, 2, 5, 6]
    assert route.tree.nodes[5].message.content == "other rules"


async def test_a_tool_call_keeps_the_id_that_was_streamed(open_route, model):
    *streamed, last = events_of("/responses", LOOKING)
    model.answer = lambda _: stream_of(*streamed, last.replace("call_1", "call_made_anew"))
    route, origin = await open_route()
    assert [event async for event in await Responses(origin, route.secret).events()]
    assert route.tree.nodes[1].message.tool_calls == [LS]


async def test_sampling_is_put_in_the_apis_own_words(connect, model):
    model.answer = lambda _: (DONE, USAGE)
    _, api = await connect(sampling={"max_tokens": 7, "reasoning_effort": "low", "temperature": 0.5})
    await api.ask([api.user("hello")])
    given = {"model", "instructions", "input", "system", "messages", "tools"}
    assert {key: value for key, value in model.requests[0].items() if key not in given} == {"temperature": 0.5} | {
        "/responses": {"max_output_tokens": 7, "reasoning": {"effort": "low"}},
        "/messages": {"max_tokens": 7, "output_config": {"effort": "low"}},
    }[api.path]


async def test_anthropics_headers_and_token_counts_pass_unrecorded(open_route, model):
    route, origin = await open_route()
    api = Messages(origin, route.secret)
    model.answer = lambda _: Raw(200, '{"input_tokens": 12}')
    counted = await api.client.messages.count_tokens(model="m", messages=[api.user("hello")])
    assert (counted.input_tokens, route.calls) == (12, [])
    model.answer = lambda _: (DONE, USAGE)
    beta = {"extra_headers": {"anthropic-beta": "new-thing", "anthropic-version": "v"}, "extra_query": {"beta": "true"}}
    await api.client.messages.create(model="m", max_tokens=9, messages=[api.user("hello")], **beta)
    assert model.paths == ["/v1/messages/count_tokens", "/v1/messages?beta=true"]
    sent = model.headers[1]
    assert (sent["x-api-key"], sent["anthropic-beta"], sent["anthropic-version"]) == (KEY, "new-thing", "v")


async def test_events_pass_at_once_and_an_agent_that_hangs_up_ends_the_upstream_request(connect, model):
    route, api = await connect()
    [*start, delta] = until_first_delta(api.path)

    def endless():
        yield from start
        while not model.closing.wait(0.01):
            yield delta

    model.answer = lambda _: stream_of(endless())
    async with await api.events() as events:
        async for event in events:
            if event.type.endswith("delta"):
                break
    await eventually(model.dropped.is_set)
    assert (route.outcome.failure, route.tree.nodes[-1].message.content[:5]) == (None, "Done.")


async def test_a_call_is_on_record_before_the_agent_sees_its_end(connect, model):
    route, api = await connect()
    seen = threading.Event()

    def lingering():
        yield from events_of(api.path)
        seen.wait(60)

    model.answer = lambda _: stream_of(lingering())
    async with await api.events() as events:
        async for event in events:
            if event.type in ("response.completed", "message_stop"):
                break
        assert [call.usage for call in route.calls] == [USAGE]
        seen.set()


async def test_backoff_budgets_and_secrets_hold_for_every_api(connect, model, open_route):
    model.answer = lambda _: (DONE, USAGE) if len(model.requests) > 1 else Raw(529, "busy", {"Retry-After": "1"})
    route, api = await connect(max_total_tokens=15)
    started = time.monotonic()
    await api.ask([api.user("hello")])
    assert time.monotonic() - started >= 1
    with pytest.raises(api.errors.BadRequestError, match="max_total_tokens"):
        await api.ask([api.user("hello")])
    open_route.gateway.close_route(route)
    with pytest.raises(api.errors.AuthenticationError):
        await api.ask([api.user("hello")])
    assert (len(model.requests), len(route.calls)) == (2, 1)


def sse(**event):
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def failed(code):
    return sse(type="response.failed", response={"error": {"code": code, "message": "no"}})


@pytest.mark.parametrize(
    ("kind", "ending", "expected"),
    [
        (Responses, "", "ProviderUnavailable"),
        (Responses, failed("server_error"), "ProviderUnavailable"),
        (Responses, failed("invalid_prompt"), "ProviderRejected"),
        (Responses, failed("context_length_exceeded"), "ContextExceeded"),
        (Responses, sse(type="error", code="rate_limit_exceeded", message="no"), "ProviderUnavailable"),
        (Messages, sse(type="message_stop"), "ProviderUnavailable"),
        (Messages, "", "ProviderUnavailable"),
        (Messages, "data: <html>\n\n", "ProviderUnavailable"),
        (Messages, sse(type="error", error={"type": "overloaded_error", "message": "no"}), "ProviderUnavailable"),
        (Messages, sse(type="error", error={"type": "invalid_request_error", "message": "no"}), "ProviderRejected"),
    ],
)
async def test_a_stream_that_fails_is_a_failure_here_and_for_the_agent(open_route, model, kind, ending, expected):
    route, origin = await open_route(retries=0)
    api = kind(origin, route.secret)
    api.client = api.client.with_options(max_retries=0)
    model.answer = lambda _: stream_of("".join(until_first_delta(api.path)), ending)
    try:
        last = [event.type async for event in await api.events()][-1]
    except api.errors.APIError:
        last = "error"
    assert last in ("error", "response.failed")
    assert (type(route.outcome.failure).__name__, route.calls[0].node) == (expected, None)


async def test_an_endpoint_without_the_agents_api_stops_the_run_and_says_which(model):
    model.answer = lambda _: Raw(404, "Not Found")
    attempt = await Attempt("call({'input': 'hi'}, '/v1/responses'); say('42')", agent=model.seat)
    assert attempt.remedy == "stop"
    assert "does not serve POST /responses (OpenAI Responses), set client.api" in attempt.error.message


async def test_the_gateway_opens_a_port_only_when_asked_and_only_on_loopback():
    def listening():
        return [found.laddr.ip for found in psutil.Process().net_connections() if found.status == "LISTEN"]

    before = listening()
    async with Gateway() as gateway:
        assert listening() == before
        await gateway.loopback()
        assert listening() == [*before, "127.0.0.1"]


@pytest.mark.parametrize("path", APIS)
@given(data=st.data(), stream=st.booleans())
def test_any_damaged_answer_is_read_or_is_the_providers_failure(path, data, stream):
    api = APIS[path]
    body = render(api.path, {"model": "m", "stream": stream}, LOOKING, USAGE)
    lines = [line[6:] for line in body.splitlines() if line.startswith("data: {")] if stream else [body]
    events, answer = damaged(data, list(map(json.loads, lines))), api.answer_type()
    try:
        for event in events if isinstance(events, list) else [events]:
            (answer.add_event if stream else answer.add_body)(json.dumps(event).encode())
    except Failure as failure:
        assert "provider" in str(failure)
    assert answer.message().role == "assistant"
    assert answer.finish_reason() in (None, "stop", "length", "tool_calls")


@pytest.mark.parametrize("kind", [Responses, Messages])
@given(data=st.data())
def test_any_damaged_request_is_read_or_refused(kind, data):
    api, client = APIS[f"/v1{kind.path}"], kind.__new__(kind)
    said = json.loads(render(kind.path, {"model": "m"}, LOOKING, USAGE))
    history = [client.user("a", kind.picture), *said.get("output", [said]), client.result("b")]
    request = damaged(data, {"input" if kind is Responses else "messages": history, "tools": kind.tools})
    try:
        messages, tools = api.read_prompt(request), api.read_tools(request)
    except MALFORMED:
        return
    assert all(isinstance(message, Message) for message in messages)
    assert all(isinstance(tool.record()["name"], str) for tool in tools)
