"""`rollstream export`"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import UsageError
from ..pipeline.files.base import Location
from ..pipeline.results.exports import atif, messages, parquet, verifiers
from ..pipeline.results.folder import RunFolder, read_episodes
from ..schemas.episode import WireEpisode
from .exits import Exit
from .terminal import show

FORMATS = {
    "verifiers": (verifiers.write, "episodes"),
    "atif": (atif.write, "trajectories"),
    "messages": (messages.write, "conversations"),
    "parquet": (parquet.write, "rows"),
}


@dataclass(frozen=True)
class _SelectedEpisodes:
    """The run's episodes that pass `--min-reward`. Each iteration reads them from disk again."""

    folder: Location
    min_reward: float | None

    def __iter__(self) -> Iterator[WireEpisode]:
        for episode in read_episodes(self.folder):
            if self.min_reward is None or (episode.reward is not None and episode.reward >= self.min_reward):
                yield episode


def export(folder: Location, kind: str, out: Path, min_reward: float | None) -> int:
    """Write the export to a temporary path and rename it at the end, so that `out` is never partial."""
    RunFolder(folder).read_spec()
    if out.exists():
        raise UsageError(f"{out} exists, and an export never overwrites; remove it, or choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    write, unit = FORMATS[kind]
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as staging:
        count = write(_SelectedEpisodes(folder, min_reward), draft := Path(staging, out.name))
        draft.rename(out)
    show(f"Wrote {count} {unit} to {out}")
    return Exit.OK
