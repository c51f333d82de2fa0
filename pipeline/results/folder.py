"""A run's folder: `config.json`, `traces.jsonl`, `summary.json`, `cost.json` and the reward sources."""

import itertools
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from ...configs.errors import UsageError, describe
from ...schemas.episode import WireEpisode
from ...schemas.job import RunSpec
from ...schemas.trace import WireTrace, from_lines
from ..files.base import File, Files, Location
from ..files.opening import open_files
from ..spend import Spend
from .lines import Outline, OutlineT
from .segments import TRACES, find_parts, read_traces
from .statistics import Tally
from .tracefile import TraceFile, open_traces

FOLDER_FORMAT = 1
CONFIG, SUMMARY, COST = "config.json", "summary.json", "cost.json"


class RunFolder:
    def __init__(self, location: Location | Files) -> None:
        self.files = open_files(location)
        self.path, self.home = self.files.location, self.files.home
        self.config_path, self.traces_path = (self.files / CONFIG).location, (self.files / TRACES).location
        self._config: File | None = None
        """The config.json that `find_spec` last read, which is the one that `write_spec` may replace."""

    def find_spec(self) -> RunSpec | None:
        """Return the stored run's spec, or None if no run has been stored here."""
        self._config = self.files.find(CONFIG)
        if not self._config:
            if (traces := self.files.find(TRACES)) and traces.size:
                raise UsageError(f"{self.path} has traces but no config.json; restore it, or move the folder away")
            return None
        try:
            config = json.loads(self.files.read(CONFIG))
            if config["format"] > FOLDER_FORMAT:
                raise UsageError(f"{self.path} was written by a newer version; upgrade rollstream")
            del config["format"]
            sources = {
                name: self.files.read(f"rewards/{Path(stored).name}").decode()
                for name, stored in config.pop("reward_files").items()
            }
            facts = {key: config.pop(key) for key in ("uid", "config_dir", "tasks")}
            facts |= {key: config.pop(key, None) for key in ("provenance", "sweep")}
            return RunSpec.model_validate({"config": config, "sources": sources, **facts})
        except ValidationError as error:
            problem = describe(error.errors())
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"{type(error).__name__}: {error}"
        raise UsageError(f"{self.config_path} does not describe a run ({problem}); restore it, or move the folder away")

    def read_spec(self) -> RunSpec:
        if spec := self.find_spec():
            return spec
        runs = ", ".join(str(self.files / name) for name in sorted(self.files.folders_with([CONFIG], 1)))
        raise UsageError(f"{self.path} is not a run's folder; give DIR/RUN, such as {runs or 'runs/demo'}")

    def write_spec(self, spec: RunSpec) -> None:
        stored = {name: f"rewards/{number}-{Path(name).name}" for number, name in enumerate(spec.sources, 1)}
        for name, text in spec.sources.items():
            self.files.write(stored[name], [text.encode()], self.files.find(stored[name]))
        facts = {"uid": spec.uid, "config_dir": spec.config_dir, "tasks": spec.tasks, "reward_files": stored}
        facts |= spec.model_dump(include={"provenance", "sweep"})
        self._write_json(CONFIG, {"format": FOLDER_FORMAT, **facts, **spec.config.model_dump()}, self._config)

    def open_traces(self, uid: str) -> TraceFile:
        return open_traces(self.files, uid)

    def read_traces(self, uid: str, shape: type[OutlineT]) -> Iterator[tuple[OutlineT, bytes]]:
        return read_traces(self.files, uid, shape)

    def finish(self, traces: TraceFile) -> None:
        """Leave every result in `traces.jsonl`, and write `summary.json`."""
        # It is looked up before the results are, so that a summary of more results is never replaced.
        summary, tally = self.files.find(SUMMARY), Tally()
        traces.catch_up()
        for result in traces.results.values():
            tally.add(result.task_key, result.status, result.reward, result.full_marks)
        traces.merge()
        self._write_json(SUMMARY, tally.summary(), summary)

    def changed_at(self, uid: str) -> float:
        """Return when a result was last stored, as a Unix time, or 0."""
        parts = find_parts(self.files, uid)
        return max((file.modified for file in (parts.file, *parts.segments) if file), default=0)

    def is_summarised(self, uid: str) -> bool:
        """Return whether `summary.json` covers every stored result."""
        return bool((summary := self.files.find(SUMMARY)) and summary.modified >= self.changed_at(uid))

    def summarise(self, uid: str) -> None:
        """Write `summary.json` for a traces file that was not written by a sink, such as one from `replay`."""
        with closing(self.open_traces(uid)) as traces:
            self.finish(traces)

    def read_spend(self, uid: str) -> Spend:
        """Return what the run with that uid has spent, with the attempts that left no trace."""
        try:
            stored = json.loads(self.files.read(COST))
            return msgspec.convert(stored, Spend) if stored["uid"] == uid else Spend()
        except FileNotFoundError:
            return Spend()
        except (ValueError, LookupError, TypeError) as error:
            remedy = "restore it, or delete it to count from 0 again"
            raise UsageError(f"{self.files / COST} is damaged ({error}); {remedy}") from None

    def raise_spend(self, uid: str, spend: Spend) -> None:
        """Record the spend, unless the folder already has a higher one."""
        earlier = self.files.find(COST)
        if not earlier or spend.usd >= self.read_spend(uid).usd:
            self._write_json(COST, {"uid": uid, **msgspec.structs.asdict(spend)}, earlier)

    def move_aside(self) -> Location:
        """Rename the folder to the first free name of RUN.1, RUN.2 and so on, and return where it now is.

        A run's name cannot contain a dot, so no run will use that folder.
        """
        names = (f"{Path(self.path).name}.{number}" for number in itertools.count(1))
        self.files.rename(free := next(name for name in names if not self.files.sibling(name).exists()))
        self._config = None
        return self.files.sibling(free).location

    def _write_json(self, name: str, value: Any, replacing: File | None) -> None:
        self.files.write(name, [json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"], replacing)


def read_seats(lines: bytes, where: str) -> list[WireTrace]:
    """Parse the lines of one stored rollout. Raises UsageError if they are invalid, as a user may have edited them."""
    try:
        return from_lines(lines)
    except ValidationError as error:
        raise UsageError(f"{where}: {describe(error.errors())}") from None


def read_episodes(folder: str | Path) -> Iterator[WireEpisode]:
    """Yield the rollouts of a run's folder or s3:// URL, one at a time. This is safe while the run is written."""
    run = RunFolder(folder)
    for outline, lines in run.read_traces(run.read_spec().uid, Outline):
        yield WireEpisode.of(read_seats(lines, f"{run.traces_path}, rollout {outline.rollout.id}"))
