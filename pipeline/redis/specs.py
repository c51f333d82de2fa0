"""Reads runs' specs from Redis."""

import logging
from typing import Any

from pydantic import ValidationError

from ...configs.errors import UsageError, describe
from ...schemas.job import RunSpec
from .keys import run_key
from .store import Store

log = logging.getLogger(__name__)

CACHE_SIZE = 256


class UnreadableSpec(UsageError):
    pass


async def fetch_spec(store: Store, run: str, uid: str) -> RunSpec | None:
    """Return the run's spec, or None if the run has been deleted or replaced."""
    reply: Any = await store.attempt(lambda: store.redis.hmget(run_key(run, "run"), ["uid", "spec"]))
    try:
        return RunSpec.model_validate_json(reply[1] or b"") if reply[0] == uid.encode() else None
    except ValidationError as error:
        problem = f"the config of run {run!r} in Redis cannot be read ({describe(error.errors())})"
        raise UnreadableSpec(f"{problem}; use the version of rollstream that submitted it") from None


class SpecCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._specs: dict[tuple[str, int], RunSpec] = {}
        self.unreadable: dict[str, str] = {}
        """For each run that this worker leaves alone, the uid and the version of the spec that it cannot read."""

    async def get(self, run: str, uid: str, version: int) -> RunSpec | None:
        """Raises UnreadableSpec."""
        if spec := self._specs.get((uid, version)):
            return spec
        try:
            spec = await fetch_spec(self._store, run, uid)
        except UnreadableSpec as problem:
            if self.unreadable.get(run) != (named := f"{uid} {version}"):
                self.unreadable[run] = named
                log.error("Refused: %s", problem, extra={"run": run})
            raise
        self.unreadable.pop(run, None)
        if spec:
            if len(self._specs) >= CACHE_SIZE:
                del self._specs[next(iter(self._specs))]
            self._specs[uid, version] = spec
        return spec
