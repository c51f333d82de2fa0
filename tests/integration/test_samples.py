"""What a sample knows besides its tokens, and why a rollout splits into several."""

import json
import pickle

import pytest

from rollstream.pipeline import AsyncRun, read_episodes
from rollstream.pipeline.results.folder import RunFolder
from rollstream.pipeline.results.report import Report

from ..support.feeds import training_config
from ..support.inference import LAYERS, TOP_K, calling, conversation, experts_of, logprob_of
from ..support.project import puppet_seat
from ..support.rollouts import Attempt
from ..support.tokens import training, with_tokens

TOOL = {"type": "function", "function": {"name": "f"}}


def asking(*texts, system="rules", **more):
    return f"say({calling(*texts, system=system, **more)}[1])"


async def scored(*prompts, server, **client):
    agent = server.seat(**client) | puppet_seat()
    trace = (await Attempt(*prompts, agent=agent)).trace
    trace.ok = trace.is_completed
    return trace


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (asking("a", "ok", "b", max_tokens=5), None),
        (asking("a", "ok", "b", temperature=0.5), "sampling_changed"),
        (asking("a", "ok", "b", system="other rules"), "system_prompt_changed"),
        (asking("a", "ok", "b", tools=[TOOL]), "tools_changed"),
        (asking("a", "edited", "b"), "agent_changed_history"),
        (asking("shortened", "ok", "b"), "agent_changed_history"),
        (asking("Name this chat."), "new_conversation"),
    ],
)
async def test_a_split_that_the_agent_causes_has_its_reason(inference, second, reason):
    trace = await scored(asking("a"), second, server=inference(reply=lambda _: {"content": "ok"}))
    assert [call.split_reason for call in trace.calls] == [None, reason]
    assert trace.info["samples"] == {"count": len(trace.samples()), "splits": {reason: 1} if reason else {}}


@pytest.mark.parametrize(
    ("prompt", "message", "reason"),
    [
        ([1, 2, 34, 5], {}, "answer_rewritten"),
        ([1, 2, 4, 5], {"reasoning_content": "Hm."}, "reasoning_rewritten"),
        ([9, 2, 3, 4, 5], {}, "template_changed_history"),
    ],
)
async def test_a_split_that_the_server_causes_has_its_reason(model, prompt, message, reason):
    answers = [with_tokens([1, 2], [3, 4], message={"content": "ok", **message}), with_tokens(prompt, [6])]
    model.answer = lambda _: answers[len(model.requests) - 1]
    trace = (await Attempt(asking("a"), asking("a", "ok", "b"), agent=training(model))).trace
    assert trace.info["samples"] == {"count": 2, "splits": {reason: 1}}


async def test_a_sample_has_the_sampling_that_the_server_got_and_still_unpacks_into_three(inference):
    server = inference(reply=lambda _: {"content": "ok"}, version="step-4")
    own = {"temperature": 0.2, "top_k": 3}
    prompts = asking("a", **own, max_tokens=5), asking("a", "ok", "b", **own, max_tokens=6)
    attempt = await Attempt(*prompts, agent=server.seat() | puppet_seat(sampling={"temperature": 1, "own_key": 2}))
    attempt.trace.ok = True
    token_ids, _, logprobs = sample = pickle.loads(pickle.dumps(attempt.trace.samples()[0]))
    assert (sample.sampling, sample.policy_versions) == ({"temperature": 1, "top_k": 3, "own_key": 2}, (4, 4))
    assert [call.sampling["max_tokens"] for call in attempt.trace.calls] == [5, 6]
    assert (token_ids, logprobs[-1]) == (server.log[1].prompt + server.log[1].completion, logprob_of(256))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("keep", [True, None])
async def test_routed_experts_are_kept_when_asked_and_never_reach_the_agent(inference, kind, keep):
    server = inference(kind, experts=True, return_ids=True, reply=lambda _: {"content": "ok"})
    prompts = asking("a"), asking("a", "ok", "b", stream=True), asking("other")
    trace = await scored(*prompts, server=server, routed_experts=keep)
    assert not any(word in turn.reply for turn in trace.turns for word in ("experts", "_ids", "version"))
    assert len(trace.samples()) == 2
    for sample in trace.samples():
        if keep:
            assert sample.routed_experts.reshape(-1, LAYERS, TOP_K).tolist() == experts_of(sample[0][:-1]).tolist()
        else:
            assert sample.routed_experts is None


async def test_routed_experts_that_the_server_lacks_stop_the_run(inference):
    attempt = await Attempt("10", agent=inference().seat(routed_experts=True))
    assert (attempt.error.type, attempt.remedy) == ("NoTokenIds", "stop")
    assert "--enable-return-routed-experts" in attempt.error.message


@pytest.mark.parametrize("feeds", [["trainer"], ["trainer", "bare"]])
async def test_long_traces_are_packed_only_in_redis_and_only_for_readers_that_unpack(inference, workers, feeds):
    server = inference()
    async with AsyncRun(training_config(server, rollouts=1, feeds=feeds)) as run, run.feed("trainer") as feed:
        await run.submit(conversation(5000, 5000))
        [trace] = await feed.traces()
        await run.close(wait=True)
    [(_, entry)] = await workers.store.redis.xrange("rollstream:run:traces")
    assert ("packed_tokens" in json.loads(entry[b"trace"])) == (len(feeds) == 1)
    [on_disk], folder = workers.project.traces().values(), workers.project.path / "runs/run"
    served = server.log[1].prompt + server.log[1].completion
    assert [it for node in on_disk["nodes"] for it in node.get("token_ids", [])] == served == trace.samples()[0][0]
    assert (on_disk, trace.reward) == (json.loads(trace.to_json()), 1)
    assert next(iter(read_episodes(folder))).traces[0].samples() == trace.samples()
    assert Report(RunFolder(folder)).figures()["samples"] == {"mean": 1, "max": 1, "splits": {}}
