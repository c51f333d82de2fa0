"""The strict provider is held to the makers' own SDKs, so that tests which use it show something about real ones."""

import ast
import asyncio
import contextlib
import functools
import http.client
import json
import operator
import ssl
import threading
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

from ..support import provider as package
from ..support.provider import PROFILES, Call, Cut, ErrorInside, HttpError, Message, Reply, StrictProvider, Tool

ENDPOINTS = [(name, api) for name, profile in PROFILES.items() for api in profile.apis]
PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
CALLS = [Call("bash", {"command": "touch é"}), Call("bash", {"command": "touch b"})]
FIRST = Reply("I will make both.", CALLS, "Two files are needed.")
PICTURE = "data:image/png;base64,AAAA"
USER = {"role": "user", "content": "Make two files."}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}],
    "responses": [{"type": "function", "name": "bash", "parameters": SCHEMA}],
    "messages": [{"name": "bash", "input_schema": SCHEMA}],
}
THINKING = {"type": "enabled", "budget_tokens": 1024}
MARK = {"type": "ephemeral"}
# Without these, the model would refuse tools, or would neither think nor cache.
SETTINGS = {
    ("openai", "chat"): {"reasoning_effort": "none"},
    ("openai", "responses"): {"store": False, "reasoning": {"summary": "auto"}},
    ("anthropic", "messages"): {"thinking": THINKING, "cache_control": MARK},
}


def two_turns(conversation):
    return Reply("Both are made.", reasoning="It worked.") if conversation.messages[-1].role == "tool" else FIRST


def body_for(provider, api, history=(USER,), **more):
    body = {"model": provider.model, "input" if api == "responses" else "messages": list(history)}
    return body | ({"max_tokens": 2000} if api == "messages" else {}) | more


def post(provider, api, body, headers=None, query=None, path=None):
    """The status, and the text of the answer."""
    url = urlsplit(provider.url_for(api))
    target = f"{url.path}{path or PATHS[api]}?{urlencode(provider.profile.query(api) if query is None else query)}"
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request("POST", target, json.dumps(body), provider.headers_for(api) if headers is None else headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def ask(provider, api, history=(USER,), **more):
    """The body of a 200, or its events."""
    status, text = post(provider, api, body_for(provider, api, history, **more))
    assert status == 200, text
    if not more.get("stream"):
        return json.loads(text)
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def next_history(api, answer):
    """What a faithful client sends after that answer."""
    if api == "chat":
        message = answer["choices"][0]["message"]
        return [USER, message, *(tool_result(call["id"]) for call in message["tool_calls"])]
    if api == "responses":
        calls = [item for item in answer["output"] if "call_id" in item]
        results = [{"type": f"{it['type']}_output", "call_id": it["call_id"], "output": "ok"} for it in calls]
        return [USER, *answer["output"], *results]
    calls = [block for block in answer["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "ok"} for call in calls]
    return [USER, {"role": "assistant", "content": answer["content"]}, {"role": "user", "content": results}]


def tool_result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "ok"}


def test_it_imports_nothing_from_the_product_or_from_other_mocks():
    root = Path(package.__file__).parent
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "rollstream" not in ast.unparse(node)
                assert getattr(node, "level", 0) <= len(path.relative_to(root).parts)


# The makers' types


@functools.cache
def sdk_type(api, streamed):
    from pydantic import TypeAdapter

    if api == "messages":
        from anthropic import types

        return TypeAdapter(types.RawMessageStreamEvent if streamed else types.Message)
    from openai.types import chat, responses

    if api == "chat":
        return TypeAdapter(chat.ChatCompletionChunk if streamed else chat.ChatCompletion)
    return TypeAdapter(responses.ResponseStreamEvent if streamed else responses.Response)


def without_real_deviations(name, value):
    """Mends each place where the real service also departs from the SDK's types. None skips an event."""
    if value.get("type") == "ping":  # Anthropic's SDK drops these before it parses.
        return None
    if name == "azure" and value.get("object") == "":  # The filter's verdict on the prompt.
        return value | {"object": "chat.completion.chunk"}
    if name == "gemini":
        choice = value["choices"][0]
        if "delta" not in choice:
            choice.setdefault("message", {"role": "assistant"})
        for call in choice.get("delta", {}).get("tool_calls", []):
            call.setdefault("index", 0)
        if choice.get("finish_reason", "").startswith("content_filter: "):
            choice["finish_reason"] = "content_filter"
    if name == "ollama":
        for block in [*value.get("content", []), value.get("content_block", {})]:
            if block.get("type") == "thinking":
                block["signature"] = ""
    return value


def validate(name, api, answer):
    for value in answer if isinstance(answer, list) else [answer]:
        if mended := without_real_deviations(name, value):
            sdk_type(api, isinstance(answer, list)).validate_python(mended, strict=True)


@pytest.mark.parametrize(("name", "api"), ENDPOINTS)
def test_every_answer_and_event_has_the_type_that_the_sdk_declares(name, api):
    replies = [FIRST, Reply(), Reply("Half", reasoning="Hm", ending="length"), Reply(ending="refusal")]
    usage = {"stream_options": {"include_usage": True}} if api == "chat" else {}
    settings = {"tools": TOOLS[api], **SETTINGS.get((name, api), {})}
    with StrictProvider(name, None) as provider:
        for reply in replies:
            provider.script = lambda _, reply=reply: reply
            validate(name, api, ask(provider, api, **settings))
            validate(name, api, ask(provider, api, stream=True, **usage, **settings))


# The makers' clients


@functools.cache
def tls_context():
    """Each client would otherwise load the system's certificates, which takes longer than its test."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def client_for(provider, api):
    if api == "messages":
        import anthropic as sdk

        kind, settings = sdk.Anthropic, {"base_url": provider.base_url.removesuffix("/v1"), "api_key": provider.key}
    else:
        import openai as sdk

        kind, settings = sdk.OpenAI, {"base_url": provider.base_url, "api_key": provider.key}
        if provider.query:
            kind, version = sdk.AzureOpenAI, provider.query["api-version"]
            settings = {"azure_endpoint": provider.origin, "api_key": provider.key, "api_version": version}
    return kind(max_retries=0, http_client=sdk.DefaultHttpxClient(verify=tls_context(), trust_env=False), **settings)


def join_chunks(chunks):
    """The SDK's own helper needs an index on each call, and joins the strings within reasoning_details."""
    message, usage = {"role": "assistant", "content": "", "tool_calls": []}, None
    for chunk in (chunk.to_dict(warnings=False) for chunk in chunks):
        usage = chunk.get("usage") or usage
        for name, value in (item for choice in chunk["choices"] for item in choice["delta"].items()):
            if name == "tool_calls":
                for call in value or []:
                    if call.get("id"):
                        message[name].append(call)
                    else:
                        message[name][-1]["function"]["arguments"] += call["function"]["arguments"]
            elif value and name != "role":
                message[name] = message.get(name, type(value)()) + value
    return {"choices": [{"message": message}], "usage": usage}


def call_with(client, api, body, streamed):
    if api == "chat" and streamed:
        return join_chunks(client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}))
    resource = client.chat.completions if api == "chat" else getattr(client, api)
    if not streamed:
        return resource.create(**body).to_dict()
    with resource.stream(**body) as stream:
        answer = stream.get_final_response() if api == "responses" else stream.get_final_message()
    return answer.to_dict(warnings=False)


def counts_in(api, usage):
    """Input, cached input and output."""
    if api == "chat":
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return usage["prompt_tokens"], cached, usage["total_tokens"] - usage["prompt_tokens"]
    if api == "responses":
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    cached, written = usage.get("cache_read_input_tokens", 0), usage.get("cache_creation_input_tokens", 0)
    return usage["input_tokens"] + cached + written, cached, usage["output_tokens"]


@pytest.mark.parametrize(("name", "api"), ENDPOINTS)
def test_the_official_client_finishes_a_tool_loop_and_is_told_the_usage_that_was_served(name, api):
    settings = {"tools": TOOLS[api], **SETTINGS.get((name, api), {})}
    with StrictProvider(name, two_turns, apis=[api]) as provider, client_for(provider, api) as client:
        for streamed in (False, True):
            first = call_with(client, api, body_for(provider, api, **settings), streamed)
            last = call_with(client, api, body_for(provider, api, next_history(api, first), **settings), streamed)
            assert "Both are made." in json.dumps(last)
            _, said, *results = provider.requests[-1].conversation.messages
            assert (said.text, said.calls) == (FIRST.text, CALLS)
            assert [(it.call_id, it.text) for it in results] == [(call.id, "ok") for call in said.calls]
            served = [(it.input, it.cached, it.output) for it in provider.served[-2:]]
            assert [counts_in(api, it["usage"]) for it in (first, last)] == served
            assert bool(provider.served[-1].cached) == (name != "ollama")
    assert provider.refusals == provider.losses == []


# What a script is shown


@pytest.mark.parametrize("api", PATHS)
def test_a_script_sees_the_same_conversation_through_each_api(api):
    format = {"name": "it", "schema": SCHEMA}
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    history, settings = {
        "chat": (
            [{"role": "system", "content": "Be brief."}, said([{"type": "image_url", "image_url": {"url": PICTURE}}])],
            {"tool_choice": "required", "response_format": {"type": "json_schema", "json_schema": format}},
        ),
        "responses": (
            [{"role": "developer", "content": "Be brief."}, said([{"type": "input_image", "image_url": PICTURE}])],
            {"tool_choice": "required", "text": {"format": {"type": "json_schema", **format}}},
        ),
        "messages": (
            [said([{"type": "image", "source": source}])],
            {"system": "Be brief.", "tool_choice": {"type": "any"}, "output_config": {"format": {"schema": SCHEMA}}},
        ),
    }[api]
    cap = {"max_output_tokens" if api == "responses" else "max_tokens": 99}
    with StrictProvider("vllm", lambda _: "Red.") as provider:
        ask(provider, api, history, tools=TOOLS[api], **settings, **cap)
    messages, tools = [Message("user", images=[PICTURE])], [Tool("bash", SCHEMA)]
    assert provider.requests[0].conversation == package.Conversation(
        "Be brief.", messages, tools, "required", SCHEMA, 99
    )


def said(content, role="user"):
    return {"role": role, "content": content}


def test_custom_tools_namespaces_and_stored_responses_work():
    namespace = {"type": "namespace", "name": "shell", "description": "", "tools": TOOLS["responses"]}
    tools = [{"type": "custom", "name": "patch"}, namespace]
    with StrictProvider("openai", lambda _: Reply("", [Call("patch", "*** x"), CALLS[0]], "Hm")) as provider:
        events = ask(provider, "responses", tools=tools, stream=True)
        validate("openai", "responses", events)
        first = events[-1]["response"]
        history = next_history("responses", first)
        ask(provider, "responses", history[-2:], tools=tools, previous_response_id=first["id"])
        calls = provider.requests[-1].conversation.messages[1].calls
        assert [(it.name, it.custom, it.namespace) for it in calls] == [("patch", True, None), ("bash", False, "shell")]
        post(provider, "responses", body_for(provider, "responses", [USER, *history[2:]], tools=tools))
        del history[3]["namespace"]
        post(provider, "responses", body_for(provider, "responses", history, tools=tools))
    without_reasoning, without_namespace = provider.refusals
    assert "without its required 'reasoning' item" in without_reasoning
    assert "Missing namespace" in without_namespace


def test_anthropic_counts_tokens_and_caches_only_what_is_marked():
    with StrictProvider("anthropic", lambda _: "yes") as provider:
        _, text = post(
            provider, "messages", {"model": provider.model, "messages": [USER]}, path="/messages/count_tokens"
        )
        for marks in ({}, {}, {"cache_control": MARK}, {"cache_control": MARK}):
            ask(provider, "messages", **marks)
    assert json.loads(text) == {"input_tokens": provider.served[0].input}
    assert [(bool(it.written), bool(it.cached)) for it in provider.served] == [(0, 0), (0, 0), (1, 0), (0, 1)]


@pytest.mark.parametrize("name", [name for name, api in ENDPOINTS if api == "chat"])
def test_a_chat_stream_has_usage_unasked_only_where_the_real_one_does(name):
    with StrictProvider(name, lambda _: "yes") as provider:
        assert any(it.get("usage") for it in ask(provider, "chat", stream=True)) == (name in ("deepseek", "openrouter"))


@pytest.mark.parametrize(("model", "index"), [("gemini-3.1-pro-preview", None), ("gemini-3.5-flash", 0)])
def test_gemini_streams_calls_that_only_their_ids_tell_apart(model, index):
    with StrictProvider("gemini", two_turns, model=model) as provider:
        chunks = ask(provider, "chat", tools=TOOLS["chat"], stream=True, stream_options={"include_usage": True})
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [(call.get("index"), "extra_content" in call) for call in calls] == [(index, True), (index, False)]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    usage = chunks[-1]["usage"]
    assert (
        usage["total_tokens"] - usage["prompt_tokens"] - usage["completion_tokens"] == provider.served[0].reasoning > 0
    )


# Refusals. Each case changes the second request of a good tool loop. A key is a path into the body.

GONE = object()
IMAGE_PART = [{"type": "image_url", "image_url": {"url": PICTURE}}]
CALL = "messages.1.tool_calls.0"
BROKEN = {f"{CALL}.function.arguments": '{"command": '}
LATE_SYSTEM = {"messages.4": said("Be brief.", "system")}
JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA, "strict": True}}
NO_THINKING = {"thinking": GONE, "messages.1.content.0": GONE}
REFUSED = {
    ("openai", "chat", None): [
        ({"top_k": 1}, "Unknown parameter: 'top_k'"),
        ({"messages": GONE}, "Missing required parameter: 'messages'"),
        ({"max_tokens": 9}, "Use 'max_completion_tokens' instead"),
        ({"stop": ["x"]}, "'stop' is not supported"),
        ({"reasoning_effort": GONE}, "Function tools with reasoning_effort"),
        ({"reasoning_effort": "minimal"}, "does not support 'minimal'"),
        ({"reasoning_effort": "low", "temperature": 0}, "'temperature' does not support 0"),
        ({"reasoning_effort": "low", "top_p": 0.5}, "'top_p' is not supported"),
        ({"model": "gpt-4.1"}, "'reasoning_effort' is not supported"),
        ({"stream_options": {}}, "only allowed when 'stream'"),
        ({"tools": GONE, "tool_choice": "auto"}, "only allowed when 'tools'"),
        ({"tools": TOOLS["chat"] * 129}, "array too long"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x' not found"),
        ({"tools.0.function.name": "a.b"}, "does not match pattern"),
        ({"tools.0.function.name": "a" * 65}, "maximum length 64"),
        ({"tools.0.function.strict": True}, "'additionalProperties' is required"),
        ({"tools.0.function.strict": True, "tools.0.function.parameters.additionalProperties": False}, "Missing 'comm"),
        ({"tools.0.function.parameters.type": "string"}, "must be a JSON Schema of"),
        ({"tools.0.function.parameters.properties.command.type": "array"}, "missing items"),
        ({"response_format": JSON_SCHEMA}, "Invalid schema for response_format"),
        ({"response_format": {"type": "json_object"}}, "the word 'json'"),
        ({f"{CALL}.id": "a" * 41}, "maximum length 40"),
        ({f"{CALL}.id": ""}, "empty string"),
        ({f"{CALL}.function.arguments": {}}, "wrong type"),
        ({"messages.1.tool_calls": []}, "empty array"),
        ({"messages.0.content": None}, "got null"),
        ({"messages.0.role": "model"}, "is not a role"),
        ({"messages.0.content": [{"type": "thinking"}]}, "Invalid value: 'thinking'"),
        ({"messages.2.content": IMAGE_PART}, "only allowed for messages with role 'user'"),
        ({"messages.3": USER}, "did not have response messages"),
        ({"messages.1": GONE}, "must be a response to"),
    ],
    ("openai", "responses", None): [
        ({"max_tokens": 99}, "Unknown parameter: 'max_tokens'"),
        ({"stream_options": {"include_usage": True}}, "stream_options.include_usage"),
        ({"max_output_tokens": 15}, "Expected a value >= 16"),
        ({"temperature": 0}, "'temperature' is not supported"),
        ({"model": "gpt-4.1", "include": ["reasoning.encrypted_content"]}, "Encrypted content is not supported"),
        ({"previous_response_id": "resp_1"}, "Previous response with id"),
        ({"input": []}, "Missing required parameter: 'input'"),
        ({"tools": TOOLS["chat"]}, "'tools[0].name'"),
        ({"tools.0.strict": True}, "'additionalProperties' is required"),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "'text.format.name'"),
        ({"input.1.encrypted_content": "made up"}, "could not be verified"),
        ({"input.1.id": "rs_other"}, "could not be verified"),
        ({"input.1.encrypted_content": GONE}, "Items are not persisted"),
        ({"input.2": {"type": "item_reference", "id": "msg_1"}}, "Items are not persisted"),
        ({"input.1.summary": GONE}, "'input[1].summary'"),
        ({"input.1.content": [{"type": "reasoning_text", "text": "Hm"}]}, "maximum length 0"),
        ({"input.2": USER}, "without its required following item"),
        ({"input.2.content.0.type": "input_text"}, "Invalid value: 'input_text'"),
        ({"input.0.content": [{"type": "input_image", "image_url": {"url": PICTURE}}]}, "expected an image URL"),
        ({"input.3.id": "call_1"}, "begins with 'fc'"),
        ({"input.3.id": "fc_1", "input.4.id": "fc_1"}, "Duplicate item"),
        ({"input.3.call_id": "a" * 65}, "maximum length 64"),
        ({"input.3.extra_content": {}}, "Unknown parameter: 'input[3].extra_content'"),
        ({"input.3": GONE}, "No tool call found"),
        ({"input.6": GONE}, "No tool output found"),
    ],
    ("anthropic", "messages", None): [
        ({"store": False}, "store: Extra inputs"),
        ({"system": None}, "should not be null"),
        ({"max_tokens": GONE}, "max_tokens: Field required"),
        ({"max_tokens": 200_000}, "maximum allowed number of output tokens"),
        ({"max_tokens": 1024}, "must be greater than `thinking.budget_tokens`"),
        ({"thinking.budget_tokens": 1023}, "greater than or equal to 1024"),
        ({"thinking.budget_tokens": GONE}, "budget_tokens: Field required"),
        ({"thinking.type": "adaptive"}, "budget_tokens: Extra inputs"),
        ({"temperature": 0.5}, "may only be set to 1"),
        ({"top_k": 5}, "`top_k` must be unset"),
        ({"top_p": 0.5}, "0.95"),
        (NO_THINKING | {"temperature": 1.5}, "range: 0..1"),
        (NO_THINKING | {"temperature": 0.5, "top_p": 0.5}, "cannot both be specified"),
        ({"tool_choice": {"type": "any"}}, "forces tool use"),
        ({"tool_choice": {"type": "tool", "name": "x"}}, "not found in provided tools"),
        ({"tools": GONE, "tool_choice": {"type": "any"}}, "while providing tools"),
        ({"tools": TOOLS["chat"]}, "Input tag 'function'"),
        ({"tools": TOOLS["messages"] * 2}, "must be unique"),
        ({"tools.0.name": "a.b"}, "should match pattern"),
        ({"tools.0.description": None}, "valid string"),
        ({"tools.0.input_schema": {}}, "should be 'object'"),
        ({"tools.0.input_schema.anyOf": []}, "at the top level"),
        ({"output_config": {"effort": "minimal"}}, "output_config.effort"),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "explicitly set to false"),
        ({"model": "claude-haiku-4-5", "output_config": {"effort": "low"}}, "effort parameter"),
        ({"system": [{"type": "text", "text": "x", "cache_control": MARK}] * 4}, "Found 5"),
        ({"messages.3": said("Be brief.", "system")}, 'Unexpected role "system"'),
        ({"messages.3": said("The answer is", "assistant")}, "prefill"),
        ({"messages.0.content": ""}, "non-empty content"),
        ({"messages.0.content": IMAGE_PART}, "Input tag 'image_url'"),
        ({"messages.0.content": [{"type": "image", "source": {"media_type": "image/bmp"}}]}, "media_type"),
        ({"messages.1.role": "user"}, "can only be in `assistant` messages"),
        ({"messages.1.content.0.thinking": "Changed."}, "Invalid `signature`"),
        ({"messages.1.content.0.signature": ""}, "Invalid `signature`"),
        ({"messages.1.content.0.cache_control": MARK}, "Extra inputs"),
        ({"messages.1.content.0": {"type": "redacted_thinking", "data": "x"}}, "Invalid `data`"),
        ({"messages.1.content.0": GONE}, "Expected `thinking`"),
        ({"messages.1.content.1.text": ""}, "must be non-empty"),
        ({"messages.1.content.1.text": "\n"}, "non-whitespace"),
        ({"messages.1.content.2.id": "functions.bash:0"}, "should match pattern"),
        ({"messages.1.content.2.input": "{}"}, "valid dictionary"),
        ({"messages.1.content.2.id": "a", "messages.1.content.3.id": "a"}, "ids must be unique"),
        ({"messages.2.content.0": {"type": "text", "text": "Here:"}}, "without `tool_result` blocks"),
        ({"messages.2.content.0.tool_use_id": "x"}, "unexpected `tool_use_id`"),
        ({"messages.2.content.0.is_error": True, "messages.2.content.0.content": ""}, "cannot be empty"),
    ],
    ("anthropic", "messages", "claude-opus-5-5"): [
        ({"thinking": THINKING}, '"thinking.type.enabled" is not supported'),
        ({"thinking": {"type": "disabled"}}, '"thinking.type.disabled" is not supported'),
        ({"temperature": 0}, "deprecated"),
        ({"tool_choice": {"type": "any"}}, "not supported for this model"),
        ({"system": "Added later."}, "bound to a different conversation"),
        ({"messages.0.role": "system"}, "must follow a 'user' message"),
        ({"messages.3": said("Be brief.", "system"), "messages.4": USER}, "must precede an 'assistant'"),
    ],
    ("gemini", "chat", None): [
        ({"store": False}, 'Unknown name "store"'),
        ({"max_tokens": 9, "max_completion_tokens": 9}, "cannot both be set"),
        ({"reasoning_effort": "xhigh"}, "Invalid reasoning_effort"),
        ({"tools.0.function.name": "1a"}, "Invalid name"),
        ({"tools.0.type": "custom"}, "Invalid tool type"),
        ({"messages": [said("Be brief.", "system")]}, "contents is not specified"),
        ({f"{CALL}.extra_content": GONE}, "missing a thought_signature"),
        ({f"{CALL}.extra_content.google.thought_signature": "AAAA"}, "Corrupted"),
        ({"messages.2.content": IMAGE_PART}, "Invalid content part type"),
        ({"messages.2.tool_call_id": "x"}, "Name cannot be empty"),
        ({"messages.3": GONE}, "number of function response parts"),
        (BROKEN, "invalid argument"),
    ],
    ("deepseek", "chat", None): [
        ({"messages.1.reasoning_content": GONE}, "must be passed back"),
        ({"messages.0.content": IMAGE_PART}, "unknown variant `image_url`"),
        ({"messages.0.role": "developer"}, "unknown variant `developer`"),
        ({"messages.4": said(None, "assistant")}, "content or tool_calls must be set"),
        ({"messages.3": GONE}, "did not have response messages"),
        ({"response_format": JSON_SCHEMA}, "unavailable now"),
        ({"stream_options": {"include_usage": True}}, "stream = true"),
        ({"max_tokens": 400_000}, "valid range"),
        ({"tool_choice": "required"}, "does not support this tool_choice"),
        ({"tools": TOOLS["chat"] * 2}, "must be unique"),
        ({"tools.0.type": "custom"}, "unknown variant `custom`"),
    ],
    ("deepseek", "responses", None): [({"input.1": GONE}, "must be passed back")],
    ("deepseek", "messages", None): [({"messages.1.content.0": GONE}, "must be passed back")],
    ("openrouter", "chat", None): [
        ({"messages.1.reasoning_details": GONE}, "reasoning details to be preserved"),
        ({"messages.3": GONE}, "did not have response messages"),
    ],
    ("openrouter", "chat", "anthropic/claude-sonnet-4.6"): [
        ({"messages.1.reasoning_details.0.text": "Two"}, "Invalid `signature`"),
    ],
    ("azure", "chat", None): [
        ({"max_tokens": 9}, "Use 'max_completion_tokens' instead"),
        ({"reasoning_effort": "low"}, "Function tools with reasoning_effort"),
    ],
    ("ollama", "chat", None): [
        (BROKEN, "invalid tool call arguments"),
        ({"messages.0.content": None}, "invalid message content type"),
        ({"messages.0.content": [{"type": "file"}]}, "invalid message format"),
        ({"messages.0.content": [{"type": "image_url", "image_url": {"url": "http://a.invalid/"}}]}, "image URLs"),
        ({"messages.0.content": [{"type": "image_url", "image_url": {"url": "data:image/gif;"}}]}, "invalid image"),
    ],
    ("ollama", "responses", None): [({"input.3.type": "custom_tool_call"}, "unknown input item type")],
    ("vllm", "chat", None): [
        (BROKEN, "Expecting value"),
        (LATE_SYSTEM, "must be at the beginning"),
        ({"messages.0.role": "developer"}, "Unexpected message role"),
        ({"messages.0.role": "system"}, "No user query"),
        ({"stream_options": {"include_usage": True}}, "`stream=True`"),
        ({"tools": []}, "empty array"),
        ({"tools.0.type": "custom"}, "should be 'function'"),
        ({"tools": GONE, "tool_choice": "auto"}, "`tools` must be set"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "does not match any"),
    ],
    ("sglang", "chat", None): [
        (BROKEN, "must be valid JSON"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, "name: Field required"),
        (LATE_SYSTEM, "must be at the beginning"),
        ({"tools": GONE, "tool_choice": "required"}, "Tools cannot be empty"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "not found in tools list"),
    ],
}
LOST = {
    ("openai", "responses", None): [({"input.1": GONE}, "was not sent back")],
    ("anthropic", "messages", "claude-opus-5-5"): [({"messages.1.content.0": GONE}, "was not sent back")],
    ("gemini", "chat", None): [
        ({f"{CALL}.extra_content.google.thought_signature": "skip_thought_signature_validator"}, "a stand-in"),
    ],
    ("deepseek", "chat", None): [
        ({"messages.1.reasoning_content": ""}, "came back changed"),
        ({"max_completion_tokens": 9}, "max_completion_tokens is ignored"),
    ],
    ("ollama", "chat", None): [
        ({"max_completion_tokens": 9}, "max_completion_tokens is ignored"),
        ({"tool_choice": "required"}, "tool_choice is ignored"),
    ],
}
MODEL_SETTINGS = {"claude-opus-5-5": {}, "anthropic/claude-sonnet-4.6": {"reasoning": {"effort": "low"}}}


def changed(body, changes):
    body = json.loads(json.dumps(body))
    for path, value in changes.items():
        *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
        holder = functools.reduce(operator.getitem, parents, body)
        if value is GONE:
            del holder[last]
        elif last == len(holder):
            holder.append(value)
        else:
            holder[last] = value
    return body


def good_request(provider, name, api):
    settings = {"tools": TOOLS[api], **MODEL_SETTINGS.get(provider.model, SETTINGS.get((name, api), {}))}
    history = next_history(api, ask(provider, api, **settings))
    ask(provider, api, history, **settings)
    assert provider.losses == []
    return body_for(provider, api, history, **settings)


@pytest.mark.parametrize(("name", "api", "model"), REFUSED)
def test_each_refusal_fires(name, api, model):
    with StrictProvider(name, two_turns, model=model) as provider:
        good = good_request(provider, name, api)
        for changes, words in REFUSED[name, api, model]:
            status, text = post(provider, api, changed(good, changes))
            assert status in (400, 404), changes
            message = provider.refusals.pop()
            assert words in message
            assert json.dumps(message) in text
    assert len(provider.served) == 2


@pytest.mark.parametrize(("name", "api", "model"), LOST)
def test_what_a_maker_accepts_but_goes_without_is_recorded(name, api, model):
    with StrictProvider(name, two_turns, model=model) as provider:
        good = good_request(provider, name, api)
        for changes, words in LOST[name, api, model]:
            assert post(provider, api, changed(good, changes))[0] == 200
            assert words in provider.losses.pop()
            assert provider.requests[-1].conversation.max_tokens != 9


def test_redacted_thinking_has_to_come_back_with_the_rest():
    with StrictProvider("anthropic", lambda _: Reply("", CALLS, "Hm", redacted=True)) as provider:
        validate("anthropic", "messages", ask(provider, "messages", thinking=THINKING, stream=True))
        good = good_request(provider, "anthropic", "messages")
        assert "cannot be modified" in post(provider, "messages", changed(good, {"messages.1.content.1": GONE}))[1]


@pytest.mark.parametrize(("name", "api"), ENDPOINTS)
def test_a_wrong_key_model_or_api_is_refused(name, api):
    with StrictProvider(name, lambda _: "yes", apis=[api]) as provider:
        body = body_for(provider, api)
        wrong_key = provider.profile.headers(api, "wrong")
        assert post(provider, api, body, wrong_key)[0] == {"ollama": 200, "gemini": 400}.get(name, 401)
        takes_any_model = name == "sglang" or (name, api) == ("azure", "chat")
        status = 200 if takes_any_model else 400 if name in ("deepseek", "openrouter") else 404
        assert post(provider, api, body | {"model": "other"})[0] == status
        assert [post(provider, other, body)[0] for other in PATHS if other != api] == [404, 404]


def test_anthropic_and_azure_need_a_version_and_azure_its_own_header():
    for name, api in (("anthropic", "messages"), ("azure", "chat")):
        with StrictProvider(name, lambda _: "yes") as provider:
            body = body_for(provider, api)
            bearer = {"Authorization": f"Bearer {provider.key}", "anthropic-version": "2023-06-01"}
            assert post(provider, api, body, bearer)[0] == (401 if name == "azure" else 200)
            unversioned = post(provider, api, body, {"x-api-key": provider.key, "api-key": provider.key}, query={})
            assert unversioned[0] == (404 if name == "azure" else 400)


# Faults


@pytest.mark.parametrize(("name", "api"), ENDPOINTS)
def test_each_fault_reaches_the_official_client_as_a_failure(name, api):
    with StrictProvider(name, None, apis=[api]) as provider, client_for(provider, api) as client:
        body = body_for(provider, api)
        for kind in ("rate_limit", "overloaded", "context", "server", "credit"):
            provider.script = lambda _, kind=kind: HttpError(kind, {"Retry-After": "3"})
            with pytest.raises(Exception, match=str(provider.profile.fault(kind).status)) as raised:
                call_with(client, api, body, streamed=False)
            assert raised.value.response.headers["Retry-After"] == "3"
        for after in (None, Reply("Half")):
            provider.script = lambda _, after=after: ErrorInside("overloaded", after)
            status, text = post(provider, api, body | {"stream": True})
            assert status == (503 if name == "ollama" and not after else 200)
            assert ("Half" in text) == bool(after)
            if (name, api) == ("deepseek", "chat"):
                assert "insufficient_system_resource" in text
            elif (name, status) == ("ollama", 200):
                assert not any(end in text for end in ('"finish_reason":"', "response.completed", "message_stop"))
            else:
                with pytest.raises(
                    Exception, match=r"(?i)overloaded|busy|full|unable|returned error|response.completed"
                ):
                    call_with(client, api, body, streamed=True)
            assert (post(provider, api, body)[0] == 200) == (name in ("deepseek", "openrouter") and api == "chat")
    assert provider.served == provider.refusals == []


@pytest.mark.parametrize("api", PATHS)
def test_a_cut_drops_the_connection_or_ends_the_body_early(api):
    with StrictProvider("vllm", lambda _: Cut(FIRST, 3, clean=True)) as provider:
        assert len(ask(provider, api, stream=True)) == 3
        provider.script = lambda _: Cut(FIRST, 3)
        for streamed in (True, False):
            with pytest.raises(http.client.IncompleteRead):
                ask(provider, api, stream=streamed)
    assert provider.served == []


def test_a_mistake_in_the_script_fails_the_test():
    with pytest.raises(ZeroDivisionError), StrictProvider("vllm", lambda _: 1 / 0) as provider:
        assert post(provider, "chat", body_for(provider, "chat"))[0] == 500


async def test_a_script_that_blocks_holds_up_neither_other_calls_nor_the_end():
    entered, release = threading.Event(), threading.Event()

    def script(_):
        if not entered.is_set():
            entered.set()
            release.wait()
        return "yes"

    with StrictProvider("vllm", script) as provider:
        held = asyncio.create_task(asyncio.to_thread(ask, provider, "chat"))
        await asyncio.to_thread(entered.wait)
        ask(provider, "chat")
    release.set()
    with pytest.raises(ConnectionError):
        await held
