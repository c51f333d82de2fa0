"""Laying calls with token ids into samples."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas.messages import Message
from rollstream.workers.gateway.sequences import Sequences
from rollstream.workers.gateway.tokens import Tokens
from rollstream.workers.gateway.tree import MessageTree
from rollstream.workers.recording import SizeLimit

from ..support.rollouts import make_trace


@given(st.data())
def test_each_sampled_token_is_in_one_sample_after_exactly_what_the_model_saw(data):
    tree, calls, ids = MessageTree(SizeLimit("all")), [], st.lists(st.integers(0, 2), min_size=1, max_size=3)
    sequences = Sequences(tree)
    for number in range(data.draw(st.integers(1, 8))):
        prompt = data.draw(st.sampled_from([[], *(before + after for before, after in calls)])) + data.draw(ids)
        calls.append((prompt, completion := data.draw(ids)))
        messages = [Message(role="user", content="same")] * data.draw(st.integers(1, 4))
        said = Message(role="assistant", content="same")
        sequences.add(
            SimpleNamespace(messages=messages, tools=[], sampling=None),
            said,
            Tokens(prompt, completion, [-1.0 - number] * len(completion), None),
        )
    trace = make_trace()
    trace.ok, trace.nodes = True, tree.nodes
    found = [
        (-1 - logprob, sample.token_ids[: place + 1])
        for sample in trace.samples()
        for place, logprob in enumerate(sample.logprobs)
        if sample.mask[place]
    ]
    expected = [(n, prompt + after[: end + 1]) for n, (prompt, after) in enumerate(calls) for end in range(len(after))]
    assert sorted(found) == expected
