"""Writes one run's folder for a sink."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from ...configs.errors import UsageError
from ...pipeline.files.base import Changed, File, Location
from ...pipeline.files.local import LocalFiles
from ...pipeline.results.folder import CONFIG, RunFolder
from ...pipeline.results.tracefile import Result, Traces
from ...pipeline.spend import Spend
from ...schemas.job import RunSpec


class FolderGone(UsageError):
    """The run's folder has gone, and with it the results that it had."""


class RunWriter:
    """Its methods block, so the worker calls them in a thread, one at a time."""

    def __init__(self, folder: RunFolder, name: str, uid: str) -> None:
        self.folder, self.name, self.uid = folder, name, uid
        self.traces = folder.open_traces(uid)
        self.is_local = isinstance(folder.files, LocalFiles)
        self.spec_version = 0
        self.acknowledged: str | None = None
        """The `last_written` that Redis must have if it has lost nothing, or None until the run has been checked."""
        self.resume_at = self.written_at = 0.0
        self.warned_at: float | None = None
        self.stall = ""
        """Why the last write failed, or "" if it did not."""
        self.spend, self.spend_written_at = Spend(), 0.0
        self._own_config: File | None = None

    def holds_this_run(self) -> bool:
        """Return whether the folder holds this run, rather than nothing or another run of the same name."""
        config = self.folder.files.find(CONFIG)
        if (
            not config
            or not self._own_config
            or (config, config.modified) != (self._own_config, self._own_config.modified)
        ):
            stored = self.folder.find_spec()
            self._own_config = config if stored and stored.uid == self.uid else None
        return bool(self._own_config)

    def can_take_over(self, home: str, last_written: str) -> bool:
        """Return whether this sink's folder has every result that other sinks have acknowledged."""
        if not self.holds_this_run():
            # A user may delete the folder of a run that Redis had lost, to start it over.
            return home == self.folder.home and not last_written and not self.folder.find_spec()
        with self.folder.files.writing():
            self.traces.catch_up()
        return self.traces.reaches(last_written)

    def results(self, last_written: str = "", fence: bool = False) -> dict[str, Result]:
        """With `fence`, no batch that another sink has already taken from Redis can be added to them."""
        with self._writing(last_written, catch_up=True):
            if fence:
                self.traces.fence()
            return self.traces.results

    def read(self, rollouts: Sequence[str]) -> dict[str, bytes]:
        """Return each rollout's lines, which are empty if it is not stored."""
        with self._locked():
            self.traces.catch_up()
            return dict.fromkeys(rollouts, b"") | self.traces.read(rollouts)

    def move_aside(self, other: RunSpec) -> Location:
        with self.folder.files.lock("run"):
            if (stored := self.folder.find_spec()) is None or stored.uid != other.uid:
                raise Changed(f"another run has just taken {self.folder.path}")
            return self.folder.move_aside()

    def write_spec(self, spec: RunSpec) -> None:
        if self.is_local:
            self.folder.files.prepare()
        with self.folder.files.writing():
            self.folder.write_spec(spec)

    def write_spend(self, spend: Spend) -> None:
        with self._locked():
            if self.holds_this_run():
                self.folder.raise_spend(self.uid, spend)
        self.spend, self.spend_written_at = spend, time.monotonic()

    def write(self, traces: Traces, last_written: str) -> None:
        with self._writing(last_written):
            self.traces.write(traces)
        self.written_at = time.monotonic()

    def finish(self, last_written: str) -> None:
        with self._writing(last_written):
            self.folder.finish(self.traces)

    def leave(self) -> None:
        """Let other programs find a local retry's results so far in `traces.jsonl`."""
        if self.is_local and any(result.segment for result in self.traces.results.values()):
            with contextlib.suppress(OSError, UsageError), self._writing(""):
                self.traces.merge()
        self.traces.close()

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        if self.is_local and not self.folder.files.exists():
            raise FolderGone("the folder has been removed or moved; put it back, or start the run over with --fresh")
        return self.folder.files.writing()

    @contextlib.contextmanager
    def _writing(self, last_written: str, catch_up: bool = False) -> Iterator[None]:
        with self._locked():
            is_ours = self.holds_this_run()
            # In an object store, a write itself finds out if the index is behind.
            if is_ours and (catch_up or self.is_local or not self.traces.reaches(last_written)):
                self.traces.catch_up()
            if not is_ours or not self.traces.reaches(last_written):
                raise UsageError("it is missing earlier results; restore them, or rerun them with `submit --resume`")
            yield
