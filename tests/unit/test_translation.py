"""Properties of the model APIs' readers and writers."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.schemas.messages import Message, ToolCall, Usage, image_part, text_part
from rollstream.workers.failures import Failure, ProviderUnavailable
from rollstream.workers.gateway.apis.known import ENDPOINT_APIS, GEMINI
from rollstream.workers.gateway.apis.neutral import MALFORMED, PromptMessage, Request, Tool, Untranslatable
from rollstream.workers.gateway.events import Listener, read_stream
from rollstream.workers.gateway.translation import Translation

from ..support.damage import damaged
from ..support.model import render
from ..support.pictures import RED_URL

TEXT = st.lists(st.sampled_from(["a", " b", "\n", '"', "\\", "é", "😀", "}", "data: ", "\u2028"])).map("".join)
WORDS = TEXT.map(lambda text: f"<{text}>")
NAMES = ["bash", "a-b", "x" * 64]
ARGUMENTS = st.dictionaries(WORDS, TEXT | st.integers(-9, 9) | st.lists(st.none(), max_size=1), max_size=2)
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), max_size=3)
PICTURES = st.lists(st.sampled_from([RED_URL, "https://example.com/a.png"]), max_size=2)
TURNS = st.lists(st.tuples(WORDS, PICTURES, st.just("") | WORDS, CALLS, WORDS), min_size=1, max_size=3)
USAGE = Usage(prompt_tokens=4, completion_tokens=5, cached_input_tokens=6)
SHARES = st.integers(0, 5000).map(lambda part: 1 - part / 5000)
APIS = st.sampled_from(list(ENDPOINT_APIS.values()))


def tool_calls(calls, turn=0):
    return [
        ToolCall(id=f"call_{turn}_{number}", name=name, arguments=json.dumps(arguments))
        for number, (name, arguments) in enumerate(calls)
    ]


def conversation(system, turns):
    messages = [PromptMessage("system", [text_part(system)])]
    for turn, (prompt, pictures, text, calls, reply) in enumerate(turns):
        messages.append(PromptMessage("user", [text_part(prompt), *map(image_part, pictures)]))
        if calls := tool_calls(calls, turn):
            messages.append(PromptMessage("assistant", [text_part(text)], calls=calls))
            messages += [PromptMessage("tool", [text_part(call.arguments)], call_id=call.id) for call in calls]
        messages.append(PromptMessage("assistant", [text_part(reply)]))
    return messages


def read(api, body):
    request = api.read_options(body)
    request.messages = api.read_messages(body)
    request.tools = api.read_tools(body)
    return request


def calls_of(calls):
    return [(call.id, call.name, json.loads(call.arguments)) for call in calls or []]


def meaning(request):
    messages = [(it.role, it.text, it.pictures, calls_of(it.calls), it.call_id) for it in request.messages]
    tools = [(tool.name, tool.fields["parameters"]) for tool in request.tools]
    return messages, tools, request.tool_choice, request.allowed_tools, request.parallel_tool_calls, request.sampling


@settings(max_examples=60)
@given(WORDS, TURNS, st.lists(APIS, min_size=1, max_size=4), st.sampled_from([[], ["a-b"]]), st.booleans())
def test_a_conversation_survives_any_chain_of_translations(system, turns, apis, allowed, parallel):
    tools = [Tool("function", {"name": name, "parameters": {"type": "object", "properties": {}}}) for name in NAMES]
    sampling = {"max_tokens": 99, "temperature": 0.5}
    request = first = Request(conversation(system, turns), tools, "required", allowed, parallel, sampling=sampling)
    for api in apis:
        request = read(api, json.loads(json.dumps(Translation(api, request, "m", {}).body)))
    assert meaning(request) == meaning(first)


@given(
    st.lists(st.text("a.:_ é", min_size=1, max_size=3) | st.sampled_from(["a__a", "a.a", "n" * 80]), unique=True), APIS
)
def test_any_tool_gets_a_name_that_providers_take_and_its_calls_find_it_again(names, api):
    translation = Translation(api, Request([], [Tool("function", {"name": name}) for name in names]), "m", {})
    sent = [tool.name for tool in api.read_tools(translation.body)]
    assert all(len(name) <= 64 and name.isascii() and name.replace("-", "_").isidentifier() for name in sent)
    calls = [ToolCall(id="", name=name, arguments="") for name in sent]
    assert [translation.call_for_agent(call, "spare")[0].name for call in calls] == names


async def answer_from(api, chunks):
    async def arriving():
        for chunk in chunks:
            yield chunk

    await read_stream(arriving(), answer := api.answer_type(), Listener(), timeout=600)
    return answer


def as_said(message):
    return message.content or "", message.reasoning_content or "", calls_of(message.tool_calls)


SAID = st.builds(
    lambda text, reasoning, calls: Message(
        role="assistant", content=text, reasoning_content=reasoning, tool_calls=tool_calls(calls)
    ),
    WORDS,
    TEXT,
    CALLS,
)


@given(APIS, SAID, st.sampled_from(["\n", "\r\n"]), st.lists(SHARES, max_size=8), st.just(1) | SHARES)
async def test_however_a_stream_is_split_or_cut_it_gives_the_whole_answer_or_a_failure(api, said, newline, shares, cut):
    request = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
    # The raw character lets a split fall inside it.
    stream = re.sub(r"(?<!\\)\\u00e9", "é", render(api.path, request, said, USAGE)).replace("\n", newline).encode()
    end = round(len(stream) * cut)
    splits = sorted(round(end * share) for share in shares)
    try:
        answer = await answer_from(api, [stream[a:b] for a, b in zip([0, *splits], [*splits, end], strict=True)])
    except ProviderUnavailable:
        assert end < len(stream)
        return
    assert (as_said(answer.message()), answer.ending) == (as_said(said), "tool_calls" if said.tool_calls else "stop")
    assert answer.usage == USAGE or end < len(stream)


@settings(max_examples=60)
@given(APIS, SAID, st.sampled_from(["length", "refusal", None]))
async def test_a_written_answer_reads_the_same_as_a_stream_and_as_a_body(api, said, ending):
    ending = ending or ("tool_calls" if said.tool_calls else "stop")
    writer = api.writer_type({"stream_options": {"include_usage": True}}, "m")
    (whole := api.answer_type()).add_body(json.dumps(writer.write_message(said, [], ending, USAGE)).encode())
    for answer in (whole, await answer_from(api, [writer.take_events()])):
        assert (as_said(answer.message()), answer.ending, answer.usage) == (as_said(said), ending, USAGE)


GEMINI_REQUEST = {
    "systemInstruction": {"parts": [{"text": "rules"}]},
    "contents": [
        {"role": "user", "parts": [{"text": "a"}, {"inlineData": {"mimeType": "image/png", "data": "AA-_"}}]},
        {"role": "model", "parts": [{"text": "hm", "thought": True}, {"functionCall": {"name": "f", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"output": "b"}}}]},
    ],
    "tools": [{"functionDeclarations": [{"name": "f", "parameters": {"type": "OBJECT", "nullable": True}}]}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}},
    "generationConfig": {"topK": 3.0, "thinkingConfig": {"thinkingBudget": 0}, "responseMimeType": "application/json"},
}


@pytest.mark.parametrize("api", [*ENDPOINT_APIS.values(), GEMINI], ids=lambda api: api.name)
@given(data=st.data(), endpoint=APIS)
def test_any_damaged_request_is_translated_or_refused(api, endpoint, data):
    body = GEMINI_REQUEST if api is GEMINI else Translation(api, read(GEMINI, GEMINI_REQUEST), "m", {}).body
    try:
        request = read(api, damaged(data, body))
        records = [message.record() for message in request.messages]
        translated = Translation(endpoint, request, "m", {}).body
    except (*MALFORMED, Untranslatable, Failure):
        return
    assert (json.loads(json.dumps(translated))["model"], len(records)) == ("m", len(request.messages))
