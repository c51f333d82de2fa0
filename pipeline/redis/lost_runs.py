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


async def end_offers(store: Store, epoch: bytes) -> None:
    await store.transition("end_offers", epoch=epoch.decode())


async def find_offer(store: Store, run: str, wait: bool) -> LostRun | None:
    """With `wait`, if Redis has only just started or been emptied, give the sinks time to make their offers."""
    while True:
        found, may_come = await store.transition("find_lost", run=run)
        if found or not (wait and may_come):
            return LostRun.model_validate_json(found) if found else None
        await asyncio.sleep(0.02)
