"""A sink's client for making one run in Redis agree with its folder. `lua/rollbacks.lua` describes each transition."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..spend import Spend
from .clients import OpenRun, SinkClient
from .keys import run_key
from .stored_results import describe_stored

BATCH = 1000


class CheckClient:
    def __init__(self, sink: SinkClient, run: OpenRun) -> None:
        self._store, self._run = sink.store, run
        self._claim = {"worker": sink.name, "run": run.name, "uid": run.uid}

    async def states(self) -> dict[str, str]:
        pages = self._store.scan_hash(run_key(self._run.name, "state"))
        return {rollout.decode(): state.decode() async for page in pages for rollout, state in page.items()}

    async def outdated(self, stored: Sequence[tuple[str, str, int]]) -> list[str]:
        """Return the rollouts whose stored result Redis must adopt. Each is given with its status and revision."""
        batches = (stored[start : start + BATCH] for start in range(0, len(stored), BATCH))
        return [it.decode() for batch in batches for it in await self._transition("list_outdated", stored=batch)]

    async def adopt(self, results: Sequence[bytes]) -> None:
        lines = [line for result in results for line in result.strip().split(b"\n")]
        await self._transition("adopt", lines, results=list(map(describe_stored, results)))

    async def finish(
        self, last_written: str, spend: Spend, counts: Mapping[str, int], groups: Sequence[str], rewinds: int
    ) -> bool:
        """Returns False if the run must be checked again. The last three are for a fed run."""
        found = {"last_written": last_written, "spend": spend, "counts": counts, "groups": groups, "rewinds": rewinds}
        return bool(await self._transition("finish_check", unchecked=self._run.unchecked, **found))

    async def _transition(self, name: str, payloads: Iterable[bytes] = (), /, **arguments: Any) -> Any:
        return await self._store.transition(name, payloads, **self._claim, **arguments)
