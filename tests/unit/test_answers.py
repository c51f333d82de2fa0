"""Odd answers and errors of providers, and what each is read as."""

import json

import pytest

from rollstream.workers.failures import ContextExceeded, ProviderUnavailable
from rollstream.workers.gateway.apis.answer import openai_usage
from rollstream.workers.gateway.apis.known import ENDPOINT_APIS
from rollstream.workers.gateway.errors import classify
from rollstream.workers.gateway.events import Listener, read_stream

from ..support.model import event

DONE = "data: [DONE]\n\n"
STOP = event({}, "stop")


async def read(api, *pieces):
    async def chunks():
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            yield (piece if isinstance(piece, str) else f"data: {json.dumps(piece)}\n\n").encode()

    await read_stream(chunks(), answer := ENDPOINT_APIS[api].answer_type(), Listener(), timeout=600)
    return answer


def usage(tokens):
    return event(usage={"prompt_tokens": 10, "completion_tokens": tokens})


@pytest.mark.parametrize(
    "words",
    [
        "Context length exceeded",
        "model_context_window_exceeded",
        "Context size has been exceeded.",
        "This model's context length is only 8192 tokens",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192.",
        "Prompt exceeds max length",
        "prompt token count of 74490 exceeds the limit of 72000",
        "Too many input tokens. Max input tokens: 8192",
        json.dumps({"message": "Provider returned error", "metadata": {"raw": '{"message": "prompt is too long"}'}}),
    ],
)
def test_a_full_context_is_known_in_other_words(words):
    assert isinstance(classify(400, json.dumps({"error": {"message": words}})), ContextExceeded)


@pytest.mark.parametrize(
    "error",
    [
        "Invalid 'input': array too long. Expected an array with maximum length 16384",
        "Input image exceeds the maximum of 5242880 bytes",
        "Too many tokens, please wait before trying again.",
        "Daily token limit exceeded",
        "Input exceeds the limit of 6000 tokens per minute (TPM)",
        {"detail": [{"msg": "Input should be a valid string", "input": {"content": "input is too long"}}]},
        {"error": {"message": 'The worker crashed on {"role": "tool", "content": "input is too long"}'}},
        {"error": {"message": "[{'msg': 'Field required', 'input': 'prompt is too long'}]"}},
    ],
    ids=lambda error: str(error)[:40],
)
def test_another_limit_or_a_quote_of_the_request_is_not_a_full_context(error):
    assert not isinstance(classify(400, json.dumps(error)), ContextExceeded)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ({"total_tokens": 5014, "cache_read_input_tokens": 5000}, (10, 5000, 4)),
        ({"prompt_tokens_details": {"cached_tokens": 500}}, (10, 500, 4)),
        ({"prompt_cache_hit_tokens": 6, "total_tokens": 14}, (4, 6, 4)),
        ({"total_tokens": 914}, (10, None, 904)),
        ({"completion_tokens": 0, "total_tokens": 11}, (10, None, 0)),
        (
            {"prompt_tokens": "10", "completion_tokens": 4.0, "total_tokens": "14", "reasoning_tokens": {}},
            (10, None, 4),
        ),
    ],
)
def test_each_token_counts_once(raw, expected):
    counted = openai_usage({"prompt_tokens": 10, "completion_tokens": 4} | raw, "prompt_tokens", "completion_tokens")
    assert (counted.prompt_tokens, counted.cached_input_tokens, counted.completion_tokens) == expected


COMPLETED = {"type": "response.completed", "response": {"usage": {"input_tokens": 1, "output_tokens": 5}}}


@pytest.mark.parametrize(
    ("api", "pieces"),
    [
        ("chat", [STOP, DONE]),
        ("chat", [STOP]),
        ("chat", [event({}, "length"), usage(0), DONE]),
        ("chat", [event({"content": "\n"}, "stop"), usage(0), DONE]),
        ("chat", [event({"content": "Let me look."}, "tool_calls"), usage(9), DONE]),
        ("chat", [event({"content": "4"}), 'event: error\ndata: {"message": "down", "code": 500}\n\n', STOP, DONE]),
        ("chat", [event({"content": "4"}, "stop"), ProviderUnavailable("reset")]),
        ("responses", [{"type": "response.function_call_arguments.delta", "delta": "{"}, COMPLETED]),
    ],
    ids=["no usage", "cut before usage", "length", "blank", "lost call", "named error", "reset", "unfinished call"],
)
async def test_an_answer_without_evidence_of_its_end_is_a_failure(api, pieces):
    with pytest.raises(ProviderUnavailable):
        await read(api, *pieces)


@pytest.mark.parametrize(
    "pieces",
    [
        ["\ufeff" + event({"content": "4"}), event({"content": "2"}), STOP],
        ['data: {"choices": [{"delta":\ndata: {"content": "42"}}]}\n\n', "data: ping\n\n", STOP],
        [event({"content": "42"}).rstrip() + "\n", STOP.rstrip()],
        [event({"content": "42"}), {"choices": [{"delta": {}, "message": {"content": "42"}, "finish_reason": "stop"}]}],
        [
            event({"content": "42", "reasoning_details": [{"text": "a"}, 7]}, "stop"),
            usage(2),
            ProviderUnavailable("reset"),
        ],
    ],
    ids=["byte order mark", "data in two lines", "no blank lines", "repeated message", "reset after the usage"],
)
async def test_odd_framing_gives_the_same_answer(pieces):
    assert (await read("chat", *pieces)).message().content == "42"


A, B = '{"n": "a"}', '{"n": "b"}'


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([("1", "bash", "{}"), ("", "", A)], [A]),
        ([("1", "bash", A), ("1", "bash", A)], [A]),
        ([("1", "ba", ""), ("", "sh", A)], [A]),
        ([("1", "bash", A[:3]), ("1", "bash", A[3:])], [A]),
        ([("1", "bash", A[:3]), ("2", "", A[3:])], [A]),
        ([("1", "bash", A), ("2", "", ""), ("", "bash", B)], [A, B]),
        ([("", "bash", "{}"), ("", "bash", "{}"), ("", "bash", B)], ["{}", "{}", B]),
    ],
    ids=["{} first", "repeated", "name in pieces", "name repeated", "an id for each piece", "id first", "no ids"],
)
async def test_tool_calls_are_put_together_however_they_are_streamed(parts, expected):
    calls = [{"index": 0, "id": id, "function": {"name": name, "arguments": text}} for id, name, text in parts]
    answer = await read("chat", *(event({"tool_calls": [call]}) for call in calls), STOP)
    assert [(call.name, call.arguments) for call in answer.message().tool_calls] == [("bash", it) for it in expected]


async def test_the_messages_of_one_response_do_not_run_together():
    first = {"type": "response.output_item.done", "item": {"content": [{"type": "output_text", "text": "Step 1"}]}}
    answer = await read("responses", first, {"type": "response.output_text.delta", "delta": "42"}, COMPLETED)
    assert answer.message().content == "Step 1\n\n42"


@pytest.mark.parametrize(
    ("api", "start", "empty"),
    [
        ("chat", {}, {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": ""}}]}}]}),
        ("responses", {}, {"type": "response.queued"}),
        (
            "messages",
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": ""}},
        ),
    ],
)
def test_an_event_that_adds_nothing_is_silence(api, start, empty):
    answer = ENDPOINT_APIS[api].answer_type()
    for it in (start, empty):
        answer.add_event(json.dumps(it).encode())
    assert answer.last_event_was_empty
