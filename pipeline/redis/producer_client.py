"""A producer's client for one run in Redis. `lua/runs.lua` describes each transition."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from ...configs.run import WireRunConfig
from ...schemas.encoding import encode
from ...schemas.job import RunSpec
from ...schemas.task import Task
from ..spend import Spend
from .call_reports import Limits
from .keys import run_key
from .store import Store
from .stored_results import describe_stored


class FolderState(NamedTuple):
    """What a run's folder already holds, for a run that is resumed from it."""

    home: str
    last_written: str
    """The folder's last result, as "ROLLOUT REVISION"; empty if it has none."""
    reward_sum: float
    rewarded: int
    spend: Spend
    answered: list[str]
    """The ids of the endpoints that have answered the run's calls."""


def _endpoints(config: WireRunConfig) -> str:
    """Describe the endpoints that the run calls, as `lua/endpoints.lua` reads them."""
    described: dict[str, dict[str, Any]] = {}
    for endpoint, model in config.endpoints().values():
        entry = {"id": endpoint.id_for(model), "name": f"{model} at {endpoint.base_url}", "waits": False}
        entry = described.setdefault(entry["id"], entry)
        entry["waits"] |= bool(getattr(endpoint, "retries", config.gateway.retries))
        if limits := Limits.of(endpoint).stricter(entry.get("limits", Limits())):
            entry["limits"] = limits
    return msgspec.json.encode(list(described.values())).decode()


@dataclass
class TaskBatch:
    """Tasks that are added in one transition, with the results that the run's folder has for them."""

    tasks: list[tuple[str, str]] = field(default_factory=list)
    bodies: list[bytes] = field(default_factory=list)
    stored: dict[str, dict[str, Any]] = field(default_factory=dict)
    size: int = 0

    def add_task(self, group: str, task: Task) -> None:
        self.tasks.append((group, f"{task.info.hash} {task.info.key}"))
        self.bodies.append(encode(task.model_dump()))
        self.size += len(self.bodies[-1])

    def add_scored(self, rollout: str, revision: int) -> None:
        self.stored[rollout] = {"status": "scored", "revision": revision}

    def add_failed(self, rollout: str, lines: bytes) -> None:
        """Add an error or a cancellation. Redis keeps its errors, since `retry` carries them into the next trace."""
        self.stored[rollout] = describe_stored(lines)


class ProducerClient:
    def __init__(self, store: Store, run: str, uid: str) -> None:
        self._store, self._run, self._uid = store, run, uid

    async def open(
        self,
        spec: RunSpec,
        dropped_feeds: list[str],
        folder: FolderState | None = None,
        client: str | None = None,
        lost_home: str | None = None,
    ) -> bool:
        """Create the run, or update its settings. Returns False if another run has taken its name.

        With `client`, the id of a GroupsClient, the run is a fed one. With `lost_home`, its folder or "", it is one
        that Redis has lost, and a sink checks it before anything starts.
        """
        config, limits = spec.config, spec.config.limits
        settings = {
            "uid": self._uid,
            "total": spec.total,
            "rollouts": config.rollouts,
            "queue": config.queue,
            "max_retries": config.env.agent.retries.max_retries,
            "max_live": limits.max_live or 0,
            "pool": limits.pool or (f"..{spec.sweep.name}" if spec.sweep else f".{config.name}"),
            "sweep": spec.sweep.name if spec.sweep else "",
            "lag_bytes": limits.lag_bytes,
            "tail_bytes": limits.tail_bytes,
            "mark_bytes": max(1, min(limits.lag_bytes, limits.tail_bytes) // 8, limits.lag_bytes // 256),
            "cancel_requested": 0,
            "max_cost": repr(limits.max_cost or 0),
            "endpoints": _endpoints(config),
            "has_judges": int(bool(config.judges())),
            **({"fed": 1} if client else {}),
            **({"trains": 1} if config.env.agent.trains else {}),
        }
        arguments = {"settings": settings, "feeds": config.feeds, "dropped_feeds": dropped_feeds, "client": client}
        if folder:
            stored = folder._asdict()
            arguments |= {"spend": stored.pop("spend"), "answered": stored.pop("answered")}
            settings |= stored
        return bool(await self._transition("open_run", [encode(spec.model_dump())], lost_home=lost_home, **arguments))

    async def task_hashes(self) -> AsyncIterator[tuple[str, str]]:
        """Yield the id and the hash of each task that has been added."""
        async for page in self._store.scan_hash(run_key(self._run, "hashes")):
            for value in page.values():
                digest, _, task_id = value.decode().partition(" ")
                yield task_id, digest

    async def add_tasks(
        self, batch: TaskBatch, has_folder: bool, missing: Collection[str] = ()
    ) -> tuple[int, list[str]] | None:
        """Add a batch of tasks, or return None if the run was cancelled or replaced.

        Returns how many rollouts were new and, with `has_folder`, those that Redis counts as written although the batch
        has no result for them. Those of them that are in `missing` are queued again instead.
        """
        await self._store.require_room()
        folder = {"stored": batch.stored, "missing": dict.fromkeys(missing, True)} if has_folder else {}
        reply = await self._transition("add_tasks", batch.bodies, tasks=batch.tasks, **folder)
        return reply and (reply[0], [rollout.decode() for rollout in reply[1]])

    async def delete(self) -> None:
        await self._transition("delete_run")

    async def _transition(self, name: str, payloads: list[bytes] | None = None, /, **arguments: Any) -> Any:
        return await self._store.transition(name, payloads or (), run=self._run, uid=self._uid, **arguments)
