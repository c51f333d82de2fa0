"""The agent's connection to its ACP client, over stdin and stdout.

All waiting for input goes through this module, which also watches stdin. So a cancel is seen at once, without threads.
"""

import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any


class Cancelled(Exception):
    """The client cancelled the turn, or closed our stdin."""


class Client:
    def __init__(self) -> None:
        self._unread = b""
        self._requests: list[dict[str, Any]] = []
        self._responses: dict[Any, dict[str, Any]] = {}
        self._cancelled = self._gone = False

    def send(self, **message: Any) -> None:
        sys.stdout.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
        sys.stdout.flush()

    def requests(self) -> Iterator[dict[str, Any]]:
        while self._requests or not self._gone:
            if self._requests:
                yield self._requests.pop(0)
            else:
                self._read()

    def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Send a request to the client and return its result, or an empty dict for an error. Raises Cancelled."""
        self.send(id=(request_id := os.urandom(8).hex()), method=method, params=params)
        while not (self._cancelled or self._gone):
            if request_id in self._responses:
                return self._responses.pop(request_id).get("result") or {}
            self._read()
        raise Cancelled

    def lines(self, descriptor: int, read: Callable[[int], bytes], timeout: float | None) -> Iterator[bytes]:
        """Yield the descriptor's lines until it ends. Raises Cancelled, or TimeoutError if no data comes in time."""
        partial = b""
        while self.wait_for(descriptor, timeout):
            if not (data := read(2**16)):
                yield partial
                return
            *lines, partial = (partial + data).split(b"\n")
            yield from lines
        raise TimeoutError(f"no answer within {timeout:g} seconds")

    def sleep(self, seconds: float) -> None:
        """Raises Cancelled."""
        self.wait_for(0, seconds)

    def wait_for(self, descriptor: int, timeout: float | None = None) -> bool:
        """Wait until the descriptor is readable, and return False if the timeout passed first. Raises Cancelled."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (self._cancelled or self._gone):
            remaining = None if deadline is None else max(0, deadline - time.monotonic())
            ready = select.select([0, descriptor], [], [], remaining)[0]
            if 0 not in ready:
                return bool(ready)
            self._read()
        raise Cancelled

    def _read(self) -> None:
        data = os.read(0, 2**20)
        self._gone = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        for message in (json.loads(line) for line in lines if line.strip()):
            if message.get("method") in ("session/prompt", "session/cancel"):
                self._cancelled = message["method"] == "session/cancel"
            if "method" in message and "id" in message:
                self._requests.append(message)
            elif "id" in message:
                self._responses[message["id"]] = message
