"""A provider that goes down, or shuts a run out, under two session workers."""

import asyncio
import threading
import time

import pytest

from rollstream.pipeline.redis.call_reports import AccountReport
from rollstream.pipeline.redis.clients import SessionClient
from rollstream.pipeline.redis.control import cancel_run, set_paused
from rollstream.pipeline.spend import Spend
from rollstream.workers.gateway import delivery
from rollstream.workers.gateway.endpoints import caller

from ..support.project import puppet_seat
from ..support.provider import ApiError, HttpError
from ..support.rollouts import Attempt
from ..support.service import BAD_KEY, HEALTH_CHECK, LIMITED, NO_CREDIT, OVERLOADED, VERDICT, asking
from ..support.world import PATIENCE, eventually

ONE_RETRY = {"retries": 1}


async def test_an_outage_is_waited_out_with_the_clocks_stopped_and_nothing_new_started(workers, service):
    service.fail_after(6)
    await workers.submit([asking(number, calls=2) for number in range(20)], agent={"timeout": {"rollout": 4}})
    held = await workers.until(lambda status: "outage" in status.hold)
    assert "503" in held.counts()["held_because"]
    await asyncio.sleep(0.5)
    began, started = time.monotonic(), (await workers.status()).queued
    await eventually(lambda: service.log[-1].at > began + 4)
    probes = [it for it in service.log if it.at > began]
    assert (len(probes) < 20, (await workers.status()).queued) == (True, started)
    service.fail_with(None)
    assert (await workers.results(), service.repeated()) == ([(1, 1)] * 20, [])
    # Twelve calls were held, and they do not all go at once.
    after = [it.at for it in service.answered() if it.at > began]
    assert after[5] - after[0] > 0.4


async def test_a_lone_rollout_waits_too_and_its_stream_is_kept_alive(workers, service, monkeypatch):
    monkeypatch.setattr(delivery, "HELD_KEEP_ALIVE_SECONDS", 0.1)
    service.fail_after(1)
    await workers.submit([asking("a", calls=2, stream=True, timeout=2)], gateway=ONE_RETRY)
    await eventually(lambda: len(refused := service.refused()) > 1 and refused[-1].at > refused[0].at + 2.5)
    service.fail_with(None)
    assert await workers.results() == [(1, 1)]


@pytest.mark.parametrize("timeout", [0.2, 1.5], ids=["before the outage is known", "during the hold"])
async def test_an_agent_that_gives_up_is_run_again_for_free_and_never_judged(workers, service, timeout):
    await workers.submit([asking("first")], gateway=ONE_RETRY)
    await workers.results()
    service.fail_with(OVERLOADED)
    await workers.submit([asking("first"), asking("a", timeout=timeout)], gateway=ONE_RETRY)
    await workers.until(lambda status: status.hold and status.queued == 1)
    # No call is left to be the probe, so health checks are.
    seen = len(service.log)
    await eventually(lambda: len(service.log) > seen + 1)
    assert {it.text for it in service.log[seen:]} == {HEALTH_CHECK}
    service.fail_with(None)
    [first, (reward, attempts)] = await workers.results()
    assert (first, reward, attempts > 1) == ((1, 1), 1, True)


async def test_an_agent_that_skips_a_held_call_and_goes_on_is_not_judged(workers, service, tmp_path):
    code = f"""import socket; chat('a'); until('{tmp_path}/paused'); socket.setdefaulttimeout(1)
try: reply = chat('b')
except OSError: reply = ''
socket.setdefaulttimeout(None); write('{tmp_path}/skipped', ''); say(reply or 'wrong' + chat('c'))"""
    await workers.submit([code], agent={"harness": puppet_seat()["harness"]})
    await eventually(service.answered)
    await workers.pause()
    (tmp_path / "paused").touch()
    await eventually((tmp_path / "skipped").exists)
    await set_paused(workers.store, "run", False)
    assert await workers.results() == [(1, 2)]


@pytest.mark.parametrize(("outcome", "failing"), [(OVERLOADED, 1), (LIMITED, 1), (OVERLOADED, 4), (LIMITED, 3)])
async def test_tasks_whose_calls_always_fail_end_as_errors_even_when_only_they_are_left(
    workers, service, outcome, failing
):
    service.fault = lambda text: outcome if text.startswith("bad") else None
    await workers.submit([asking("good")], gateway=ONE_RETRY)
    await workers.results()
    await workers.submit([asking("good"), *(asking(f"bad {it}") for it in range(failing))], gateway=ONE_RETRY)
    assert await workers.results() == [(1, 1)] + [("ProviderUnavailable", 1)] * failing


async def test_an_endpoint_that_has_never_answered_fails_fast_and_a_retry_waits(workers, service):
    service.fail_with(OVERLOADED)
    await workers.submit([asking("a")], agent={"retries": {"max_retries": 1}}, gateway=ONE_RETRY)
    assert await workers.results() == [("ProviderUnavailable", 2)]
    assert ([it.text for it in service.log], service.log[2].at - service.log[1].at > 1) == (["a 0"] * 4, True)


async def test_with_no_gateway_retries_nothing_waits(workers, service):
    service.fail_after(1)
    await workers.submit([asking("a", calls=2)], gateway={"retries": 0})
    assert (await workers.results(), len(service.log)) == ([("ProviderUnavailable", 1)], 2)


@pytest.mark.parametrize(
    ("outcome", "words"),
    [(OVERLOADED, "has not answered for 1 s (gateway.patience)"), (NO_CREDIT, "quota"), (BAD_KEY, "401")],
    ids=["patience", "credit", "key"],
)
async def test_a_run_that_cannot_go_on_stops_with_no_result_for_the_rest_and_resumes(workers, service, outcome, words):
    service.fail_after(20, outcome)
    tasks, gateway = [asking(number, calls=2) for number in range(30)], {"retries": 1, "patience": 1}
    await workers.submit(tasks, gateway=gateway)
    before, status = await workers.results(), await workers.status()
    assert ({reward for reward, _ in before} <= {1}, status.done, status.queued) == (True, False, 30 - len(before))
    assert words in status.notes([])[0]
    service.fail_with(None)
    await workers.submit(tasks, gateway=gateway)
    assert [reward for reward, _ in await workers.results()] == [1] * 30
    assert (await workers.status()).stopped_because == ""


async def test_a_run_that_is_resumed_before_a_worker_hears_of_its_stop_has_its_whole_patience_again(workers, service):
    service.fail_after(1)
    tasks, gateway = [asking(0, calls=2)], {"retries": 1, "patience": 2}
    await workers.submit(tasks, gateway=gateway)
    held = await workers.until(lambda status: "outage" in status.hold)
    await asyncio.sleep(1)
    other_worker = SessionClient(workers.store, "rollouts")
    await other_worker.calls.sync([AccountReport("other", "run", held.uid, Spend(), [], "Its patience ran out.")], [])
    resumed_at = time.monotonic()
    await workers.submit(tasks, gateway=gateway)
    stopped = await workers.until(lambda status: status.halt)
    assert ("gateway.patience" in stopped.halt, time.monotonic() - resumed_at >= 2) == (True, True)


async def test_one_denied_request_does_not_stop_the_run(workers, service):
    service.fault = lambda text: HttpError(ApiError("Your input was flagged", 403)) if text == "a 1" else None
    await workers.submit([asking("a", calls=2), asking("b")])
    assert await workers.results() == [("ProviderDenied", 1), (1, 1)]


async def test_a_key_that_was_wrong_from_the_start_needs_only_the_same_submit_again(workers, service):
    service.fail_with(BAD_KEY)
    await workers.submit(tasks := [asking(number) for number in range(40)])
    assert {outcome for outcome, _ in await workers.results()} == {"ProviderDenied", "Cancelled"}
    service.fail_with(None)
    await workers.submit(tasks)
    assert {outcome for outcome, _ in await workers.results()} == {1}


async def test_a_judge_waits_out_an_outage_and_its_lost_credit_loses_no_work(workers, service):
    def judging(outcome):
        return lambda text: None if text[0].isdigit() else outcome

    service.fault = judging(VERDICT)
    settings = {"rewards": service.judge(retries=1), "agent": {"timeout": {"scoring": 1}}}
    await workers.submit(tasks := [asking(0)], **settings)
    await workers.results()
    service.fault = judging(OVERLOADED)
    await workers.submit(tasks := [*tasks, asking(1)], **settings)
    await eventually(lambda: len(refused := service.refused()) > 1 and refused[-1].at > refused[0].at + 1.5)
    service.fault = judging(NO_CREDIT)
    assert (await workers.results(), (await workers.status()).completed) == ([(1, 1)], 1)
    service.fault = judging(VERDICT)
    await workers.submit(tasks, **settings)
    assert await workers.results() == [(1, 1)] * 2


async def test_a_paused_run_makes_no_call_and_starts_nothing_while_others_go_on(workers, service):
    service.open.clear()
    tasks = [asking(number, calls=2) for number in range(8)]
    await workers.submit(tasks, agent={"timeout": {"rollout": 30}}, limits={"max_live": 4})
    await eventually(lambda: service.in_flight == 4)
    await workers.pause()
    service.open.set()
    await workers.submit([asking("other")], "other")
    assert await workers.results("other") == [(1, 1)]
    status = await workers.status()
    assert (len(service.log), status.running, status.queued, "unpause run" in status.hold) == (5, 4, 4, True)
    await set_paused(workers.store, "run", False)
    assert await workers.results() == [(1, 1)] * 8


async def test_a_run_can_be_cancelled_during_an_outage(workers, service):
    service.fail_after(1)
    await workers.submit([asking(number, calls=20) for number in range(14)], gateway=ONE_RETRY)
    await workers.until(lambda status: "outage" in status.hold)
    await cancel_run(workers.store, "run")
    assert {outcome for outcome, _ in await workers.results()} == {"Cancelled"}


async def test_without_redis_an_outage_is_waited_out_too(service):
    service.fault = lambda _: OVERLOADED if 1 <= len(service.log) < 6 else None
    attempt = await Attempt(asking("a", calls=2), agent=service.seat(), gateway=ONE_RETRY)
    assert (attempt.replies, service.repeated()) == (["ok"], [])


async def test_time_spent_on_failed_tries_and_between_them_is_not_the_agents(service):
    def fail_slowly():
        time.sleep(1.5)
        return HttpError(OVERLOADED.kind, {"Retry-After": "2"})

    service.fault = lambda _: None if service.log else fail_slowly()
    attempt = await Attempt(asking("a"), agent=service.seat() | {"timeout": {"rollout": 3}})
    assert (attempt.replies, attempt.trace.is_timeout) == (["ok"], False)


@pytest.mark.parametrize(("is_down", "remedy"), [(True, "rerun"), (False, None)], ids=["down", "only slow"])
async def test_an_agent_whose_time_runs_out_in_a_silent_outage_is_not_judged(service, monkeypatch, is_down, remedy):
    def hang(text):
        if text == "b" or (is_down and text == HEALTH_CHECK):
            service.open.clear()
        elif text == HEALTH_CHECK:
            service.open.set()

    monkeypatch.setattr(caller, "CHECK_SECONDS", 1 if is_down else 30)
    service.fault = hang
    seat = service.seat() | {"harness": puppet_seat()["harness"], "timeout": {"rollout": 6}}
    attempt = await Attempt(
        "began = time.time(); chat('a'); time.sleep(began + 4 - time.time()); chat('b')", agent=seat
    )
    assert (attempt.remedy, attempt.trace.is_timeout) == (remedy, not is_down)


async def test_a_full_context_whose_status_a_keep_alive_has_hidden_is_not_judged(service, monkeypatch):
    monkeypatch.setattr(delivery, "HELD_KEEP_ALIVE_SECONDS", 0.1)
    service.fail_after(1, HttpError("context"))
    task = asking("a", calls=2, stream=True)
    assert "without its status" in (await Attempt(task, agent=service.seat(rpm=120))).error.message
    service.log.clear()
    assert (await Attempt(task, agent=service.seat())).trace.stop_condition == "context_length"


async def test_an_agent_that_goes_on_without_a_held_summary_is_not_judged(service):
    code = """import socket; tools = [{'type': 'function', 'function': {'name': 'f', 'parameters': {}}}]
chat('a', tools=tools); socket.setdefaulttimeout(0.5)
try: chat('summarise')
except OSError: socket.setdefaulttimeout(None)
say(chat('b', tools=tools))"""
    attempt = await Attempt(code, agent=service.seat(rpm=40) | {"harness": puppet_seat()["harness"]})
    assert (attempt.error.type, [it.text for it in service.answered()]) == ("AgentGaveUp", ["a", "b"])


async def test_a_paused_run_does_not_keep_another_runs_judge_waiting(workers, service):
    may_answer, rewards = threading.Event(), service.judge(concurrency=1)
    service.answer = lambda text: may_answer.wait(PATIENCE) and VERDICT if "Criteria:" in text else "ok"
    await workers.submit([asking(number) for number in range(4)], rewards=rewards)
    await workers.until(lambda status: status.completed == 4)
    await workers.pause()
    may_answer.set()
    await workers.submit([asking("other")], "other", rewards=rewards)
    assert (await workers.results("other"), (await workers.status()).completed > 2) == ([(1, 1)], True)
    await set_paused(workers.store, "run", False)
    assert await workers.results() == [(1, 1)] * 4
