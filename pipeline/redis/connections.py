"""Turns a Redis URL into a pool of connections: to one server, or to whichever server Sentinel names."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

from ...configs.errors import UsageError

SOCKET_SECONDS = 10
SENTINEL_SECONDS = 1
SENTINEL_PORT = 26379

OnConnect = Callable[[AbstractConnection], Awaitable[None]]


def public_url(url: str) -> str:
    """Return the URL without its password, which may be before the host or in the query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # pyright: ignore[reportIncompatibleMethodOverride]
    """It asks for the master each second, because a replaced master goes on taking writes until Sentinel reaches it."""

    _asked_at = 0.0

    async def get_connection(self, *args: Any, **options: Any) -> Any:
        if self.master_address and time.monotonic() - self._asked_at > SENTINEL_SECONDS:
            self._asked_at = time.monotonic()
            with contextlib.suppress(exceptions.RedisError):
                await self.get_master_address()
        return await super().get_connection(*args, **options)

    async def aclose(self) -> None:
        await super().aclose()
        await self.sentinel_manager.aclose()


def open_pool(url: str, on_connect: OnConnect) -> BlockingConnectionPool:
    """It does not connect yet. Raises UsageError for a malformed URL."""
    ours = {"protocol": 2, "decode_responses": False, "max_connections": 32, "timeout": None}
    ours |= {"redis_connect_func": on_connect}
    try:
        parts = urlsplit(url)
        # With an unescaped '/', '?' or '#', part of a password would be parsed as the address and shown in messages.
        if "@" in parts.query.partition("=")[0] or (parts.scheme != "unix" and "@" in parts.path + parts.fragment):
            raise ValueError
        if parts.scheme.endswith("+sentinel"):
            pool = _sentinel_pool(url, ours)
        else:
            options: dict[str, Any] = {"socket_timeout": SOCKET_SECONDS, **parse_url(url)}
            pool = BlockingConnectionPool(**options | ours)
        pool.make_connection()
        return pool
    except (ValueError, TypeError, exceptions.RedisError):
        raise UsageError(
            "the Redis URL is not valid; use redis://[:PASSWORD@]HOST:PORT/DB, rediss://..., unix:///PATH or "
            "redis+sentinel://[:PASSWORD@]HOST:PORT,HOST:PORT/NAME[/DB], and percent-encode the password"
        ) from None


def _sentinel_pool(url: str, ours: dict[str, Any]) -> _SentinelPool:
    parts = urlsplit(url)
    user, at, hosts = parts.netloc.rpartition("@")
    name, _, database = parts.path.removeprefix("/").partition("/")
    addresses = [
        (it.hostname or "", it.port or SENTINEL_PORT)
        for it in map(urlsplit, f"//{hosts}".replace(",", ",//").split(","))
    ]
    if not name or not all(host for host, _ in addresses):
        raise ValueError
    plain = f"{parts.scheme.removesuffix('+sentinel')}://{user}{at}master/{int(database or 0)}?{parts.query}"
    options: dict[str, Any] = {"socket_timeout": SOCKET_SECONDS, **parse_url(plain)}
    del options["host"]
    options["ssl"] = options.pop("connection_class", None) is not None
    asking = {key: value for key, value in options.items() if key.startswith("ssl")}
    asking |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    asking |= {"socket_timeout": SENTINEL_SECONDS, "socket_connect_timeout": SENTINEL_SECONDS, "protocol": 2}
    return _SentinelPool(unquote(name), Sentinel(addresses, sentinel_kwargs=asking), **options | ours)
