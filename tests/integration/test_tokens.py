"""Token ids and logprobs under `client.type = "train"`."""

import json

import pytest

from ..support.clients import RULES, Messages
from ..support.model import Raw, bash_call
from ..support.project import merge
from ..support.rollouts import BASH, Attempt
from ..support.tokens import LOGPROB, by_bytes, training, with_tokens


async def played(model, *calls, **options):
    """The bash agent takes a turn for each call."""
    model.answer = lambda _: calls[len(model.requests) - 1]
    attempt = await Attempt(*["go"] * len(calls), agent=merge(training(model), BASH), **options)
    attempt.trace.ok = attempt.trace.is_completed
    return attempt


@pytest.mark.parametrize("server", ["vllm", "sglang"])
async def test_a_call_that_extends_another_joins_its_sample(model, server):
    calls = with_tokens([1, 2], [3, 4], server=server), with_tokens([1, 2, 3, 4, 5], [6], server=server)
    trace = (await played(model, *calls)).trace
    assert trace.samples() == [
        ([1, 2, 3, 4, 5, 6], [0, 0, 1, 1, 0, 1], [0, 0, 3 * LOGPROB, 4 * LOGPROB, 0, 6 * LOGPROB])
    ]
    assert [node.message.role for node in trace.nodes] == ["system", "user", "assistant", "user", "assistant"]
    assert [span.model_dump() for span in trace.calls[0].weight_versions] == [{"version": "7", "start": 0, "end": 2}]
    sent = model.requests[0]
    assert (sent["stream"], sent["logprobs"], sent["return_token_ids"], "stream_options" in sent) == (
        False,
        True,
        True,
        False,
    )


async def test_any_other_call_starts_a_sample_of_the_servers_own_ids(model):
    trace = (await played(model, with_tokens([1, 2], [3, 4]), with_tokens([1, 2, 4, 5], [6]))).trace
    assert [sample[:2] for sample in trace.samples()] == [
        ([1, 2, 3, 4], [0, 0, 1, 1]),
        ([1, 2, 4, 5, 6], [0, 0, 0, 0, 1]),
    ]


async def test_llama_cpp_is_asked_for_its_prompts_ids(model):
    answers = [
        with_tokens([1, 2], [3], server="llama.cpp"),
        Raw(200, '{"prompt": "<s>go"}'),
        Raw(200, '{"tokens": [1, 2]}'),
    ]
    model.answer = lambda _: answers[len(model.requests) - 1]
    trace = (await Attempt("chat('go')", agent=training(model))).trace
    assert (model.paths[1:], model.requests[2]["content"]) == (["/apply-template", "/tokenize"], "<s>go")
    assert (trace.nodes[1].token_ids, trace.nodes[1].mask) == ([1, 2, 3], [False, False, True])


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"usage": {"prompt_tokens": 2, "completion_tokens": 10}}, "7 token ids, 7 logprobs and a usage of 10"),
        ({"usage": {"prompt_tokens": 3, "completion_tokens": 7}}, "2 ids for its prompt"),
        ({"logprobs": [-1.0] * 6}, "6 logprobs"),
        ({"logprobs": [-9999.0] * 7}, "not a finite number"),
    ],
)
async def test_counts_that_disagree_make_a_trace_unfit_and_leave_it_scored(model, flaw, words):
    trace = (await played(model, with_tokens([9], [8]), with_tokens([1, 2], [*range(7)], **flaw))).trace
    assert (trace.ok, trace.agent.trainable, trace.samples()) == (True, False, [])
    assert words in trace.info["unfit_for_training"]


@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [
        ("plain text", "chat('a')", "gave no token ids"),
        (with_tokens([1], [2], logprobs=[]), "chat('a')", "gave no logprobs"),
        (Raw(400, "Unrecognized request argument: return_token_ids"), "chat('a')", "It gives no token ids"),
    ],
)
async def test_a_server_without_ids_stops_the_run(model, answer, code, words):
    model.answer = lambda _: answer
    attempt = await Attempt(f"{code}; say('42')", agent=training(model))
    assert (attempt.error.type, attempt.remedy, words in attempt.error.message) == ("NoTokenIds", "stop", True)


async def test_an_agent_of_another_api_is_trained_through_translation(open_route, model):
    model.answer = by_bytes
    route, origin = await open_route(client=training(model)["client"])
    client = Messages(origin, route.secret)
    for prompt in "ab":
        client.user(prompt)
        assert (await client.ask()).text == "ok"
    tokens = [token for node in route.tree.nodes for token in node.token_ids]
    assert (bytes(tokens).decode(), model.requests[0]["stream"]) == (f"{RULES}|a|ok|b|ok", False)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agent_gets_what_it_asked_for_and_no_ids(open_route, model, stream):
    import openai

    model.answer = lambda _: with_tokens([1, 2], [3], message=bash_call("ls") | {"content": "Looking."})
    route, origin = await open_route(client=training(model)["client"])
    chat = openai.AsyncOpenAI(base_url=f"{origin}/v1", api_key=route.secret).chat.completions
    asked = {"model": "m", "messages": [{"role": "user", "content": "go"}]}
    if stream:
        async with chat.stream(**asked, stream_options={"include_usage": True}) as events:
            got = await events.get_final_completion()
    else:
        got = await chat.create(**asked)
    [choice] = got.choices
    assert (choice.message.content, choice.finish_reason, got.usage.completion_tokens) == ("Looking.", "tool_calls", 1)
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"command": "ls"}
    assert ("token_ids" not in got.to_json(), choice.logprobs) == (True, None)


async def test_ids_that_would_spell_out_a_secret_are_dropped(model, monkeypatch):
    monkeypatch.setenv("TOKEN", "lasting-secret-1")
    model.answer = lambda _: with_tokens([1, 2], [3])
    agent = training(model) | {"harness": {"forward_env": ["TOKEN"]}}
    for variable, ids in (("TOKEN", []), ("OPENAI_API_KEY", [1, 2, 3])):
        trace = (await Attempt(f"chat(os.environ[{variable!r}])", agent=agent)).trace
        assert (trace.nodes[1].token_ids, trace.agent.trainable) == (ids, bool(ids))
