"""A run's folder: `config.json`, `traces.jsonl`, `summary.json`, `cost.json` and the reward sources."""

import fcntl
import itertools
import json
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from ...configs.errors import UsageError, describe
from ...schemas.episode import WireEpisode
from ...schemas.job import RunSpec
from ...schemas.trace import WireTrace, from_lines
from ..spend import Spend
from .statistics import Tally
from .tracefile import Outline, TraceFile, read_traces, sync_folder

FOLDER_FORMAT = 1


class FolderBusy(UsageError):
    """Another process holds the lock."""


def _replace(path: Path, text: str) -> None:
    """Write the file atomically and durably: a crash leaves either the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.json"
        self.traces_path = path / "traces.jsonl"

    @property
    def home(self) -> str:
        """The folder's location as "HOST:PATH", which is how Redis records where a run's results are."""
        return f"{socket.gethostname()}:{self.path.resolve()}"

    def find_spec(self) -> RunSpec | None:
        """Return the stored run's spec, or None if no run has been stored here."""
        if not self.config_path.exists():
            if self.traces_path.exists() and self.traces_path.stat().st_size:
                raise UsageError(f"{self.path} has traces but no config.json; restore it, or move the folder away")
            return None
        try:
            config = json.loads(self.config_path.read_bytes())
            if config["format"] > FOLDER_FORMAT:
                raise UsageError(f"{self.path} was written by a newer version; upgrade rollstream")
            del config["format"]
            sources = {
                name: (self.path / "rewards" / Path(stored).name).read_text(encoding="utf-8")
                for name, stored in config.pop("reward_files").items()
            }
            facts = {key: config.pop(key) for key in ("uid", "config_dir", "tasks")}
            facts["provenance"] = config.pop("provenance", None)
            return RunSpec.model_validate({"config": config, "sources": sources, **facts})
        except ValidationError as error:
            problem = describe(error.errors())
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"{type(error).__name__}: {error}"
        raise UsageError(f"{self.config_path} does not describe a run ({problem}); restore it, or move the folder away")

    def read_spec(self) -> RunSpec:
        if spec := self.find_spec():
            return spec
        runs = ", ".join(str(config.parent) for config in sorted(self.path.glob("*/config.json")))
        raise UsageError(f"{self.path} is not a run's folder; give DIR/RUN, such as {runs or 'runs/demo'}")

    def write_spec(self, spec: RunSpec) -> None:
        stored = {name: f"rewards/{number}-{Path(name).name}" for number, name in enumerate(spec.sources, 1)}
        for name, text in spec.sources.items():
            (self.path / "rewards").mkdir(exist_ok=True)
            _replace(self.path / stored[name], text)
        facts = {"uid": spec.uid, "config_dir": spec.config_dir, "tasks": spec.tasks, "reward_files": stored}
        facts |= {"provenance": spec.provenance.model_dump()} if spec.provenance else {}
        self._write_json(self.config_path.name, {"format": FOLDER_FORMAT, **facts, **spec.config.model_dump()})

    def write_summary(self, traces: TraceFile) -> None:
        tally = Tally()
        for result in traces.results.values():
            tally.add(result.task_key, result.status, result.reward, result.full_marks)
        self._write_json("summary.json", tally.summary())

    def read_spend(self, uid: str) -> Spend:
        """Return what the run with that uid has spent, with the attempts that left no trace."""
        path = self.path / "cost.json"
        try:
            stored = json.loads(path.read_bytes()) if path.exists() else {"uid": None}
            return msgspec.convert(stored, Spend) if stored["uid"] == uid else Spend()
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error}); restore it, or delete it to count from 0 again") from None

    def write_spend(self, uid: str, spend: Spend) -> None:
        self._write_json("cost.json", {"uid": uid, **msgspec.structs.asdict(spend)})

    def summarise(self, uid: str) -> None:
        """Write `summary.json` for a traces file that was not written by a sink, such as one from `replay`."""
        with closing(TraceFile(self.traces_path, uid)) as traces:
            traces.catch_up()
            self.write_summary(traces)

    def move_aside(self) -> Path:
        """Rename the folder to the first free name of RUN.1, RUN.2 and so on, and return the new path.

        A run's name cannot contain a dot, so no run will use that folder.
        """
        names = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
        return self.path.rename(next(name for name in names if not name.exists()))

    @contextmanager
    def lock(self, name: str = "write") -> Iterator[None]:
        """Hold an exclusive file lock, which is released if the process dies. Raises FolderBusy instead of waiting."""
        with (self.path / f".{name}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderBusy(f"another rollstream is using {self.path}; wait for it, or stop it") from None
            yield

    def _write_json(self, name: str, value: Any) -> None:
        _replace(self.path / name, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_seats(lines: bytes, where: str) -> list[WireTrace]:
    """Parse the lines of one stored rollout. Raises UsageError if they are invalid, as a user may have edited them."""
    try:
        return from_lines(lines)
    except ValidationError as error:
        raise UsageError(f"{where}: {describe(error.errors())}") from None


def read_episodes(folder: str | Path) -> Iterator[WireEpisode]:
    """Yield the rollouts of a run's folder, one at a time. This is safe while the run is still being written."""
    run = RunFolder(Path(folder))
    for outline, lines in read_traces(run.traces_path, run.read_spec().uid, Outline):
        yield WireEpisode.of(read_seats(lines, f"{run.traces_path}, rollout {outline.rollout.id}"))
