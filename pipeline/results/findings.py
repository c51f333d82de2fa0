"""Stores what a scan's model said of each rollout, in the folder `scans/NAME/` of the run.

`scan.json` says what was asked. An object store cannot append, so each batch of findings is a numbered file in
`batches/`, and the batches are merged into `findings.jsonl` when the scan ends.
"""

import contextlib
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from ...configs.errors import UsageError, suggest
from ...schemas.encoding import encode
from .folder import RunFolder
from .lines import Outline

SCAN_FORMAT = 1
SCANS, SCAN, FINDINGS, BATCHES = "scans", "scan.json", "findings.jsonl", "batches"
SCAN_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")

StoredT = TypeVar("StoredT")


class CitedStep(msgspec.Struct, frozen=True):
    seat: str
    step: int | None
    """The index of the node, or None for text outside the nodes, such as the verify output."""
    anchor: str
    """The id of its element on the rollout's page."""

    @property
    def label(self) -> str:
        place = self.anchor.removeprefix(f"{self.seat}-")
        return f"{self.seat} {place}" if self.step is None else f"{self.seat} step {self.step}"


class Finding(msgspec.Struct, kw_only=True):
    """A model's answer about one rollout. It counts only for the result that has its `revision`."""

    rollout: str
    revision: int
    flagged: bool | None
    """None if the scan failed on this rollout. `error` then says why."""
    explanation: str = ""
    steps: list[CitedStep] = []
    model: str
    model_labelled: bool = True
    error: str | None = None
    parts: int = 1
    """The number of parts in which the model read the transcript."""
    scan_uid: str = ""


class Scan(msgspec.Struct, kw_only=True):
    """The content of `scan.json`."""

    format: int = SCAN_FORMAT
    uid: str
    """It is random, and each finding has it, so that the answers of two scans of one name never mix."""
    run_uid: str
    question: str
    model: str
    sampling: dict[str, object] = {}


class ScanFolder:
    def __init__(self, folder: RunFolder, name: str) -> None:
        if not SCAN_NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot be a scan's name; use up to 100 letters, digits, _ and -")
        self.name, self._run, self._prefix = name, folder.files, f"{SCANS}/{name}"
        self.path = (folder.files / self._prefix / FINDINGS).location
        self._last_batch: int | None = None

    def find_scan(self) -> Scan | None:
        if (data := self._read(f"{self._prefix}/{SCAN}")) is None:
            return None
        if (scan := self._decode(data, Scan, f"{self._prefix}/{SCAN}")).format > SCAN_FORMAT:
            raise UsageError(f"{self._run}/{self._prefix} was written by a newer version; upgrade rollstream")
        return scan

    def read(self, scan: Scan) -> dict[str, Finding]:
        """Return each rollout's latest finding. This is safe while the scan runs."""
        findings: dict[str, Finding] = {}
        # The merged file is read last, so that it has whatever batch was deleted meanwhile.
        for name in [*self._batches(), f"{self._prefix}/{FINDINGS}"]:
            for line in filter(bytes.strip, (self._read(name) or b"").split(b"\n")):
                finding = self._decode(line, Finding, name)
                earlier = findings.get(finding.rollout)
                is_newer = not name.endswith(FINDINGS)
                if finding.scan_uid == scan.uid and (not earlier or _replaces(finding, earlier, is_newer)):
                    findings[finding.rollout] = finding
        return findings

    def version(self) -> Hashable:
        files = [self._run.find(f"{self._prefix}/{name}") for name in (SCAN, FINDINGS)]
        return self.name, *((file, file.modified) for file in files if file), *self._batches()

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keep out any other scan of this name. Call the methods that write within it."""
        return self._run.lock(f"scan-{self.name}")

    def start(self, scan: Scan) -> None:
        """Put a new scan in the place of any earlier one of this name."""
        self._write(SCAN, [msgspec.json.format(encode(msgspec.to_builtins(scan))) + b"\n"])
        self._write(FINDINGS, [])
        self._run.delete(self._batches())

    def add(self, findings: Sequence[Finding]) -> None:
        if self._last_batch is None:
            stems = (name.rpartition("/")[2].removesuffix(".jsonl") for name in self._batches())
            self._last_batch = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        self._last_batch += 1
        self._run.create(f"{self._prefix}/{BATCHES}/{self._last_batch:09}.jsonl", b"".join(_lines(findings)))

    def merge(self, scan: Scan) -> None:
        """Leave each rollout's latest finding in `findings.jsonl`."""
        batches, findings = self._batches(), self.read(scan)
        self._write(FINDINGS, _lines(findings.values()))
        self._run.delete(batches)

    def _batches(self) -> list[str]:
        return [file.name for file in self._run.files_in(f"{self._prefix}/{BATCHES}")]

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._run.read(name)

    def _write(self, name: str, pieces: Iterable[bytes]) -> None:
        self._run.write(f"{self._prefix}/{name}", pieces, self._run.find(f"{self._prefix}/{name}"))

    def _decode(self, data: bytes, shape: type[StoredT], name: str) -> StoredT:
        try:
            return msgspec.json.decode(data, type=shape)
        except (ValueError, RecursionError) as error:
            remedy = f"restore it, or delete {self._run}/{self._prefix} and scan again"
            raise UsageError(f"{self._run}/{name} is damaged ({error}); {remedy}") from None


def _replaces(finding: Finding, earlier: Finding, is_newer: bool) -> bool:
    ranks = [(it.revision, it.flagged is not None) for it in (finding, earlier)]
    return ranks[0] > ranks[1] or (is_newer and ranks[0] == ranks[1])


def _lines(findings: Iterable[Finding]) -> Iterator[bytes]:
    return (encode(msgspec.to_builtins(finding)) + b"\n" for finding in findings)


def _scan_folders(folder: RunFolder) -> list[ScanFolder]:
    scans = folder.files / SCANS
    return [ScanFolder(folder, name) for name in sorted(scans.folders_with([SCAN], 1)) if SCAN_NAME.fullmatch(name)]


def read_findings(folder: RunFolder, uid: str) -> dict[str, dict[str, Finding]]:
    """Return the findings by the scan's name and the rollout's id. Raises UsageError if a file is damaged."""
    scans = ((stored, stored.find_scan()) for stored in _scan_folders(folder))
    return {stored.name: stored.read(scan) for stored, scan in scans if scan and scan.run_uid == uid}


def findings_version(folder: RunFolder) -> Hashable:
    """Return a value that changes when any scan's findings do. No finding is read for it."""
    return tuple(stored.version() for stored in _scan_folders(folder))


def unanswered_note(name: str, failed: int, unread: int) -> str:
    """Return the caution that goes with a list of what a scan flagged, or "" if it answered for every result."""
    if not (count := failed + unread):
        return ""
    rollouts = "1 rollout" if count == 1 else f"{count:,} rollouts"
    return (
        f"The scan {name} has no answer for {rollouts}: it failed on {failed:,} and has not read {unread:,}. "
        "What it would flag there is missing here; run the scan again."
    )


class Flagged(NamedTuple):
    results: set[tuple[str, int]]
    """The id and the revision of each."""
    note: str
    """See `unanswered_note`."""


def flagged_results(folder: RunFolder, uid: str, name: str) -> Flagged:
    """Return the current results that the scan flagged. Raises UsageError for an unknown name."""
    findings = read_findings(folder, uid)
    if name not in findings:
        remedy = suggest(name, findings) if findings else "make one with `rollstream scan`"
        raise UsageError(f"{folder.path} has no scan {name!r}; {remedy}")
    answers = {(finding.rollout, finding.revision): finding.flagged for finding in findings[name].values()}
    current = {(outline.rollout.id, outline.revision) for outline, _ in folder.read_traces(uid, Outline)}
    read = current & answers.keys()
    note = unanswered_note(name, sum(answers[it] is None for it in read), len(current) - len(read))
    return Flagged({it for it in read if answers[it]}, note)
