"""Makes Redis agree with the stored results, after it may have gone back in time or lost everything."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator

from ...configs.errors import UsageError
from ...pipeline.files.base import Files
from ...pipeline.redis import lost_runs
from ...pipeline.redis.check_client import CheckClient
from ...pipeline.redis.clients import OpenRun, SinkClient
from ...pipeline.results.folder import CONFIG, RunFolder
from ...pipeline.results.tracefile import Result
from ...schemas.job import RunSpec
from .writer import RunWriter

log = logging.getLogger(__name__)

BATCH_RESULTS, BATCH_BYTES = 200, 8 * 2**20
KNOWN_GROUPS = 32_768
"""How many of a fed run's latest stored groups get their stored results if they are submitted again."""


async def check_run(sink: SinkClient, run: OpenRun, writer: RunWriter) -> tuple[int, bool]:
    """Return how many stored results Redis had lost, and whether the two now agree."""
    client = CheckClient(sink, run)
    stored = await asyncio.to_thread(writer.results, run.last_written, bool(run.unchecked))
    states, last_written = await client.states(), writer.traces.last_written
    # A fed run deletes the state of each group that is stored.
    stateless = {rollout: it.status for rollout, it in stored.items() if run.is_fed and rollout not in states}
    doubtful = [
        (rollout, it.status, it.revision)
        for rollout, it in stored.items()
        if rollout not in stateless and (states.get(rollout), it.status) != ("scored", "scored")
    ]
    outdated = await client.outdated(doubtful)
    for batch in _batches(outdated, stored):
        await client.adopt([lines for lines in (await asyncio.to_thread(writer.read, batch)).values() if lines])
    if outdated:
        log.warning("Redis had lost %d stored results, and has them again", len(outdated), extra={"run": run.name})
    counts = dict.fromkeys(("scored", "error", "cancelled"), 0) | Counter(stateless.values())
    latest = dict.fromkeys(rollout.rpartition("-")[0] for rollout in reversed(stateless))
    groups = list(itertools.islice((group for group in latest if f"{group}-0" not in states), KNOWN_GROUPS))
    spend = await asyncio.to_thread(writer.folder.read_spend, run.uid)
    agrees = await client.finish(last_written, spend, counts, groups, writer.traces.rewinds)
    writer.acknowledged = last_written if agrees else None
    return len(outdated), agrees


def _batches(rollouts: list[str], stored: dict[str, Result]) -> Iterator[list[str]]:
    batch, size = [], 0
    for count, rollout in enumerate(rollouts, 1):
        batch.append(rollout)
        size += stored[rollout].size
        if count == len(rollouts) or len(batch) >= BATCH_RESULTS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0


async def offer_if_lost(sink: SinkClient, writer: RunWriter) -> None:
    """If Redis has lost the run, say so, and offer its folder to the next producer of that name."""
    if not await lost_runs.is_lost(sink.store, writer.name, writer.uid):
        return
    spec = await asyncio.to_thread(writer.folder.find_spec)
    if spec and spec.uid == writer.uid:
        results = (await asyncio.to_thread(writer.results)).values() if spec.tasks else ()
        hashes, has_scores = {it.task_key: it.task_hash for it in results}, any(it.status == "scored" for it in results)
        lost = lost_runs.LostRun(spec=spec, home=writer.folder.home, task_hashes=hashes, has_scores=has_scores)
        await lost_runs.offer(sink.store, lost)
        message = "Redis has lost the run. Its results so far are in %s; submit or open it again to go on"
        log.error(message, writer.folder.path, extra={"run": writer.name})


async def offer_fed_runs(sink: SinkClient, out: Files) -> None:
    """Offer the unfinished fed runs under `out` that Redis lacks. A trainer has no `--resume` to name their folders."""
    found = _unfinished_fed_runs(out, sink.only)
    while run := await asyncio.to_thread(next, found, None):
        folder, spec = run
        await lost_runs.offer(sink.store, lost_runs.LostRun(spec=spec, home=folder.home))


def _unfinished_fed_runs(out: Files, only: str | None) -> Iterator[tuple[RunFolder, RunSpec]]:
    for name in [only] if only else out.folders_with([CONFIG], 1):
        with contextlib.suppress(OSError, UsageError):
            if name and "." not in name and (spec := (folder := RunFolder(out / name)).find_spec()):
                is_fed = not spec.tasks and spec.name == name
                yield from [(folder, spec)] if is_fed and not folder.is_summarised(spec.uid) else []
