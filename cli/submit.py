"""`rollstream submit`"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..configs.errors import UsageError
from ..pipeline import producer
from ..pipeline.files.base import Location
from ..pipeline.redis.progress import GO_ON, wait_until_done
from ..pipeline.redis.status import RunStatus, get_run, list_workers
from ..pipeline.redis.store import connect
from ..pipeline.redis.sweeps import by_reason
from ..pipeline.results.folder import RunFolder
from ..pipeline.results.sweep_folders import find_sweep_folders
from ..pipeline.spend import Spend
from ..pipeline.sweep import Plans, prepare_sweep
from ..workers.local.checks import check_rewards, check_settings
from .dry_run import check_and_show
from .exits import Exit, exit_status
from .formatting import counted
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
    plans = Plans.load(config, overrides)
    check_settings(plans, say)
    folders = _folders_to_resume(plans, resume) if resume else {}
    if dry_run:
        return check_and_show(plans)
    by_name = {plan.spec.name: plan for plan in plans.runs}
    specs = [plan.spec for plan in plans.runs]

    async def work() -> int:
        await check_rewards(*specs, scored_here=False)
        async with connect(url) as connected:
            store = connected.with_patience()
            await prepare_sweep(store, plans, list(folders.values()) if resume else None, fresh)
            submissions = [await producer.submit(store, it, folders.get(it.spec.name), fresh) for it in plans.runs]
            added, reused = sum(it.added for it in submissions), sum(it.reused for it in submissions)
            show(f"{plans.describe()}; added {added}, reusing {reused} results.")
            if not wait:
                runs, workers = [await get_run(store, name) for name in by_name], await list_workers(store)
                for obstacle in dict.fromkeys(obstacle for run in runs for obstacle in run.obstacles(workers)):
                    say(f"Note: {obstacle}")
                return Exit.OK

            async def submit_again(run: str, home: str) -> None:
                await producer.submit(store, by_name[run], folders.get(run), False, home)

            with ProgressDisplay() as progress:
                runs = await wait_until_done(store, specs, submit_again, progress.update, say)
        return _conclude(runs)

    return run_with_children(work())


def _folders_to_resume(plans: Plans, resume: Location) -> dict[str, RunFolder]:
    if plans.is_sweep:
        folders = find_sweep_folders(resume) if Path(resume).name == plans.name else []
        if not folders:
            raise UsageError(f"--resume: found no run of the sweep at {resume}; give DIR/{plans.name}")
        return {folder.files.name: folder for folder in folders}
    folder = RunFolder(resume)
    if {folder.read_spec().name, folder.files.name} != {plans.name}:
        raise UsageError(
            f"--resume: {resume} is not the folder of a run named {plans.name!r}; pass --name, or rename it"
        )
    return {plans.name: folder}


def _conclude(runs: Sequence[RunStatus]) -> int:
    for run in runs:
        show(f"{run.scored} scored, {counted(run.errors, 'error')}, {run.cancelled} cancelled. Results: {run.home}")
    if (spend := sum((run.spend for run in runs), Spend())).is_known:
        show(f"Cost: {dollars(spend.usd)}")
    for reason in by_reason({run.name: run.stopped_because for run in runs}):
        say(reason)
    if not all(run.done for run in runs):
        say(GO_ON)
        return Exit.FAILURES
    return exit_status(sum(run.errors + run.cancelled for run in runs))
