"""One program's client for a fed run. `lua/groups.lua` describes each transition."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ...schemas.encoding import encode
from ...schemas.job import stored_group
from ...schemas.task import Task
from .keys import replies_key
from .store import Store, as_text

READ_REPLIES = 32


class GroupsClient:
    def __init__(self, store: Store, run: str, uid: str, client_id: str) -> None:
        self.id, self._store, self._run, self._uid = client_id, store, run, uid
        self._rewinds = 0

    async def add_group(self, group: str, task: Task, notes: Mapping[str, int | str | None]) -> str | None:
        """Add a group, unless the run already has it. Returns None, or the reason why it was refused.

        `lua/common.lua` lists a group's notes.
        """
        await self._store.require_room()
        arguments = {
            "notes": {name: str(it) for name, it in notes.items() if it},
            "policy_version": as_text(task.policy_version),
        }
        while True:
            body = encode(task.model_copy(update={"rewinds": self._rewinds or None}).model_dump())
            stored = stored_group(group, self._rewinds)
            outcome = await self._transition("add_group", [body], group=stored, rewinds=self._rewinds, **arguments)
            if not isinstance(outcome, int):
                return None if outcome in (b"added", b"known") else outcome.decode()
            self._rewinds = outcome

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
