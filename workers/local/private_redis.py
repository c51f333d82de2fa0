"""A private Redis server for one `run`.

It listens on a Unix socket in a folder that only this user can enter, and stops when the run ends.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
from collections.abc import AsyncIterator
from urllib.parse import quote

from ...configs.errors import UsageError
from ..host.cleanup import cleanup
from ..host.process import Process, Tail, describe_exit, uninterrupted
from .private_link import SOCKET

START_SECONDS = 20
MAX_SOCKET_PATH_BYTES = 100

_numbers = itertools.count(1)


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


@contextlib.asynccontextmanager
async def private_redis(server: str) -> AsyncIterator[tuple[str, str]]:
    """Start the server, yield its URL and its socket's path, and stop it afterwards."""
    socket = cleanup().scratch / SOCKET.format(next(_numbers))
    if len(os.fsencode(socket)) > MAX_SOCKET_PATH_BYTES:
        raise UsageError(f"{socket} is too long a path for a socket; set TMPDIR to a shorter one, or pass --redis")
    argv = [server, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "700", "--save", ""]
    output = Tail(2000)
    process = await Process.spawn(argv, {"PATH": os.environ["PATH"]}, str(socket.parent), output, output)
    try:
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        while not await _accepts(str(socket)):
            if process.exited.done() or asyncio.get_running_loop().time() > deadline:
                raise UsageError(f"{server} did not start; fix it, or pass --redis URL. Its output:\n{output}")
            await asyncio.sleep(0.01)
        # Clients wait for Redis to come back, but nothing restarts this server. So if it exits, cancel the caller's
        # block by making this timeout expire.
        async with asyncio.timeout(None) as until_exit:

            def on_exit(_: object) -> None:
                until_exit.reschedule(0)

            process.exited.add_done_callback(on_exit)
            try:
                yield f"unix://{quote(str(socket))}", str(socket)
            finally:
                process.exited.remove_done_callback(on_exit)
    except TimeoutError:
        if not process.exited.done():
            raise
        problem = describe_exit(process.exited.result())
        raise UsageError(f"the run's own Redis {problem}; run the same command, without --fresh, to resume") from None
    finally:
        await uninterrupted(process.close())
        socket.unlink(missing_ok=True)


async def _accepts(socket: str) -> bool:
    try:
        _, writer = await asyncio.open_unix_connection(socket)
    except OSError:
        return False
    writer.close()
    return True
