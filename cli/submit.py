"""`rollstream submit`"""

import functools
from collections.abc import Mapping

from ..configs.errors import UsageError
from ..pipeline import producer
from ..pipeline.files.base import Location
from ..pipeline.redis.progress import GO_ON, wait_until_done
from ..pipeline.redis.status import get_run, list_workers
from ..pipeline.redis.store import connect
from ..pipeline.results.folder import RunFolder
from ..workers.local.checks import check_rewards, check_settings
from .dry_run import check_and_show
from .exits import Exit, exit_status
from .logs import set_up_logging
from .progress import ProgressDisplay
from .startup import run_with_children
from .terminal import dollars, say, show


def submit(
    config: str,
    overrides: Mapping[str, str],
    url: str | None,
    fresh: bool,
    dry_run: bool,
    wait: bool,
    resume: Location | None,
) -> int:
    if fresh and resume:
        raise UsageError("--fresh starts over and --resume continues a run; choose one")
    set_up_logging()
    plan = producer.Plan.load(config, overrides)
    check_settings(plan, say)
    name, folder = plan.spec.name, RunFolder(resume) if resume else None
    if folder and {folder.read_spec().name, folder.files.name} != {name}:
        raise UsageError(f"--resume: {resume} is not the folder of a run named {name!r}; pass --name, or rename it")
    if dry_run:
        return check_and_show(plan)

    async def work() -> int:
        await check_rewards(plan.spec, scored_here=False)
        async with connect(url) as connected:
            store = connected.with_patience()
            submission = await producer.submit(store, plan, folder, fresh)
            show(f"Run {name}: {plan.total} rollouts; added {submission.added}, reusing {submission.reused} results.")
            if not wait:
                for obstacle in (await get_run(store, name)).obstacles(await list_workers(store)):
                    say(f"Note: {obstacle}")
                return Exit.OK
            with ProgressDisplay() as progress:
                again = functools.partial(producer.submit, store, plan, folder, False)
                status = await wait_until_done(store, plan.spec, again, progress.update, say)
        show(f"{status.scored} scored, {status.errors} errors, {status.cancelled} cancelled. Results: {status.home}")
        if status.spend.is_known:
            show(f"Cost: {dollars(status.spend.usd)}")
        if not status.done:
            say(f"{status.stopped_because}\n{GO_ON}")
            return Exit.FAILURES
        if status.stop:
            say(status.stop)
        return exit_status(status.errors + status.cancelled)

    return run_with_children(work())
