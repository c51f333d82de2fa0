"""`rollstream export`"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import UsageError
from ..pipeline.files.base import Location
from ..pipeline.results.exports import atif, inspect_log, messages, parquet, spreadsheet, verifiers
from ..pipeline.results.findings import flagged_results
from ..pipeline.results.folder import RunFolder, read_episodes
from ..schemas.episode import WireEpisode
from .exits import Exit
from .terminal import say, show

FORMATS = {
    "verifiers": (verifiers.write, "episodes"),
    "atif": (atif.write, "trajectories"),
    "messages": (messages.write, "conversations"),
    "parquet": (parquet.write, "rows"),
    "csv": (spreadsheet.write, "rows"),
    "inspect": (inspect_log.write, "samples"),
}


@dataclass(frozen=True)
class _SelectedEpisodes:
    """The run's episodes that pass `--min-reward` and `--flagged`. Each iteration reads them from disk again."""

    folder: Location
    min_reward: float | None
    flagged: set[tuple[str, int]] | None

    def __iter__(self) -> Iterator[WireEpisode]:
        for episode in read_episodes(self.folder):
            rollout = episode.traces[0].rollout
            if self.flagged is not None and (rollout.id, rollout.revision) not in self.flagged:
                continue
            if self.min_reward is None or (episode.reward is not None and episode.reward >= self.min_reward):
                yield episode


def export(folder: Location, kind: str, out: Path, min_reward: float | None, flagged: str | None = None) -> int:
    """Write the export to a temporary path and rename it at the end, so that `out` is never partial."""
    uid = (run := RunFolder(folder)).read_spec().uid
    chosen = None if flagged is None else flagged_results(run, uid, flagged)
    if out.exists():
        raise UsageError(f"{out} exists, and an export never overwrites; remove it, or choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    write, unit = FORMATS[kind]
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as staging:
        draft = Path(staging, out.name)
        count = write(_SelectedEpisodes(folder, min_reward, chosen and chosen.results), draft)
        draft.rename(out)
    show(
        f"Wrote {count} {unit} to {out}"
        + (f": those that the scan {flagged} flagged (model-labelled)" if flagged else "")
    )
    if chosen and chosen.note:
        say(chosen.note)
    return Exit.OK
