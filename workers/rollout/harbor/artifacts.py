"""Takes a Harbor task's artifacts from the agent's box, gives them to a separate verifier, and records them."""

import base64
import os
import posixpath
import stat
from dataclasses import dataclass
from typing import Any

from ....schemas.harbor import MAIN_SERVICE, Artifact, CollectCommand, Step
from ...failures import ArtifactLost
from ...host.process import describe_exit
from ...redaction import tail
from ...runtimes.base import in_bash
from ...supervisor.artifacts import MAX_ARTIFACTS
from ...supervisor.files import LEFT_OUT, Entries
from ...supervisor.trees import MAX_ENTRIES
from .task_box import OPEN_FOLDER, TaskBox

MAX_TRANSFER_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Taken:
    service: str
    parent: str
    """The folder in which the entries' paths start."""
    entries: Entries

    def by_path(self) -> Entries:
        prefix = "" if self.service == MAIN_SERVICE else f"{self.service}:"
        return {prefix + posixpath.join(self.parent, name): entry for name, entry in self.entries.items()}


class Collector:
    """Collects one step's artifacts, of at most `room` bytes together."""

    def __init__(self, box: TaskBox, step: Step, room: int) -> None:
        self._box, self._step, self._room = box, step, room
        self.taken: list[Taken] = []
        self.failed_commands: list[dict[str, str]] = []

    async def collect(self, from_main: bool) -> None:
        """Run the `collect` commands and then read the artifacts, either of the main service or of all others."""
        for command in (it for it in self._step.collect if (it.service == MAIN_SERVICE) == from_main):
            await self._run(command)
        for artifact in (it for it in self._step.artifacts if (it.service == MAIN_SERVICE) == from_main):
            await self._read(artifact)

    async def _run(self, command: CollectCommand) -> None:
        """As in Harbor, a command that fails does not stop the tests, since the agent may have caused that."""
        if command.service == MAIN_SERVICE:
            await self._box.enter(command.user)
            result = await self._box.run(command.command, command.timeout_sec)
        else:
            sidecar = self._box.box.sidecar(command.service)
            result = await sidecar.run(in_bash(command.command), command.timeout_sec, command.user)
        if result.exit_code != 0:
            ending = "timed out" if result.exit_code is None else describe_exit(result.exit_code)
            output = tail(result.stdout + result.stderr, 2000)
            self.failed_commands.append({"command": command.command, "ending": ending, "output": output})

    async def _read(self, artifact: Artifact) -> None:
        box, path = self._box.box, posixpath.normpath("/" + artifact.source.lstrip("/"))
        source = box if artifact.service == MAIN_SERVICE else box.sidecar(artifact.service)
        entries = await source.read_tree(path, artifact.exclude, self._room)
        self._room -= sum(len(data) for _, data in entries.values())
        self.taken.append(Taken(artifact.service, posixpath.dirname(path), entries))


async def hand_over(artifacts: list[Taken], verifier: TaskBox) -> None:
    """Put each artifact at its own path in the verifier's box. A folder replaces the one that is there."""
    for taken in (it for it in artifacts if it.entries):
        if missing := next((path for path, (mode, _) in taken.by_path().items() if mode == LEFT_OUT), None):
            raise ArtifactLost(
                f"the artifact {missing} did not reach the verifier: it is unreadable, or past the limit of 128 MiB "
                f"and {MAX_ENTRIES:,} files; leave it out with the artifact's `exclude`"
            )
        entries, top = _without_escaping_links(taken.entries), next(iter(taken.entries))
        parent = await verifier.box.make_folder(taken.parent)
        if stat.S_ISDIR(taken.entries[top][0]):
            await verifier.empty(posixpath.join(parent, top))
            entries[top] = OPEN_FOLDER
        elif parent != "/":  # As in Harbor, tests that run as any user may write beside an artifact.
            await verifier.box.write_entries(posixpath.dirname(parent), {posixpath.basename(parent): OPEN_FOLDER})
        await verifier.box.write_entries(parent, entries)


def _without_escaping_links(entries: Entries) -> Entries:
    """Drop each symlink that leads out of the artifact. It could make the tests read their own expected answer."""
    links = {name: os.fsdecode(data) for name, (mode, data) in entries.items() if stat.S_ISLNK(mode)}
    return {name: entry for name, entry in entries.items() if name not in links or _stays_inside(name, links)}


def _stays_inside(link: str, links: dict[str, str]) -> bool:
    reached, waiting, followed = [], link.split("/")[::-1], 0
    while waiting:
        if (part := waiting.pop()) == "..":
            reached.pop()
        elif part not in ("", "."):
            reached.append(part)
        if (target := links.get("/".join(reached))) is not None:
            if target.startswith("/") or (followed := followed + 1) > 40:
                return False
            reached.pop()
            waiting += target.split("/")[::-1]
        if not reached:
            return False
    return True


class Recorder:
    """Turns files into the format of `info.artifacts`, until `room` bytes are used."""

    def __init__(self, room: int) -> None:
        self._room, self._count = room, 0

    def record(self, entries: Entries) -> dict[str, Any]:
        records: dict[str, Any] = {}
        for path, (mode, data) in entries.items():
            if stat.S_ISDIR(mode):
                continue
            name, self._count = os.fsencode(path).decode(errors="replace"), self._count + 1
            if self._count > MAX_ARTIFACTS:
                return records | {name: {"skipped": f"this and any later match: over {MAX_ARTIFACTS} files"}}
            records[name] = self._file(mode, data)
        return records

    def _file(self, mode: int, data: bytes) -> dict[str, Any]:
        if stat.S_ISLNK(mode):
            return {"skipped": "not a regular file"}
        if mode == LEFT_OUT or len(data) > self._room:
            return ({"size": len(data)} if data else {}) | {"skipped": "over taskset.artifact_max_bytes"}
        self._room -= len(data)
        try:
            return {"size": len(data), "text": data.decode()}
        except UnicodeDecodeError:
            return {"size": len(data), "base64": base64.b64encode(data).decode()}


def within(entries: Entries, room: int) -> Entries:
    """Return the entries without the content that a Recorder with that much room could never keep."""
    kept: Entries = {}
    for name, (mode, data) in entries.items():
        kept[name] = (mode, data) if len(data) <= room else (LEFT_OUT, b"")
        room -= len(kept[name][1])
    return kept
