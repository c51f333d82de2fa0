"""Reads runs' specs from Redis."""

from typing import Any

from ...schemas.job import RunSpec
from .keys import run_key
from .store import Store

CACHE_SIZE = 256


async def fetch_spec(store: Store, run: str, uid: str) -> RunSpec | None:
    """Return the run's spec, or None if the run has been deleted or replaced."""
    reply: Any = await store.attempt(lambda: store.redis.hmget(run_key(run, "run"), ["uid", "spec"]))
    return RunSpec.model_validate_json(reply[1]) if reply[0] == uid.encode() else None


class SpecCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._specs: dict[tuple[str, int], RunSpec] = {}

    async def get(self, run: str, uid: str, version: int) -> RunSpec | None:
        if spec := self._specs.get((uid, version)):
            return spec
        if spec := await fetch_spec(self._store, run, uid):
            if len(self._specs) >= CACHE_SIZE:
                del self._specs[next(iter(self._specs))]
            self._specs[uid, version] = spec
        return spec
