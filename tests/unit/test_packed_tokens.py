"""The compact form of a trace's tokens."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas import WireTrace, packed_tokens
from rollstream.schemas.messages import Message, Node
from rollstream.schemas.trace import to_lines

from ..support.inference import logprob_of
from ..support.rollouts import make_trace

TRACE = make_trace()
TOKEN = st.tuples(st.integers(-(2**63), 2**63 - 1), st.none() | st.floats(allow_nan=False, allow_infinity=False))


def trace_of(*nodes):
    """Each node is a list of tokens: an id, and a logprob or None."""
    made = [
        Node(
            message=Message(role="assistant", content='"packed_tokens": text'),
            token_ids=[token for token, _ in tokens],
            mask=[logprob is not None for _, logprob in tokens],
            logprobs=[logprob for _, logprob in tokens if logprob is not None],
        )
        for tokens in nodes
    ]
    return TRACE.model_copy(update={"nodes": made})


@given(st.lists(st.lists(TOKEN, max_size=9), min_size=1, max_size=4))
def test_unpacking_gives_back_every_value(nodes):
    trace = trace_of(*nodes)
    assert packed_tokens.unpack_line(to_lines([trace], may_pack=True)) == trace.to_json()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_tokens, "LEAST_TOKENS", 0)
        line = to_lines([trace], may_pack=True)
    assert b'"token_ids"' not in line
    assert packed_tokens.unpack_line(line) == WireTrace.model_validate_json(line).to_json() == trace.to_json()


def test_random_tokens_take_under_a_third_of_their_lists():
    rng = random.Random(0)
    trace = trace_of([(rng.randrange(150_000), logprob_of(rng.expovariate(0.01))) for _ in range(32_000)])
    assert len(to_lines([trace], may_pack=True)) < len(trace.to_json()) / 3


@pytest.mark.parametrize("damage", [{"data": "AAAA"}, {"counts": [[1, 1]]}, {"counts": None}])
def test_damage_is_an_error(damage):
    record = json.loads(to_lines([trace_of([(1, -1.0)] * 9000)], may_pack=True))
    record["packed_tokens"] |= damage
    with pytest.raises(ValueError, match="packed_tokens is damaged"):
        WireTrace.model_validate(record)
