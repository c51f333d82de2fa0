"""Reads the live state, events and results of a run. It changes nothing, and never delays the run or its trimming."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from .keys import run_key
from .status import find_run, get_run
from .store import Store

BATCH = 200


class Running(NamedTuple):
    rollout: str
    attempt: int
    worker: str


async def list_running(store: Store, run: str) -> list[Running]:
    found = await store.transition("list_running", run=run)
    return sorted(Running(rollout.decode(), int(attempt), worker.decode()) for rollout, attempt, worker in found)


async def inspect_rollout(store: Store, run: str, rollout: str) -> tuple[str, bytes]:
    """Return a rollout's state and its task.

    Both are empty if Redis does not know the rollout. The task is also empty once the whole group is scored.
    """
    state, task = await store.transition("inspect_rollout", run=run, rollout=rollout)
    return state.decode(), task


def _event_of(entry_id: bytes, fields: dict[bytes, bytes]) -> dict[str, str]:
    return {
        "id": entry_id.decode(),
        **{name.decode(): value.decode(errors="replace") for name, value in fields.items()},
    }


async def read_events(store: Store, run: str, after: str) -> list[dict[str, str]]:
    entries: Any = await store.attempt(lambda: store.redis.xrange(run_key(run, "events"), f"({after}", count=100_000))
    return [_event_of(*entry) for entry in entries]


async def read_results(store: Store, run: str, start: str, end: str = "+") -> list[tuple[str, str, list[bytes]]]:
    """Read whole rollouts from the traces stream.

    Each is returned as the id of its first entry, the id of its last entry, and one JSON line for each seat.
    """
    entries: Any = await store.attempt(lambda: store.redis.xrange(run_key(run, "traces"), start, end, count=BATCH))
    results, seats = [], []
    for entry in entries:
        # Skip entries until a primary seat, because trimming may have removed the oldest rollout's first seats.
        seats = [entry] if entry[1].get(b"seat") == b"agent" else seats and [*seats, entry]
        if seats and len(seats) == int(seats[0][1][b"seats"]):
            results.append((seats[0][0].decode(), entry[0].decode(), [fields[b"trace"] for _, fields in seats]))
    return results


async def read_unwritten(store: Store, run: str) -> AsyncIterator[list[list[bytes]]]:
    """Yield, in batches, the lines of the results that no sink has written."""
    last_ids = {it.decode() async for page in store.scan_hash(run_key(run, "unwritten")) for it in page.values()}
    start = "-"
    while results := await read_results(store, run, start):
        start = f"({results[-1][1]}"
        if unwritten := [lines for _, last, lines in results if last in last_ids]:
            yield unwritten


async def follow_events(store: Store, run: str) -> AsyncIterator[dict[str, str]]:
    """Yield the events that Redis still has, then new ones, until the run is over, deleted or replaced."""
    uid = (await get_run(store, run)).uid
    position = "0"
    while True:
        status = await find_run(store, run)
        over = status is None or status.is_over or status.uid != uid
        streams: Any = {run_key(run, "events"): position}
        block = None if over else 500
        reply: Any = await store.attempt(lambda s=streams, b=block: store.redis.xread(s, count=1000, block=b))
        if over and not reply:
            return
        for entry_id, fields in reply[0][1] if reply else []:
            position = entry_id.decode()
            yield _event_of(entry_id, fields)
