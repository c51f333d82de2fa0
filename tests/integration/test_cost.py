"""What calls cost, against the provider's own count, and the cap on a run's cost."""

import json

import pytest

from rollstream.pipeline.redis.control import cancel_run, retry_run

from ..support.model import Raw
from ..support.provider import Cut, Reply
from ..support.providers import in_order, strict
from ..support.rollouts import BASH, Attempt
from ..support.service import A_DOLLAR_A_CALL, OVERLOADED, PRICE, asking


def with_price(seat, price):
    return BASH | seat | {"client": seat["client"] | {"price": price}}


@pytest.mark.parametrize(("profile", "api"), [("anthropic", "messages"), ("openai", "responses"), ("deepseek", "chat")])
async def test_cached_written_and_reasoning_tokens_cost_their_own_rates(profile, api):
    price = {"input": 3, "cached_input": 0.3, "cache_write": 3.75, "output": 15, "reasoning": 20}
    with strict(profile, in_order(Reply("yes", reasoning="Think it over. " * 20)), api) as provider:
        attempt = await Attempt("first " * 50, "second", agent=with_price(provider.seat, price))
    billed = [
        3 * (it.input - it.cached - it.written)
        + 0.3 * it.cached
        + 3.75 * it.written
        + 15 * it.output
        + 5 * it.reasoning
        for it in provider.served
    ]
    assert [call.cost * 1e6 for call in attempt.trace.calls] == pytest.approx(billed)
    assert (attempt.trace.cost * 1e6, provider.served[1].cached > 0) == (pytest.approx(sum(billed)), True)


async def test_the_configs_price_comes_before_the_providers_own_cost():
    with strict("openrouter", in_order("yes")) as provider:
        reported = await Attempt("go", agent=BASH | provider.seat)
        configured = await Attempt("go", agent=with_price(provider.seat, A_DOLLAR_A_CALL))
    [first, second] = provider.served
    assert reported.trace.cost == pytest.approx((first.input + 5 * first.output) / 1e6)
    assert configured.trace.cost == second.output


async def test_a_known_model_is_priced_from_the_table_and_another_is_not_priced(model):
    known, unknown = [await Attempt("chat('a')", agent=model.seat | {"model": name}) for name in ("gpt-4o", "mine")]
    # OpenAI's list prices for it are 2.50 and 10 dollars.
    assert (known.trace.cost, unknown.trace.cost) == (pytest.approx((10 * 2.5 + 4 * 10) / 1e6), None)
    assert b'"cost"' not in unknown.line


async def test_every_attempt_and_judge_counts_and_lost_attempts_are_told_apart(workers, service):
    service.fault = lambda text: OVERLOADED if text == "0 2" and not service.refused() else None
    await workers.submit(
        [asking(number, calls=3) for number in range(4)],
        client={"price": PRICE},
        agent={"retries": {"max_retries": 1}},
        rewards=service.judge(price=PRICE),
        gateway={"retries": 0},
    )
    assert await workers.results() == [(1, 2), (1, 1), (1, 1), (1, 1)]
    cost, traces = workers.cost(), workers.project.traces().values()
    kept = sum(it["cost"] for trace in traces for it in (*trace["calls"], *trace["info"]["judges"].values()))
    assert cost == pytest.approx({"usd": service.billed_usd(), "discarded_usd": service.billed_usd() - kept})
    assert (cost["discarded_usd"] > 0, (await workers.status()).cost()["usd"]) == (True, pytest.approx(cost["usd"]))


async def test_what_a_replaced_error_cost_becomes_discarded(workers, service):
    service.fail_after(1)
    await workers.submit([asking("a", calls=2)], client={"price": A_DOLLAR_A_CALL}, gateway={"retries": 0})
    await workers.results()
    assert workers.cost() == {"usd": 1, "discarded_usd": 0}
    service.fail_with(None)
    await retry_run(workers.store, "run")
    await workers.results()
    assert workers.cost() == {"usd": 3, "discarded_usd": 1}


async def test_an_answer_that_was_cut_off_is_estimated_and_marked(workers, service):
    service.fault = lambda text: Cut(Reply("ok"), 1) if text == "a 1" and not service.refused() else None
    await workers.submit([asking("a", calls=2)], client={"price": A_DOLLAR_A_CALL})
    await workers.results()
    assert (workers.cost(), len(service.provider.billed)) == ({"usd": 3, "discarded_usd": 0, "estimated_usd": 1}, 3)


async def test_one_unknown_price_makes_the_cost_unknown(workers, service):
    await workers.submit([asking("a")], client={"price": PRICE}, rewards=service.judge())
    await workers.results()
    assert (workers.cost(), (await workers.status()).cost()["usd"]) == ({"usd": None, "discarded_usd": None}, None)


async def test_a_run_stops_at_its_cap_and_goes_on_only_under_a_higher_one(workers, service):
    service.seconds, tasks = 0.3, [asking(number, calls=2) for number in range(40)]

    async def run_under(cap):
        await workers.submit(tasks, client={"price": A_DOLLAR_A_CALL}, limits={"max_cost": cap})
        return await workers.results()

    results, status = await run_under(30), await workers.status()
    # Twelve calls can be in flight, and each worker may start one more round before it hears of the other's.
    assert 30 <= workers.cost()["usd"] == len(service.log) <= 30 + 2 * 12
    assert (set(results), status.done, "limits.max_cost of $30" in status.halt) == ({(1, 1)}, False, True)
    assert status.cost()["projected_usd"] == len(service.log) + 2 * (40 - len(results))
    spent = len(service.log)
    assert (await run_under(30), len(service.log)) == (results, spent)
    assert [reward for reward, _ in await run_under(1000)] == [1] * 40
    assert workers.cost() == {"usd": len(service.log), "discarded_usd": len(service.log) - 80}


async def test_a_run_whose_last_call_reaches_the_cap_is_done(workers, service):
    await workers.submit([asking("a", calls=2)], client={"price": A_DOLLAR_A_CALL}, limits={"max_cost": 2})
    assert (await workers.results(), (await workers.status()).stopped_because) == ([(1, 1)], "")


async def test_the_cap_holds_the_judges_too(workers, service):
    settings = {"client": {"price": A_DOLLAR_A_CALL}, "rewards": service.judge(price=A_DOLLAR_A_CALL)}
    await workers.submit([asking("a")], limits={"max_cost": 1}, **settings)
    assert (await workers.results(), len(service.log)) == ([], 1)
    await workers.submit([asking("a")], limits={"max_cost": 100}, **settings)
    assert (await workers.results(), len(service.log)) == ([(1, 1)], 2)


async def test_cancelling_a_run_at_its_cap_calls_no_judge(workers, service):
    settings = {"client": {"price": A_DOLLAR_A_CALL}, "rewards": service.judge(price=A_DOLLAR_A_CALL)}
    await workers.submit([asking("a")], limits={"max_cost": 1}, **settings)
    await workers.results()
    await cancel_run(workers.store, "run")
    assert (await workers.results(), len(service.log)) == ([("RewardError", 1)], 1)


@pytest.mark.parametrize("usage", [{"cost": 1e308}, {"prompt_tokens": 1e308, "cost": 1e300}])
async def test_a_cost_that_cannot_be_true_is_unknown(model, usage):
    choice = {"message": {"content": "ok"}, "finish_reason": "stop"}
    model.answer = lambda _: Raw(200, json.dumps({"choices": [choice], "usage": {"completion_tokens": 1} | usage}))
    attempt = await Attempt("say(chat('a'))", agent=model.seat)
    assert (attempt.replies, attempt.trace.cost) == (["ok"], None)
