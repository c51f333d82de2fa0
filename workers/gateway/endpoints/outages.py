"""Tells an outage from the failure of one task's calls, and looks for the outage's end.

Failed calls cannot tell the two apart, since the task that always fails is often the last one left. A health check can.
"""

import asyncio
import contextlib
import time

from ...failures import Failure, ProviderDenied, ProviderUnavailable, RunStopped
from ..errors import is_about_credit
from .caller import Caller, hold_for
from .queue import LAST, Ticket

FIRST_ANSWER_SECONDS = 75
"""How long an endpoint that has never answered may send 429. That outlasts a limit per minute."""
REST_SECONDS = 0.25
USUAL_SILENCE_SECONDS = 0.5


async def check_replica(caller: Caller, url: str) -> Exception | None:
    """Return how a health check of the replica fails, or None if it is answered. Raises RunStopped."""
    checks, key = caller.endpoint.health_checks, (caller.account, url)

    async def check(checker: Caller) -> Exception | None:
        try:
            api = caller.endpoint.answered_api or caller.api
            assert api
            await caller.pool.check_health(checker, api)
        except Failure as failure:
            return failure
        return None

    if key not in checks:
        checker = caller.for_check(url)
        checks[key] = asyncio.create_task(check(checker))
        checks[key].add_done_callback(lambda _: (checks.pop(key), checker.close()))
    failure = await asyncio.shield(checks[key])
    if isinstance(failure, RunStopped):
        raise failure
    return failure


async def find_outage(caller: Caller) -> ProviderUnavailable | None:
    """Check the replicas, the caller's first, until one is up. If none is, return the last one's failure."""
    failure = None
    for url in dict.fromkeys([caller.url, *caller.providers]):
        if not isinstance(failure := await check_replica(caller, url), ProviderUnavailable):
            caller.endpoint.failures.clear()
            return None
        caller.endpoint.replicas[url].mark_down()
    return failure


async def begin_hold_if_down(caller: Caller) -> bool:
    """Return whether the endpoint fails everyone. If so, the fleet's calls are now held."""
    if failure := await find_outage(caller):
        caller.endpoint.queue.begin_hold(hold_for(failure))
        caller.pool.watch(caller)
    return bool(failure)


async def stop_if_shut_out(caller: Caller, denial: ProviderDenied) -> None:
    """Stop the run and raise RunStopped if the key, the credit or the model is gone, and not just this call denied."""
    if not caller.endpoint_has_answered or caller.account.state.is_closed:
        return
    # What is left of the credit may still pay for a health check.
    if is_about_credit(denial) or isinstance(await check_replica(caller, caller.url), ProviderDenied):
        caller.account.stop(f"{caller.endpoint.name} no longer takes its calls: {' '.join(str(denial).split())}")
        await caller.account.wait_until_it_may_call()


async def is_excused(caller: Caller, failure: Failure | None = None) -> bool:
    """Return whether the call on which the agent gave up failed because the endpoint or its replica was down."""
    if (failure and failure is caller.blamed) or not caller.waits:
        return False
    is_refusal = failure and failure.status_code == 429
    queue, replica = caller.endpoint.queue, caller.endpoint.replicas[caller.url]
    if queue.hold or (is_refusal and queue.state.pace):
        return True
    if not caller.endpoint_has_answered and not is_refusal:
        return False
    return await begin_hold_if_down(caller) or (len(caller.providers) > 1 and bool(replica.down_since))


async def is_silence_excused(caller: Caller, seconds: float) -> bool:
    """Return whether a call has heard nothing for so long because its server is down, and not because it is slow."""
    answers_others = time.monotonic() - caller.endpoint.replicas[caller.url].answered_at < seconds / 2
    return seconds > USUAL_SILENCE_SECONDS and not answers_others and await is_excused(caller)


async def watch(checker: Caller) -> None:
    """Wait for the end of the hold, and stop the run if it lasts past its patience.

    Held calls are the probes. If there are none, because every agent has given up, this sends health checks instead.
    """
    endpoint, queue, account = checker.endpoint, checker.endpoint.queue, checker.account
    patience = checker.patience if checker.endpoint_has_answered else min(checker.patience, FIRST_ANSWER_SECONDS)
    resumes = account.state.resumes

    def run_is_waiting() -> bool:
        state = account.state
        return not (account.stopped_because or state.is_paused or state.is_closed or state.resumes > resumes)

    try:
        async with asyncio.timeout(patience):
            while queue.hold and run_is_waiting():
                if turn := await queue.wait(Ticket(LAST, account, checker.limits, lambda: 0)):
                    queue.release(turn, 0)
                    try:
                        if turn.is_probe and not endpoint.resting_calls:
                            await _probe(checker)
                    finally:
                        queue.end_probe(turn)
                await asyncio.sleep(REST_SECONDS)
    except TimeoutError:
        # Another worker may have stopped the run a moment ago. If it is already resumed, its patience starts again.
        await account.refresh()
        if queue.hold and run_is_waiting():
            waited = f"{patience:g} s" + (" (gateway.patience)" if patience == checker.patience else "")
            account.stop(f"{endpoint.name} has not answered for {waited}: {queue.hold.reason}")


async def _probe(checker: Caller) -> None:
    with contextlib.suppress(RunStopped):
        if failure := await find_outage(checker):
            checker.endpoint.queue.begin_hold(hold_for(failure))
        else:
            checker.endpoint.queue.end_hold("healthy")
