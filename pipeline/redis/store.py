"""The connection to Redis: it runs transitions, and waits out outages."""

import asyncio
import contextlib
import copy
import hashlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import msgspec
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url

from ...configs.errors import UsageError

T = TypeVar("T")
log = logging.getLogger(__name__)

# The files of `lua/`, in the order in which they are joined. Each may use what the earlier ones define.
_PARTS = (
    "common", "streams", "rq", "endpoints", "accounts", "pauses", "calls", "admission", "groups", "staleness",
    "sessions", "fleet", "scoring", "storing", "feeds", "boxes", "runs",
)  # fmt: skip
SCRIPT = "\n".join((Path(__file__).parent / "lua" / f"{part}.lua").read_text() for part in _PARTS)

RETRY_SECONDS = 0.2
REMIND_SECONDS = 30
SOCKET_SECONDS = 10
FULL_SHARE = 0.8
IN_PROCESS = "fakeredis"
# Error codes that are treated as an outage because, like a restart, their causes are temporary: a slow script, a failed
# save, or a replica that is not yet promoted.
_TEMPORARY_ERRORS = ("BUSY", "MISCONF", "READONLY", "MASTERDOWN", "NOREPLICAS")


class RedisAway(UsageError):
    """Redis is temporarily unavailable: it is unreachable, full, or refusing writes."""


def public_url(url: str) -> str:
    """Return the URL without its password, which may be before the host or in the query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def as_text(number: object) -> str | None:
    """Prepare a user's number for a transition. Lua would round a large one."""
    return None if number is None else str(number)


class Store:
    """A Redis client. In an outage it raises RedisAway or, if `patient` is set, retries until the outage ends."""

    def __init__(self, redis: Redis, label: str) -> None:
        self.redis = redis
        self.label = label
        self.patient = False
        self.failures = 0
        self._sha = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
        self._rq_prefix = os.environ.get("RQ_KEY_PREFIX", "rq")
        self._warned_at = self._measured_at = -float("inf")
        self._is_nearly_full = False

    @classmethod
    def from_url(cls, url: str) -> Self:
        try:
            parts = urlsplit(url)
            # With an unescaped '/', '?' or '#', part of a password would be parsed as the address and shown in
            # messages.
            if "@" in parts.query.partition("=")[0] or (parts.scheme != "unix" and "@" in parts.path + parts.fragment):
                raise ValueError
            options: dict[str, Any] = {"socket_timeout": SOCKET_SECONDS, **parse_url(url)}
            options |= {"protocol": 2, "decode_responses": False, "max_connections": 32, "timeout": None}
            pool = BlockingConnectionPool(**options)
            pool.make_connection()
        except (ValueError, TypeError, exceptions.RedisError):
            raise UsageError(
                "the Redis URL is not valid; use redis://[:PASSWORD@]HOST:PORT/DB, rediss://... or unix:///PATH, "
                "and percent-encode the password"
            ) from None
        return cls(Redis.from_pool(pool), public_url(url))

    @classmethod
    def in_process(cls) -> Self:
        import fakeredis

        return cls(fakeredis.FakeAsyncRedis(server=fakeredis.FakeServer(), protocol=2), IN_PROCESS)

    def with_patience(self) -> Self:
        """Return a store that shares these connections, but retries during an outage instead of raising."""
        store = copy.copy(self)
        store.patient = True
        return store

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.redis.aclose()

    async def check_server(self) -> None:
        """Raise UsageError if the server is a Cluster or too old, and warn if it may evict keys."""
        if not (info := await self.attempt(self._info)):
            log.warning("Redis does not let this user run INFO, so its version and memory go unchecked; allow +info")
            return
        if info.get("cluster_enabled"):
            raise UsageError(f"{self.label} is a Redis Cluster, which is not supported; use a standalone server")
        version = str(info["redis_version"])
        if tuple(map(int, version.split(".")[:2])) < (6, 2):
            raise UsageError(f"{self.label} is Redis {version}; use 6.2 or later, or Valkey")
        # Even the volatile-* policies are unsafe. They evict keys that have an expiry, which include the keys of
        # finished runs and a sink's hold on a run.
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            log.warning("Redis may evict our keys and lose work (maxmemory-policy %s); set it to noeviction", policy)

    async def require_room(self) -> None:
        """Treat a nearly full Redis as an outage. Call this before adding tasks.

        Queued tasks must leave memory for running and scoring them, because that is the only way to free it.
        """

        async def check() -> None:
            if await self._measure():
                raise exceptions.OutOfMemoryError

        if self.label != IN_PROCESS:
            await self.attempt(check)

    async def is_nearly_full(self) -> bool:
        """Return whether Redis uses over FULL_SHARE of its memory. The answer may be a second old."""
        if self.label != IN_PROCESS and time.monotonic() - self._measured_at > 1:
            self._is_nearly_full, self._measured_at = await self.attempt(self._measure), time.monotonic()
        return self._is_nearly_full

    async def _measure(self) -> bool:
        memory = await self._info("memory")
        return bool(memory and memory["used_memory"] > FULL_SHARE * memory["maxmemory"] > 0)

    async def _info(self, *sections: str) -> dict[str, Any] | None:
        """Return the answer to INFO, or None if it is forbidden, as by the common ACL `+@all -@dangerous`."""
        try:
            return await self.redis.info(*sections)
        except exceptions.NoPermissionError:
            return None

    async def transition(self, name: str, payloads: Iterable[bytes] = (), /, **arguments: Any) -> Any:
        """Run one transition of `lua/`. Arguments that are None are left out."""
        encoded = msgspec.json.encode({key: value for key, value in arguments.items() if value is not None})
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        words = (0, name, self._rq_prefix, stamp, encoded, *payloads)

        async def run() -> Any:
            try:
                return await self.redis.execute_command("EVALSHA", self._sha, *words)
            except exceptions.NoScriptError:
                return await self.redis.execute_command("EVAL", SCRIPT, *words)

        return await self.attempt(run)

    async def scan_hash(self, key: str) -> AsyncIterator[dict[bytes, bytes]]:
        cursor = 0
        while True:
            reply: Any = await self.attempt(lambda at=cursor: self.redis.hscan(key, at, count=500))
            cursor, page = reply
            yield page
            if not cursor:
                return

    async def attempt(self, command: Callable[[], Awaitable[T] | T]) -> T:
        """Run a command, which must be safe to repeat. In an outage, retry it if `patient`, or raise RedisAway."""
        task = asyncio.current_task()
        assert task
        while True:
            cancellations = task.cancelling()
            try:
                return await command()  # type: ignore[misc]  # redis-py types its replies for both of its clients
            except (exceptions.RedisError, OSError) as error:
                problem = self._explain(error)
            finally:
                # redis-py sends through asyncio.wait_for, which on Python 3.11 can swallow a cancellation.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError
            self.failures += 1
            if not self.patient:
                raise RedisAway(problem)
            if time.monotonic() - self._warned_at > REMIND_SECONDS:
                self._warned_at = time.monotonic()
                log.warning("%s. Waiting for it.", problem)
            await asyncio.sleep(RETRY_SECONDS)

    def _explain(self, error: Exception) -> str:
        """Return a message for an error that means an outage. Raise any other error."""
        if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
            raise UsageError(
                f"Redis at {self.label} denied access ({error}); check the URL's user and password"
            ) from None
        if isinstance(error, exceptions.OutOfMemoryError) or "OOM command not allowed" in str(error):
            return f"Redis at {self.label} is full; raise its maxmemory"
        if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ReadOnlyError | OSError):
            return f"Cannot reach Redis at {self.label} ({str(error).rstrip('.')}); check that it is running"
        if any(f"{code} " in str(error) for code in _TEMPORARY_ERRORS):
            return f"Redis at {self.label} is refusing writes ({error})"
        raise error


def open_store(url: str | None) -> Store:
    if not (url := url or os.environ.get("REDIS_URL")):
        raise UsageError("this needs a Redis: pass --redis URL (redis= in Python) or set REDIS_URL, as in redis://HOST")
    return Store.from_url(url)


@contextlib.asynccontextmanager
async def connect(url: str | None) -> AsyncIterator[Store]:
    """Open a store, check that its server is reachable and supported, and close the store on exit."""
    async with open_store(url) as store:
        await store.check_server()
        yield store
