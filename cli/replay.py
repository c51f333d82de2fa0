"""`rollstream replay`"""

from ..configs.errors import UsageError
from ..pipeline.files.base import Location
from ..pipeline.files.opening import open_files
from ..pipeline.results.folder import RunFolder
from ..pipeline.results.report import Report
from ..workers.local.checks import check_rewards, check_variables
from ..workers.scorer import replay as replaying
from ..workers.scorer.scoring import Scoring
from .exits import exit_status
from .logs import set_up_logging
from .report_text import headline
from .startup import run_with_children
from .terminal import say, show


def replay(folder: Location, config: str | None, out: Location, fresh: bool) -> int:
    set_up_logging()
    source = RunFolder(folder)
    spec = replaying.replay_spec(source, config)
    target = RunFolder(open_files(out) / spec.name)
    if target.home == source.home:
        raise UsageError(f"{folder} is the run to replay, and a replay never overwrites; choose another --out")
    check_variables(spec, with_agent=False)

    async def work() -> None:
        await check_rewards(spec, scored_here=True)
        if fresh and target.files.exists():
            with target.files.lock("run"), target.files.writing():
                say(f"Moved the earlier run to {target.move_aside()}.")
        async with Scoring() as scoring:
            await replaying.replay(source, spec, target, scoring)

    run_with_children(work())
    figures = Report(target).figures()
    show(f"{headline(figures)}\nTraces: {target.traces_path}")
    return exit_status(figures["errors"] + figures["cancelled"])
