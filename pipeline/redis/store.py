"""The connection to Redis: it runs transitions, and waits out outages."""

import asyncio
import contextlib
import copy
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

import msgspec
from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import MasterNotFoundError

from ...configs.errors import UsageError
from .connections import open_pool, public_url
from .scripts import script_of

T = TypeVar("T")
Payloads = Iterable[bytes | memoryview]
log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2
REMIND_SECONDS = 30
FREEING_LEVELS = 3
FULL_SHARE = 0.8
IN_PROCESS = "fakeredis"
# Error codes that are treated as an outage because, like a restart, their causes are temporary: a slow script, a failed
# save, or a replica that is not yet promoted.
_TEMPORARY_ERRORS = ("BUSY", "MISCONF", "READONLY", "MASTERDOWN", "NOREPLICAS", "UNBLOCKED")


class RedisAway(UsageError):
    """Redis is temporarily unavailable: it is unreachable, full, or refusing writes."""


class RedisFull(RedisAway):
    pass


def _is_full(error: Exception) -> bool:
    return isinstance(error, exceptions.OutOfMemoryError) or "OOM command not allowed" in str(error)


def _words(name: str, payloads: Payloads, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Return what follows the script in EVAL. `lua/common.lua` describes it."""
    encoded = msgspec.json.encode({key: value for key, value in arguments.items() if value is not None})
    stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return 0, name, os.environ.get("RQ_KEY_PREFIX", "rq"), stamp, encoded, *payloads


async def _run_script(execute: Callable[..., Awaitable[Any]], words: tuple[Any, ...]) -> Any:
    script = script_of(words[1])
    try:
        return await execute("EVALSHA", script.digest, *words)
    except exceptions.NoScriptError:
        return await execute("EVAL", script.text, *words)


async def _name_the_server(connection: AbstractConnection) -> None:
    """Set up a new connection, and tell the script which server it has reached (`lua/rollbacks.lua`).

    A restart or a failover ends every connection, so no transition runs on the new server before this has.
    """

    async def execute(*words: Any) -> Any:
        await connection.send_command(*words)
        return await connection.read_response()

    await connection.on_connect()
    try:
        info = dict(
            re.findall(r"^(role|run_id|master_replid|cluster_enabled):(\w+)", (await execute("INFO")).decode(), re.M)
        )
        if info.get("role") == "master" and info.get("cluster_enabled") != "1":
            server = f"{info.get('run_id')} {info.get('master_replid')}"
            await _run_script(execute, _words("note_server", (), {"server": server}))
    except exceptions.ResponseError as error:
        # A user who may not run INFO, or may only read, still gets a connection.
        if _is_temporary(error):
            raise


def _is_temporary(error: Exception) -> bool:
    return isinstance(error, exceptions.ReadOnlyError) or any(f"{code} " in str(error) for code in _TEMPORARY_ERRORS)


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
        self._warned_at = self._measured_at = -float("inf")
        self._is_nearly_full = False

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(Redis.from_pool(open_pool(url, _name_the_server)), public_url(url))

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
        """Return whether Redis stays over FULL_SHARE without its streams' tails. The answer may be a second old."""
        if self.label != IN_PROCESS and time.monotonic() - self._measured_at > 1:
            self._measured_at = time.monotonic()
            if is_over := await self.attempt(self._measure):
                await self.transition("free_memory", level=2)
            self._is_nearly_full = is_over and await self.attempt(self._measure)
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

    async def transition(self, name: str, payloads: Payloads = (), /, **arguments: Any) -> Any:
        """Run one transition of `lua/`. Arguments that are None are left out."""
        words = _words(name, payloads, arguments)
        return await self.attempt(lambda: _run_script(self.redis.execute_command, words))

    async def scan_hash(self, key: str) -> AsyncIterator[dict[bytes, bytes]]:
        cursor = 0
        while True:
            reply: Any = await self.attempt(lambda at=cursor: self.redis.hscan(key, at, count=500))
            cursor, page = reply
            yield page
            if not cursor:
                return

    async def attempt(self, command: Callable[[], Awaitable[T] | T]) -> T:
        """Run a command, which must be safe to repeat. In an outage, retry it if `patient`, or raise RedisAway.

        If Redis is full, first free what is already stored, one level of `lua/memory.lua` after another.
        """
        task, level = asyncio.current_task(), 0
        assert task
        while True:
            cancellations = task.cancelling()
            try:
                try:
                    return await command()  # type: ignore[misc]  # redis-py types its replies for both of its clients
                except exceptions.ResponseError as error:
                    if not _is_full(error):
                        raise
                level += 1
                if not (problem := await self._make_room(level)):
                    continue
            except (exceptions.RedisError, OSError) as error:
                problem = RedisAway(self._explain(error))
                # The server may have changed its role, and only a new connection finds that out.
                await self._drop_idle_connections()
            finally:
                # redis-py sends through asyncio.wait_for, which on Python 3.11 can swallow a cancellation.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError
            self.failures += 1
            if not self.patient:
                raise problem
            if time.monotonic() - self._warned_at > REMIND_SECONDS:
                self._warned_at = time.monotonic()
                log.warning("%s. Waiting for it.", problem)
            await asyncio.sleep(RETRY_SECONDS)

    async def _make_room(self, level: int) -> RedisFull | None:
        """Free memory, and return the problem if every level has already been tried."""
        await _run_script(self.redis.execute_command, _words("free_memory", (), {"level": level}))
        if level <= FREEING_LEVELS:
            return None
        waits_for = (await _run_script(self.redis.execute_command, _words("describe_full", (), {}))).decode()
        return RedisFull(f"Redis at {self.label} is full; raise its maxmemory, or wait for {waits_for}")

    async def _drop_idle_connections(self) -> None:
        with contextlib.suppress(exceptions.RedisError, OSError):
            await self.redis.connection_pool.disconnect(inuse_connections=False)

    def _explain(self, error: Exception) -> str:
        """Return a message for an error that means an outage. Raise any other error."""
        if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
            raise UsageError(
                f"Redis at {self.label} denied access ({error}); check the URL's user and password"
            ) from None
        if isinstance(error, MasterNotFoundError):
            return f"No Sentinel at {self.label} names a master; check the name, and sentinel_password in the URL"
        if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ReadOnlyError | OSError):
            return f"Cannot reach Redis at {self.label} ({str(error).rstrip('.')}); check that it is running"
        if _is_temporary(error):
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
