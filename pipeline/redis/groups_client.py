"""One program's client for a fed run. `lua/groups.lua` describes each transition."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...schemas.encoding import encode
from ...schemas.job import stored_group
from ...schemas.task import Task
from .keys import replies_key
from .store import Store, as_text

READ_REPLIES = 32


class Submitted(NamedTuple):
    """A group as it is sent to Redis."""

    group: str
    stored: str
    """Its id in the run."""
    rewinds: int
    body: bytes
    notes: dict[str, str]
    policy_version: str | None


class Look(NamedTuple):
    epoch: str
    control: str
    """The run's pause, policy version and rewinds, to pass to `restore`."""
    stored: set[int]
    """The places of the stored groups, among those that were asked about."""
    last_result: tuple[int, ...]
    first_needed: tuple[int, ...]
    """The id in the traces stream from which a reader still needs it. Empty if none does."""


class GroupsClient:
    def __init__(self, store: Store, run: str, uid: str, client_id: str) -> None:
        self.id, self._store, self._run, self._uid = client_id, store, run, uid
        self._rewinds = 0

    def stored_id(self, group: str) -> str:
        return stored_group(group, self._rewinds)

    def describe(self, group: str, task: Task, notes: Mapping[str, int | str | None]) -> Submitted:
        """`lua/common.lua` lists a group's notes."""
        body = encode(task.model_copy(update={"rewinds": self._rewinds or None}).model_dump())
        given = {name: str(it) for name, it in notes.items() if it}
        return Submitted(group, self.stored_id(group), self._rewinds, body, given, as_text(task.policy_version))

    async def add_group(self, it: Submitted, epoch: str | None) -> str:
        """Add a group, unless the run already has it. Returns "added", "known", or the reason why it was refused.

        It is "rewound" if the group must be described anew, and "rolled" if the run is lost or `epoch` is over.
        """
        await self._store.require_room()
        fields = {"group": it.stored, "rewinds": it.rewinds, "notes": it.notes, "policy_version": it.policy_version}
        outcome = await self._transition("add_group", [it.body], epoch=epoch, **fields)
        if not isinstance(outcome, int):
            return outcome.decode()
        self._rewinds = outcome
        return "rewound"

    async def look(self, groups: Sequence[str]) -> Look | None:
        """Returns None if Redis does not have the run."""
        if not (reply := await self._transition("look_as_client", groups=groups)):
            return None
        epoch, control, stored, *ids = reply
        last, needed = (tuple(map(int, it.split(b"-"))) if it else () for it in ids)
        return Look(epoch.decode(), control.decode(), set(stored), last, needed)

    async def restore(self, control: str) -> None:
        await self._transition("restore_control", control=control)

    async def cancel_group(self, group: str) -> None:
        await self._transition("cancel_group", group=group)

    async def rewind(self, policy_version: int) -> None:
        await self._transition("rewind", policy_version=as_text(policy_version), request=secrets.token_hex(8))

    async def replies(self, milliseconds: int) -> dict[str, bytes]:
        """Wait for results that this client awaits, and return the lines of each by the id of its entry."""
        streams: Any = {replies_key(self._run, self.id): "0"}
        found: Any = await self._store.attempt(
            lambda: self._store.redis.xread(streams, count=READ_REPLIES, block=milliseconds)
        )
        return {entry_id.decode(): fields[b"traces"] for entry_id, fields in (found[0][1] if found else ())}

    async def renew(self, read: Sequence[str]) -> tuple[str, bool]:
        """Renew the lease and delete the replies that were `read`.

        Returns why no more replies will come, or "", and whether the sink or a feed is too far behind.
        """
        reason, is_behind = await self._transition("renew_client", read=read)
        return reason.decode(), bool(is_behind)

    async def leave(self, has_failed: bool) -> None:
        await self._transition("leave_run", has_failed=has_failed)

    async def close(self) -> None:
        await self._transition("close_run")

    async def _transition(self, name: str, payloads: Sequence[bytes] = (), /, **arguments: Any) -> Any:
        return await self._store.transition(name, payloads, run=self._run, uid=self._uid, client=self.id, **arguments)
