"""What the tests can do with any of the three."""

import asyncio
import contextlib
import shutil
import socket
import tempfile
import threading
from pathlib import Path

from ..images import BASE

IMAGE = f"{BASE}:1"
"""It has busybox and a user, and no C library, Python or Node.js."""


class Cloud:
    """It runs on an event loop of its own. Clients reach it through `wire`.

    `env` points an SDK at it, with a fresh HOME and a dummy key, and `wrong_key` then changes the key.
    """

    env: dict
    wrong_key: dict
    key: str

    def __enter__(self):
        self.name = type(self).__name__.lower()
        self.runtime = {"type": self.name, "image": IMAGE}
        with contextlib.ExitStack() as self.stack:
            # It is outside the tests' scratch folder, so that the check for leaks does not count the daemons.
            self.folder = Path(tempfile.mkdtemp(prefix=f"{self.name}-", dir="/tmp"))
            self.stack.callback(shutil.rmtree, self.folder)
            (self.folder / "home").mkdir()
            self._loop = self.stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
            (thread := threading.Thread(target=self._loop.run_forever, daemon=True)).start()
            self.stack.callback(thread.join)
            self.stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self.stack.callback(lambda: self.call(_end_tasks()))
            self.start()
            self.env["HOME"] = str(self.folder / "home")
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def open_wire(self, port, new_socket=socket.socket):
        self.wire = Wire(self._loop, port, new_socket)
        self.call(self.wire.open())
        self.stack.callback(self._loop.call_soon_threadsafe, self.wire.server.close)

    def start(self):
        raise NotImplementedError

    def check(self):
        """Fail if a program of the provider's has crashed, since a test would then wait until its timeout."""

    def boxes(self):
        """The ids of the boxes that cost money."""
        raise NotImplementedError

    def destroy(self, box):
        """End a box as the loss of its machine would."""
        raise NotImplementedError

    def set_quota(self, boxes):
        raise NotImplementedError

    def reset(self):
        self.wire.delay, self.wire.is_down = 0, False
        self.set_quota(None)
        for box in self.boxes():
            self.destroy(box)


async def _end_tasks():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Wire:
    """A TCP proxy that can delay each direction by `delay` seconds, cut its connections, and refuse new ones."""

    def __init__(self, loop, port, new_socket):
        self._loop, self._target, self._new_socket = loop, port, new_socket
        self.delay, self.is_down, self.uploaded = 0, False, 0
        self._writers = set()

    async def open(self):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", backlog=1024)
        self.port = self.server.sockets[0].getsockname()[1]

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [writer.transport.abort() for writer in self._writers])

    async def _serve(self, reader, writer):
        writers = {writer}
        try:
            with contextlib.suppress(OSError):
                if not self.is_down:
                    (onward := self._new_socket()).setblocking(False)
                    onward.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    await self._loop.sock_connect(onward, ("127.0.0.1", self._target))
                    from_server, to_server = await asyncio.open_connection(sock=onward)
                    writers.add(to_server)
                    self._writers |= writers
                    await asyncio.gather(self._copy(reader, to_server, True), self._copy(from_server, writer, False))
        finally:
            self._writers -= writers
            for each in writers:
                each.close()

    async def _copy(self, reader, writer, is_upload):
        def deliver(data):
            if not writer.is_closing():
                writer.write(data) if data else writer.close()

        due, data = 0, True
        while data:
            data = b""
            with contextlib.suppress(OSError):
                await writer.drain()
                data = await reader.read(2**18)
            self.uploaded += len(data) * is_upload
            if self.delay or due > self._loop.time() - 0.1:
                # Timers that are due at the same instant may run in any order.
                due = max(due + 1e-6, self._loop.time() + self.delay)
                self._loop.call_at(due, deliver, data)
            else:
                deliver(data)
        await asyncio.sleep(self.delay + 0.01)
