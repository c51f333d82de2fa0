"""An HTTP proxy in the worker, by which a box that has no network reaches the hosts that its task allows."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from ...failures import Unsupported

CONNECT_SECONDS = 30
MAX_REFUSED_HOSTS = 100
_HOP_HEADERS = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def is_listed(host: str, allowed: Sequence[str]) -> bool:
    """An address is matched against addresses and ranges, and a name against names. `*.a.b` does not match `a.b`."""
    try:
        address = _address(host)
    except ValueError:
        return any(host.endswith(it[1:]) if it.startswith("*.") else host == it for it in allowed)
    for entry in allowed:
        with contextlib.suppress(ValueError):
            if address in ipaddress.ip_network(entry):
                return True
    return False


def _address(text: str) -> Address:
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def is_of_the_worker(address: Address) -> bool:
    """Whether only the worker's own host can reach it, like its Redis on loopback or its cloud's metadata service."""
    return address.is_loopback or address.is_link_local or address.is_unspecified


class _Refusal(Exception):
    """The status and the text with which to answer."""


class AllowlistProxy:
    """A `Service`. It takes CONNECT requests, and plain HTTP requests with a whole URL."""

    def __init__(self, may_reach_the_worker: bool) -> None:
        self.refused: dict[str, None] = {}
        """The hosts that were asked for and not allowed, in order."""
        self._may_reach_the_worker = may_reach_the_worker
        self._allowed: Sequence[str] = ()
        self._connections: set[asyncio.Task[None]] = set()

    async def allow(self, hosts: Sequence[str]) -> None:
        """Replace the list, and end the connections that were made under another one."""
        if list(hosts) != list(self._allowed):
            self._allowed = hosts
            await self.close()

    async def close(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def loopback(self) -> str:
        raise Unsupported("an allowlist needs a box with a network of its own; use bwrap, docker or podman")

    async def serve(self, connection: socket.socket) -> None:
        client = await asyncio.open_connection(sock=connection)
        self._connections.add(task := asyncio.create_task(self._serve(client)))
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: client[1].close())

    async def _serve(self, client: Stream) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            try:
                host, port, request = _read_request(await client[0].readuntil(b"\r\n\r\n"))
                server = await self._connect(host, port)
            except _Refusal as refusal:
                status, text = refusal.args
                head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(text.encode()) + 1}\r\n\r\n"
                client[1].write(f"{head}{text}\n".encode())
                return
            if request:
                server[1].write(request)
            else:
                client[1].write(b"HTTP/1.1 200 OK\r\n\r\n")
            copies = [asyncio.create_task(_copy(*ends)) for ends in ((client[0], server[1]), (server[0], client[1]))]
            try:
                await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for copy in copies:
                    copy.cancel()
                server[1].close()

    async def _connect(self, host: str, port: int) -> Stream:
        # The list is checked before the name is looked up, since a lookup alone can carry data out.
        if not is_listed(host, self._allowed):
            raise self._refuse(host, "is not among the task's allowed_hosts")
        problem: object = f"no answer within {CONNECT_SECONDS} s"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS):
                for address in await self._addresses(host, port):
                    try:
                        return await asyncio.open_connection(address, port)
                    except OSError as error:
                        problem = error
        raise _Refusal("502 Bad Gateway", f"cannot reach {host}: {problem}")

    async def _addresses(self, host: str, port: int) -> list[str]:
        try:
            found: list[Any] = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            raise _Refusal("502 Bad Gateway", f"cannot look up {host}: {error}") from None
        addresses = [place[0] for *_, place in found]
        if not self._may_reach_the_worker and any(is_of_the_worker(_address(it)) for it in addresses):
            raise self._refuse(host, 'is on the worker\'s host; to allow that, add "network" to taskset.allow_host')
        return addresses

    def _refuse(self, host: str, reason: str) -> _Refusal:
        if len(self.refused) < MAX_REFUSED_HOSTS:
            self.refused[host[:255]] = None
        return _Refusal("403 Forbidden", f"{host} {reason}")


def _read_request(head: bytes) -> tuple[str, int, bytes]:
    """Return the host, the port, and the request to send there, which is empty for CONNECT."""
    first, *headers = head.split(b"\r\n")[:-2]
    try:
        method, target, version = first.decode("ascii").split(" ")
        url = urlsplit(f"http://{target}" if method == "CONNECT" else target)
        if url.scheme != "http" or not url.hostname:
            raise ValueError
        host, port = url.hostname.rstrip("."), url.port or 80
    except ValueError:
        raise _Refusal("400 Bad Request", "this is a proxy; send CONNECT, or a whole http:// URL") from None
    if method == "CONNECT":
        return host, port, b""
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # The connection serves one request, because the next might be for another host.
    ours = f"{method} {path} {version}\r\nHost: {url.netloc.rpartition('@')[2]}\r\nConnection: close"
    kept = [line for line in headers if line.partition(b":")[0].strip().lower() not in _HOP_HEADERS]
    return host, port, b"\r\n".join([ours.encode(), *kept, b"", b""])


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(2**16):
            target.write(data)
            await target.drain()
