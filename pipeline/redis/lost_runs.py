"""Runs that Redis has lost. A sink that has such a run's folder offers it to the next producer of that name."""

import asyncio

from ...schemas.encoding import encode
from ...schemas.job import RunSpec
from ...schemas.record import Record
from .store import Store


class LostRun(Record):
    spec: RunSpec
    home: str
    task_hashes: dict[str, str] = {}
    """Those of the tasks that have a result, by id."""
    has_scores: bool = False


async def is_lost(store: Store, run: str, uid: str) -> bool:
    """Return whether Redis lacks the run although nobody deleted it."""
    return bool(await store.transition("is_lost", run=run, uid=uid))


async def offer(store: Store, lost: LostRun) -> None:
    await store.transition("offer_lost", [encode(lost.model_dump())], run=lost.spec.name, uid=lost.spec.uid)


async def find_offer(store: Store, run: str, least_age: float = 0) -> LostRun | None:
    """If Redis started or was emptied less than `least_age` seconds ago, give the sinks until then."""
    while True:
        found, milliseconds = await store.transition("find_lost", run=run)
        if found or not 0 <= milliseconds / 1000 < least_age:
            return LostRun.model_validate_json(found) if found else None
        await asyncio.sleep(0.05)
