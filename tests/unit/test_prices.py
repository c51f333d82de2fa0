import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.cli.terminal import dollars
from rollstream.configs import UsageError
from rollstream.configs.endpoint import EndpointConfig, Price
from rollstream.pipeline.prices import CacheWrites, cost_at, listed_pricing, require_prices
from rollstream.schemas.messages import Usage
from rollstream.workers.gateway.apis.known import ENDPOINT_APIS

from ..support.rollouts import make_spec

MILLION = 10**6
USAGE = Usage(prompt_tokens=3000, cached_input_tokens=5000, completion_tokens=700, reasoning_tokens=200)
OWN = {"base_url": "http://127.0.0.1:8000/v1"}


def test_each_kind_of_token_has_its_own_rate_or_else_the_general_one():
    price = Price(input=3, cached_input=0.3, cache_write=3.75, output=15, reasoning=20)
    assert cost_at(price, USAGE, CacheWrites(1000)) * MILLION == pytest.approx(6000 + 3750 + 1500 + 7500 + 4000)
    assert cost_at(Price(input=3, output=15), USAGE, CacheWrites(1000)) * MILLION == pytest.approx(24000 + 10500)


def test_the_table_prices_cache_reads_and_both_kinds_of_cache_write():
    # Anthropic's list prices for this model: 3, 3.75, 6, 0.30 and 15 dollars.
    pricing = listed_pricing(EndpointConfig(provider="anthropic"), "claude-sonnet-4-5")
    assert pricing(USAGE, CacheWrites(1000, 400)) * MILLION == pytest.approx(6000 + 2250 + 2400 + 1500 + 10500)


@pytest.mark.parametrize(
    ("endpoint", "model", "is_listed"),
    [
        ({"provider": "openai"}, "gpt-4o", True),
        ({"provider": "deepseek", **OWN}, "deepseek-chat", True),
        (OWN, "gpt-4o", True),
        ({"base_url": "https://proxy.example/v1"}, "claude-sonnet-4-5", True),
        (OWN, "deepseek-chat", False),
        (OWN, "gpt-oss-120b", False),
        ({"provider": "ollama"}, "gpt-4o", False),
        ({"provider": "openai"}, "no-such-model", False),
    ],
)
def test_the_table_is_not_used_for_a_model_that_the_user_may_serve(endpoint, model, is_listed):
    assert bool(listed_pricing(EndpointConfig(**endpoint), model)) == is_listed


@given(st.lists(st.integers(0, 10**7), min_size=6, max_size=6))
def test_any_counts_have_a_cost_even_if_they_do_not_add_up(counts):
    usage = Usage(**dict(zip(Usage.model_fields, counts, strict=False)))
    listed = listed_pricing(EndpointConfig(provider="anthropic"), "claude-sonnet-4-5")
    assert listed(usage, CacheWrites(*counts[4:])) >= 0
    assert cost_at(Price(input=1, output=1), usage, CacheWrites(*counts[4:])) * MILLION == pytest.approx(
        sum(counts[:3])
    )


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": 0}, 0),
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.05),
        ({"cost": 0.05, "is_byok": True}, None),
        *(({"cost": odd}, None) for odd in ("1", -1, True, {"total": 1}, None)),
    ],
)
def test_a_reported_cost_is_used_only_if_it_is_whole_and_a_number(usage, expected):
    answer = ENDPOINT_APIS["chat"].answer_type()
    choice = {"message": {"content": "ok"}, "finish_reason": "stop"}
    answer.add_body(json.dumps({"choices": [choice], "usage": {"prompt_tokens": 1, **usage}}).encode())
    assert answer.reported_cost == expected


JUDGE = {"r": {"fn": "judge", "args": {"model": "j", "rubric": ["Good"], **OWN}}}
UNPRICED = {"model": "m", "client": OWN}
PRICED = {"model": "m", "client": OWN | {"price": {"input": 1, "output": 1}}}
CAP = {"limits": {"max_cost": 1}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"agent": UNPRICED, **CAP}, "limits.max_cost needs the price of 'm'.*set env.agent.client.price"),
        ({"agent": UNPRICED | {"max_cost": 1}}, "env.agent.max_cost needs the price"),
        ({"agent": PRICED, "rewards": JUDGE, **CAP}, "set rewards.r.args.price"),
        (CAP, "only calls through the gateway are counted"),
        ({"agent": {"max_cost": 1}}, "only calls through the gateway are counted"),
    ],
)
def test_a_cap_with_no_known_price_is_refused(config, words):
    with pytest.raises(UsageError, match=words):
        require_prices(make_spec(**config).config)


def test_a_cap_needs_only_the_prices_of_the_calls_that_it_caps():
    for config in (
        {"agent": PRICED | {"max_cost": 1}, "rewards": JUDGE},
        {"agent": {"model": "new/model", "client": {"provider": "openrouter"}}, **CAP},
    ):
        assert require_prices(make_spec(**config).config) is None


def test_a_small_amount_is_never_shown_as_zero():
    assert list(map(dollars, (0, 0.0000123, 0.25, 1234.5))) == ["$0.00", "$0.0000123", "$0.250", "$1,234.50"]
