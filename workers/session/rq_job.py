"""The function that rollstream's RQ jobs name.

Only a stock `rq worker` calls it; rollstream's own workers start jobs directly in Redis.
"""

import os
from typing import Any

from rq import get_current_job

from ...configs.errors import UsageError
from ...pipeline.redis.clients import JOB_VERSIONS, SessionClient
from ...pipeline.redis.store import Store
from .worker import SessionWorker

_UNLIMITED = 10**9


async def run_job(job: dict[str, Any]) -> None:
    """Run one rollout, with the same lease and fencing token as under `rollstream worker session`."""
    if job["v"] not in JOB_VERSIONS:
        raise UsageError(f"the job has version {job['v']}, which this rollstream does not know; upgrade it")
    current = get_current_job()
    if not current or "REDIS_URL" not in os.environ:
        raise UsageError("start `rollstream worker session`, or `rq worker -S json QUEUE` with REDIS_URL set")
    async with Store.from_url(os.environ["REDIS_URL"]) as store:
        worker = SessionWorker(SessionClient(store, current.origin, only=job["run"]), concurrency=1)
        for taken in (await worker.client.take(1, job=job["id"]))[0]:
            worker.start(taken)
        worker.stop(drain=_UNLIMITED)
        await worker.run()
