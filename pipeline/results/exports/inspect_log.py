"""An evaluation log of Inspect, version 2: a zip archive named *.eval, or one JSON object."""

import shutil
import tempfile
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode
from ....schemas.trace import WireTrace
from ...tasks.taskset import group_of
from ..statistics import ByTask
from .inspect_events import Json, model_of, timestamp
from .inspect_sample import add_usage, sample_of, summary_of


class _Log:
    """Turns episodes into samples, and keeps what the log's header says of them."""

    def __init__(self) -> None:
        self.count = self._completed = 0
        self._first: WireTrace | None = None
        self._epochs: dict[str, set[int]] = defaultdict(set)
        self._scores: dict[str, ByTask] = defaultdict(ByTask)
        self._scored: Counter[str] = Counter()
        self._usage: dict[str, dict[str, Json]] = {"model_usage": {}, "role_usage": {}}
        self._times: list[str] = []

    def samples(self, episodes: Iterable[WireEpisode]) -> Iterator[Json]:
        for episode in episodes:
            trace = episode.traces[0]
            sample = sample_of(episode, *self._take_place(trace))
            self._first, self.count, self._completed = self._first or trace, self.count + 1, self._completed + trace.ok
            for name, score in (sample["scores"] or {}).items():
                self._scores[name].add(sample["id"], score["value"])
                self._scored[name] += 1
            for kind, totals in self._usage.items():
                for name, usage in sample[kind].items():
                    add_usage(totals, name, usage)
            times = [*self._times, sample["started_at"], sample["completed_at"]]
            self._times = [min(times), max(times)]
            yield sample

    def _take_place(self, trace: WireTrace) -> tuple[str, int]:
        """Return the sample's id and its epoch, from 1. A trainer may submit one task in several groups."""
        key = trace.task.key
        # The id is part of a file's name in the archive.
        is_safe = key.isprintable() and ".." not in key.replace("\\", "/").split("/") and 0 < len(key) <= 1000
        taken = self._epochs[sample_id := key if is_safe else group_of(key)]
        epoch = trace.rollout.index + 1
        taken.add(epoch := max(taken) + 1 if epoch in taken else epoch)
        return sample_id, epoch

    def header(self, default_name: str) -> Json:
        first, (started, completed) = self._first, self._times or [timestamp(time.time())] * 2
        name, uid = (first.rollout.run, first.rollout.run_uid) if first else (default_name, "")
        solver = first.agent.config.harness.id if first else "none"
        epochs = max(map(max, self._epochs.values()), default=1)
        spec = {
            **dict.fromkeys(("eval_id", "run_id", "task_id"), uid),
            "created": started,
            "task": name,
            "solver": solver,
            "dataset": {"name": name, "samples": len(self._epochs), "sample_ids": list(self._epochs)},
            "model": model_of(first) if first else "none",
            "config": {"epochs": epochs, "epochs_reducer": ["mean"], "fail_on_error": False},
            "scorers": [{"name": scorer} for scorer in self._scores],
            "metadata": {"exported_by": "rollstream", "agent": first and first.agent.config.model_dump()},
        }
        scores = [self._score(scorer) for scorer in self._scores]
        header = {
            "version": 2,
            "status": "success",
            "eval": spec,
            "plan": {"name": "plan", "steps": [{"solver": solver, "params": {}}], "config": {}},
            "results": {"total_samples": self.count, "completed_samples": self._completed, "scores": scores},
            "stats": {"started_at": started, "completed_at": completed, **self._usage},
        }
        error = dict.fromkeys(("message", "traceback", "traceback_ansi"), "Every rollout failed or was cancelled.")
        return header | ({"status": "error", "error": error} if self.count and not self._completed else {})

    def _score(self, name: str) -> Json:
        """The figures are those of `report`: over scored rollouts, averaged by task first."""
        figures = {key: value for key, value in self._scores[name].estimate().items() if value is not None}
        return {
            "name": name,
            "scorer": name,
            "scored_samples": self._scored[name],
            "unscored_samples": self.count - self._scored[name],
            "metrics": {key: {"name": key, "value": value} for key, value in figures.items()},
        }


def _write_json(log: _Log, episodes: Iterable[WireEpisode], path: Path) -> None:
    # Inspect reads a header without the samples only if they come last.
    with tempfile.TemporaryFile(dir=path.parent) as samples, path.open("wb") as file:
        for number, sample in enumerate(log.samples(episodes)):
            samples.write(b"," * bool(number) + encode(sample))
        samples.seek(0)
        file.write(encode(log.header(path.stem))[:-1] + b',"samples":[')
        shutil.copyfileobj(samples, file)
        file.write(b"]}\n")


def _write_archive(log: _Log, episodes: Iterable[WireEpisode], path: Path) -> None:
    with (
        tempfile.NamedTemporaryFile(dir=path.parent) as summaries,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        summaries.write(b"[")
        for number, sample in enumerate(log.samples(episodes)):
            archive.writestr(f"samples/{sample['id']}_epoch_{sample['epoch']}.json", encode(sample))
            summaries.write(b"," * bool(number) + encode(summary_of(sample)))
        summaries.write(b"]")
        summaries.flush()
        header = log.header(path.stem)
        archive.writestr("_journal/start.json", encode({key: header[key] for key in ("version", "eval", "plan")}))
        archive.write(summaries.name, "summaries.json")
        archive.writestr("header.json", encode(header))


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    """Inspect knows a log by its extension, so a path with another one becomes a folder that holds the log."""
    if path.suffix not in (".eval", ".json"):
        path.mkdir()
        path /= "log.eval"
    (_write_json if path.suffix == ".json" else _write_archive)(log := _Log(), episodes, path)
    return log.count
