"""Two attempts at one rollout that share a journal. tests/e2e/test_journal.py has Redis and real kills."""

import itertools
import time

import pytest

from rollstream.workers.gateway import journal as journal_module

from ..support.model import bash_call, event, last_text, stream_of
from ..support.project import merge, puppet_seat
from ..support.rollouts import BASH, Attempt

AT_ONCE = "from concurrent.futures import ThreadPoolExecutor as T; say(sorted(T(9).map(chat, {!r})))"


@pytest.fixture
def attempt(model):
    """Makes an attempt, against a model that never gives the same answer twice."""
    journal, numbers = [], itertools.count()
    model.answer = lambda request: f"{last_text(request)}={next(numbers)}"

    def attempt(*prompts, agent=None):
        return Attempt(*prompts, agent=merge(model.seat, agent or {}), journal=journal)

    attempt.journal = journal
    return attempt


def replayed(attempt):
    return [bool(call.replayed) for call in attempt.trace.calls]


@pytest.mark.parametrize(
    ("call", "agent"),
    [
        ("chat('b')", {}),
        ("chat('a', temperature=0.5)", {}),
        ("chat('a', tools=[{'type': 'function', 'function': {'name': 'f'}}])", {}),
        ("chat('a', response_format={'type': 'json_object'})", {}),
        ("chat('a')", {"model": "another"}),
        ("chat('a')", {"sampling": {"max_tokens": 5}}),
    ],
)
async def test_a_request_that_differs_gets_no_kept_answer(attempt, call, agent):
    await attempt("chat('a')")
    assert replayed(await attempt(call, agent=agent)) == [False]
    assert replayed(await attempt("chat('a')")) == [True]


async def test_a_repeated_request_gets_each_kept_answer_once_and_in_order(attempt):
    await attempt("chat('a'); chat('a')")
    assert (await attempt("say([chat('a') for _ in range(3)])")).replies == ["['a=0', 'a=1', 'a=2']"]
    assert replayed(await attempt("[chat('a') for _ in range(4)]")) == [True, True, True, False]


async def test_simultaneous_calls_get_their_own_answers_in_any_order(attempt, model):
    first = await attempt(AT_ONCE.format("abcdef"))
    second = await attempt(AT_ONCE.format("zfedcba"))
    assert (second.replies[0].startswith(first.replies[0][:-1]), len(model.requests)) == (True, 7)


async def test_each_seat_gets_its_own_answers(attempt, model):
    numbers = itertools.count()
    model.answer = lambda request: f"say(chat('a'))  # {next(numbers)}"
    env = {"id": "user-sim", "user": model.seat, "max_rounds": 2}
    first, second = [await Attempt("A case.", agent=model.seat, env=env, journal=attempt.journal) for _ in range(2)]
    assert [trace.nodes for trace in second.traces] == [trace.nodes for trace in first.traces]
    assert len(model.requests) == sum(len(trace.calls) for trace in first.traces) == 4


async def test_kept_answers_count_against_the_budgets_but_cost_nothing(attempt, model):
    seat = {"max_cost": 10, "client": {"price": {"input": 0, "output": 1e6}}}
    await attempt("chat('a'); chat('b')", agent=seat)
    trace = (await attempt("[chat(it) for it in 'abcdef']", agent=seat)).trace
    assert ([call.cost for call in trace.calls], trace.stop_condition) == ([0, 0, 4], "max_cost")


async def test_a_kept_answer_takes_the_time_that_it_first_took(attempt, model):
    model.answer = lambda _: time.sleep(1) or "slow"
    await attempt("chat('a')")
    second = await attempt("chat('a'); time.sleep(0.9)", agent={"timeout": {"rollout": 1.6}})
    assert (replayed(second), second.trace.stop_condition) == ([True], "agent_timeout")


async def test_ids_that_the_gateway_made_up_are_the_same_again(attempt, model):
    model.answer = lambda request: "done" if len(request["messages"]) > 5 else bash_call("true", call_id="")
    first, second = await attempt("Go.", agent=BASH), await attempt("Go.", agent=BASH)
    assert (second.trace.nodes, replayed(second)) == (first.trace.nodes, [True] * 3)


async def test_tokens_go_on_in_one_sample_although_the_workspace_has_moved(inference):
    server = inference(reply=lambda request: {"content": f"{request['messages'][0]['content']}/file"}, version="3")
    turn = """
h = globals().setdefault('h', []); h.append({'role': 'user', 'content': os.getcwd()})
h.append(json.loads(call({'messages': h})[1])['choices'][0]['message']); say(h[-1]['content'] == os.getcwd() + '/file')
"""
    journal, agent = [], server.seat() | puppet_seat()
    await Attempt(turn, turn, agent=agent, journal=journal)
    server.version = "4"
    second = await Attempt(turn, turn, turn, agent=agent, journal=journal)
    second.trace.ok = True
    [sample] = second.trace.samples()
    assert (second.replies, replayed(second), len(server.log)) == (["True"] * 3, [True, True, False], 3)
    assert (sample.token_ids, sample.policy_versions) == (server.log[2].prompt + server.log[2].completion, (3, 4))


async def test_an_answer_with_a_secret_is_not_kept(attempt, model, monkeypatch):
    monkeypatch.setenv("AGENT_KEY", "a-secret-of-the-agent")
    pieces = event({"content": "a-secret-o"}), event({"content": "f-the-agent"}, "stop"), "data: [DONE]\n\n"
    model.answer = lambda request: stream_of(*pieces) if request.get("stream") else "plain"
    code = "call({'messages': [{'role': 'user', 'content': 'a'}], 'stream': True}); chat('b')"
    first = await attempt(code, agent={"harness": {"forward_env": ["AGENT_KEY"]}})
    assert (len(first.trace.calls), len(attempt.journal)) == (2, 1)


async def test_the_journal_is_bounded_over_all_attempts(attempt, monkeypatch):
    monkeypatch.setattr(journal_module, "MAX_BYTES", 3000)
    for letters in ("abcdefghij", "klmnopqrst"):
        await attempt(f"[chat(it) for it in {letters!r}]")
    assert 2000 < sum(map(len, attempt.journal)) <= 3000


async def test_a_damaged_entry_costs_only_its_own_call(attempt):
    await attempt("chat('a'); chat('b')")
    attempt.journal[0] = attempt.journal[0][:-9]
    assert replayed(await attempt("chat('a'); chat('b')")) == [False, True]
