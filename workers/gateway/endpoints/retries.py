"""Decides whether a failed call is made again, and when.

A call spends one of its `gateway.retries` only for a failure that may be its own. Leaving a dead replica, and waiting
out an outage, a rate limit or a weight sync, are free.
"""

import asyncio
import random
import time

from ...failures import ProviderDenied, ProviderUnavailable
from ..errors import is_about_tokens
from ..provider import backoff_seconds
from . import outages
from .caller import Caller, Tries, hold_for

FAILURES_TO_SUSPECT, TASKS_TO_SUSPECT = 10, 3
PROBES_A_CHECK = 4
TOKEN_LIMIT_SECONDS = 65
ANSWERS_TO_SHOW_A_LIMIT = 3


async def seconds_before_retry(
    caller: Caller, tries: Tries, failure: ProviderUnavailable | ProviderDenied
) -> float | None:
    """Return how long to `rest` before the next try, or None if the call has failed. Raises RunStopped."""
    if caller.is_check:
        return None
    if isinstance(failure, ProviderUnavailable) and caller.is_weight_sync(tries, failure):
        return 0 if failure.aborted_by == "pause" else _wait_for_weights(tries, failure)
    with caller.waiting(tries):
        moves = _leave_replica(caller, tries, failure)
        if isinstance(failure, ProviderDenied):
            if not moves:
                await outages.stop_if_shut_out(caller, failure)
            return 0 if moves else None
        if failure.status_code == 429 and caller.waits:
            _note_refusal(caller, tries, failure)
        if moves and not tries.turn.is_probe:
            return 0
        asked = hold_for(failure).retry_after
        if caller.waits and await _is_everyones(caller, tries, failure):
            is_held = caller.endpoint.queue.hold or tries.turn.is_probe
            return asked if is_held else max(asked, backoff_seconds(min(tries.retries_made, 4)))
    if _is_out_of_retries(caller, tries, failure):
        caller.blamed = failure
        return None
    tries.retries_made += 1
    return max(asked, backoff_seconds(tries.retries_made - 1))


async def rest(caller: Caller, tries: Tries, seconds: float) -> None:
    caller.endpoint.resting_calls += 1
    try:
        with caller.holding(tries) if tries.weight_sync_seconds else caller.waiting(tries):
            await asyncio.sleep(seconds)
    finally:
        caller.endpoint.resting_calls -= 1


def _wait_for_weights(tries: Tries, failure: ProviderUnavailable) -> float:
    """The call stays on its replica and asks often, since the server is idle from the sync's end until calls come."""
    seconds = max(hold_for(failure).retry_after, (0.05 + tries.weight_sync_seconds / 10) * random.uniform(0.5, 1.5))
    tries.weight_sync_seconds += seconds
    return seconds


def _is_out_of_retries(caller: Caller, tries: Tries, failure: ProviderUnavailable) -> bool:
    return failure.retry_after is None or tries.retries_made >= caller.retries


def _leave_replica(caller: Caller, tries: Tries, failure: ProviderUnavailable | ProviderDenied) -> bool:
    """Return whether the next try goes to a replica that this call has not tried.

    One failure is no reason to leave a replica that has the rollout's cache, unless trying again there is of no use.
    """
    tries.failures_here += 1
    is_final = isinstance(failure, ProviderDenied) or _is_out_of_retries(caller, tries, failure)
    is_down = caller.endpoint.replicas[caller.url].down_since
    if not caller.retries or not (is_final or is_down or tries.failures_here > 1):
        return False
    tries.avoided.add(caller.url)
    if tries.avoided >= caller.providers.keys():
        tries.avoided.clear()
    return bool(tries.avoided)


def _note_refusal(caller: Caller, tries: Tries, failure: ProviderUnavailable) -> None:
    """Slow the fleet down, unless the answers of 429 are all for one task, whose calls may always get them."""
    endpoint, now = caller.endpoint, time.monotonic()
    tries.first_refused_at = tries.first_refused_at or now
    endpoint.slowest_refusal = max(endpoint.slowest_refusal, now - tries.turn.began)
    is_shared = endpoint.last_refused_task not in (None, caller.task) or endpoint.last_answered_task == caller.task
    endpoint.last_refused_task = caller.task
    if is_shared and not tries.turn.is_probe:
        endpoint.queue.note_refusal(tries.turn, hold_for(failure))


def _may_be_a_token_limit(caller: Caller, tries: Tries, failure: ProviderUnavailable) -> bool:
    """A limit on tokens lets a health check through while it refuses a large call, for up to a minute."""
    if failure.status_code != 429 or time.monotonic() - (tries.first_refused_at or 0) > TOKEN_LIMIT_SECONDS:
        return False
    has_a_limit = caller.endpoint.answers_after_refusal >= ANSWERS_TO_SHOW_A_LIMIT
    return has_a_limit or caller.has_been_answered or is_about_tokens(failure)


def _give_back_retries(caller: Caller, tries: Tries, is_refusal: bool) -> None:
    """If others have come through an outage or a limit since the call last failed, its failures were not its own."""
    seen = caller.endpoint.queue.state.recoveries, caller.endpoint.answers_after_refusal
    before, tries.recoveries_seen = tries.recoveries_seen or seen, seen
    if seen[0] != before[0] or (is_refusal and seen[1] != before[1]):
        tries.retries_made = 0


async def _is_everyones(caller: Caller, tries: Tries, failure: ProviderUnavailable) -> bool:
    """Return whether the failure is that of an outage or a rate limit, and not the call's own."""
    endpoint, queue, is_refusal = caller.endpoint, caller.endpoint.queue, failure.status_code == 429
    _give_back_retries(caller, tries, is_refusal)
    may_be_tokens = _may_be_a_token_limit(caller, tries, failure)
    if queue.hold:
        # The endpoint may be back, with only such calls left to probe it as always fail.
        needs_check = tries.turn.is_probe and queue.failed_probes % PROBES_A_CHECK == 2 and not may_be_tokens
        if needs_check and not await outages.find_outage(caller):
            queue.end_hold("healthy")
        return True
    if not is_refusal:
        if not caller.endpoint_has_answered:
            return False
        endpoint.failures.add(caller.task)
    is_suspect = not is_refusal and endpoint.failures.reaches(FAILURES_TO_SUSPECT, TASKS_TO_SUSPECT)
    if not is_suspect and not _is_out_of_retries(caller, tries, failure):
        return False
    return may_be_tokens or await outages.begin_hold_if_down(caller)
