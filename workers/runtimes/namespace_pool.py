"""Reuses clean PID namespaces between boxes, since creating one costs a tenth of a light rollout's CPU time."""

import asyncio
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ..host.process import uninterrupted
from .namespace import Namespace

MAX_SPARES = 32


class NamespacePool:
    """Keeps spare namespaces only while another is in use, so that an idle worker has no leftover processes."""

    def __init__(self) -> None:
        self._spares: list[Namespace] = []
        self._in_use: set[Namespace] = set()

    async def take(self, command: Sequence[str]) -> Namespace:
        while self._spares and not self._spares[-1].is_recent():
            await self._spares.pop().close()
        namespace = self._spares.pop() if self._spares else await Namespace.create(command)
        self._in_use.add(namespace)
        return namespace

    async def give_back(self, namespace: Namespace, all_exited: bool) -> None:
        """Keep the namespace as a spare if it is clean, or else close it. Either way, no program is left running."""
        self._in_use.discard(namespace)
        is_wanted = self._in_use and len(self._spares) < MAX_SPARES
        if is_wanted and all_exited and namespace.is_recent() and namespace.is_clean():
            self._spares.append(namespace)
            return
        ending = [namespace]
        if not self._in_use:
            ending, self._spares = [namespace, *self._spares], []
        await uninterrupted(asyncio.gather(*(each.close() for each in ending)))


_POOLS: WeakKeyDictionary[asyncio.AbstractEventLoop, NamespacePool] = WeakKeyDictionary()


def namespace_pool() -> NamespacePool:
    return _POOLS.setdefault(asyncio.get_running_loop(), NamespacePool())
