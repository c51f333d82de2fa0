"""Scores a saved run again into a new folder, with no agent, Redis or harness plugin."""

import asyncio
import uuid
from collections import deque
from pathlib import Path

from pydantic import ValidationError

from ...configs.errors import UsageError, describe
from ...configs.loading import find_config, load_scoring
from ...configs.user_files import BESIDE, read_reward_sources
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.lines import Outline
from ...pipeline.results.segments import TRACES
from ...pipeline.tasks.answers.expected import check_columns
from ...schemas.job import RunSpec
from ...schemas.trace import WireTrace, from_lines, to_lines
from .scoring import Scoring
from .worker import DEFAULT_CONCURRENCY


def replay_spec(source: RunFolder, config: str | None) -> RunSpec:
    """Return the saved run's spec with a new uid.

    If a config is given, its rewards and metrics replace the saved ones.
    """
    spec = source.read_spec().model_copy(update={"uid": uuid.uuid4().hex})
    if config:
        (scoring, timeout), config_dir = load_scoring(config), find_config(config).parent
        if not scoring.functions():
            raise UsageError(f"{config} has no rewards or metrics; add a table such as [rewards.correct]")
        if not spec.config.taskset.verify and any(item.fn == "verify" for item in scoring.functions().values()):
            raise UsageError(f"{source.path} ran no verify command, so the verify reward has no result to read")
        for function in scoring.functions().values():
            if function.file:
                function.fn = str(config_dir / function.fn)
        spec.config.env.agent.timeout.scoring = timeout or spec.config.env.agent.timeout.scoring
        spec.config.rewards, spec.config.metrics = scoring.rewards, scoring.metrics
        flow = {name: text for name, text in spec.sources.items() if name.partition(BESIDE)[0] == spec.config.env.file}
        spec.sources = flow | read_reward_sources(scoring, config_dir)
    return spec


async def replay(source: RunFolder, spec: RunSpec, target: RunFolder, scoring: Scoring) -> None:
    """Score the source's traces into `target`. The folder is put in place at the end, so it is never partial."""
    if target.files.exists():
        raise UsageError(f"{target.path} exists, and a replay never overwrites; choose another --out, or add --fresh")
    with target.files.drafting() as draft:
        RunFolder(draft).write_spec(spec)
        await _score_all(source, spec, draft / TRACES, scoring)
        RunFolder(draft).summarise(spec.uid)


async def _score_all(source: RunFolder, spec: RunSpec, path: Path, scoring: Scoring) -> None:
    async def rescore(seats: list[WireTrace]) -> bytes:
        for trace in seats:
            trace.rollout.run_uid = spec.uid
        await scoring.score_seats(spec, seats)
        return to_lines(seats) + b"\n"

    under_way: deque[asyncio.Task[bytes]] = deque()
    try:
        with path.open("wb") as file:
            for outline, line in source.read_traces(source.read_spec().uid, Outline):
                under_way.append(asyncio.create_task(rescore(_checked(line, spec, source, outline.rollout.id))))
                if len(under_way) >= DEFAULT_CONCURRENCY:
                    file.write(await under_way.popleft())
            while under_way:
                file.write(await under_way.popleft())
    finally:
        for task in under_way:
            task.cancel()
        await asyncio.gather(*under_way, return_exceptions=True)


def _checked(line: bytes, spec: RunSpec, source: RunFolder, rollout: str) -> list[WireTrace]:
    """Parse a rollout's traces.

    Raises UsageError if they are invalid or the task lacks a column that a reward needs.
    """
    try:
        seats = from_lines(line)
        if seats[0].is_completed:
            check_columns(seats[0].task.data, spec.config)
    except ValueError as error:
        problem = describe(error.errors()) if isinstance(error, ValidationError) else error
        raise UsageError(f"{source.traces_path}, rollout {rollout}: {problem}") from None
    return seats
