"""JSON-RPC over an agent's pipes.

The ACP SDK is not used, because it drops unknown updates, lets `_meta` overwrite real arguments, and hides the order of
a response among the updates. A trace must be exact in all three, so this module reads each message in wire order.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...schemas.encoding import decode, encode
from ..failures import AgentCrashed, Failure, LimitExceeded, ProtocolError
from ..host.process import LiveProcess, describe_exit
from ..memory import current_share
from ..redaction import head
from ..runtimes.base import Runtime
from .protocol_check import current_check
from .transcript import Transcript

MAX_LINE_BYTES = 16 * 2**20
MAX_UNREAD_BYTES = 64 * 2**20
EXIT_AFTER_EOF_SECONDS = 1
METHOD_NOT_FOUND = -32601

Handler = Callable[[dict[str, Any]], Any]


class _Request(NamedTuple):
    method: str
    response: "asyncio.Future[dict[str, Any]]"
    on_result: Callable[[Any], None]


class Connection:
    process: LiveProcess

    def __init__(self, transcript: Transcript, handlers: Mapping[str, Handler], on_meta: Callable[[Any], None]) -> None:
        """Set the callbacks for the agent's messages.

        `handlers` maps a method to a function that takes its params and returns its result. `on_meta` is called with
        the params or the result of every message.
        """
        self._transcript = transcript
        self._handlers = handlers
        self._on_meta = on_meta
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pending: dict[int, _Request] = {}
        self._check = current_check.get()
        self._partial, self._share = bytearray(), current_share.get()
        self.broken: asyncio.Future[Failure] = self._loop.create_future()
        """Resolves to the Failure that ended the connection. Nothing is read from the agent after that."""

    async def open(self, box: Runtime, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.process = await box.open_process(argv, env, self._receive, self._transcript.stderr)
        self.process.exited.add_done_callback(self._on_exit)
        self.process.stdout_closed.add_done_callback(self._on_stdout_closed)

    def send_request(
        self, method: str, params: dict[str, Any], on_result: Callable[[Any], None] = lambda _: None
    ) -> "asyncio.Future[dict[str, Any]]":
        """Send a request, and return a future of the whole response, to pass to `result`.

        `on_result` is called with the response's result before the next message is handled.
        """
        request_id, response = next(self._ids), self._loop.create_future()
        self._pending[request_id] = _Request(method, response, on_result)
        self._send({"id": request_id, "method": method, "params": params})
        return response

    async def wait(self, future: "asyncio.Future[Any]", timeout: float | None = None) -> None:
        """Wait until the future is done, the connection breaks or the timeout passes. Raises in none of these cases."""
        await asyncio.wait([future, self.broken], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def response(self, response: "asyncio.Future[dict[str, Any]]") -> dict[str, Any]:
        """Wait for a response and return all of it, even if it is an error. Raises if the connection breaks."""
        await self.wait(response)
        if not response.done():
            raise self.broken.result()
        return response.result()

    def describe_error(self, method: str, response: dict[str, Any]) -> str:
        problem = f"the agent answered {method} with the error {head(encode(response['error']).decode(), 2000)}"
        return self._transcript.with_stderr(problem)

    async def result(self, method: str, response: "asyncio.Future[dict[str, Any]]") -> dict[str, Any]:
        """Wait for a response and return its result. Raises a Failure for an error or a broken connection."""
        message = await self.response(response)
        if message.get("error") is not None:
            raise AgentCrashed(self.describe_error(method, message))
        if not isinstance(message.get("result"), dict):
            raise ProtocolError(f"the agent's answer to {method} has no result object")
        return message["result"]

    async def request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        return await self.result(method, self.send_request(method, params))

    def notify(self, method: str, params: dict[str, Any]) -> None:
        self._send({"method": method, "params": params})

    def _send(self, message: dict[str, Any]) -> None:
        self.process.write(encode({"jsonrpc": "2.0", **message}) + b"\n")

    def _break(self, failure: Failure) -> None:
        if not self.broken.done():
            self.broken.set_result(failure)
            self._partial.clear()

    def _on_exit(self, exited: "asyncio.Future[int]") -> None:
        # Handle a last line that has no newline.
        self._receive(b"\n")
        self._break(AgentCrashed(self._transcript.with_stderr(f"the agent {describe_exit(exited.result())}")))

    def _on_stdout_closed(self, _: object) -> None:
        # Wait before reporting this: the agent usually exits next, and its exit status is a better error.
        self._loop.call_later(EXIT_AFTER_EOF_SECONDS, self._break, ProtocolError("the agent closed its stdout"))

    def _receive(self, data: bytes) -> None:
        if self.broken.done():
            return
        *lines, rest = data.split(b"\n")
        try:
            if len(self._partial) + len(lines[0] if lines else rest) > MAX_LINE_BYTES:
                raise LimitExceeded("the agent wrote a line over the limit of 16 MiB; make it send smaller updates")
            if self._share and (rest or self._partial):
                self._share.add(len(rest) - (len(self._partial) if lines else 0))
            if lines and self._partial:
                lines[0] = bytes(self._partial) + lines[0]
                self._partial.clear()
            self._partial += rest
            for line in lines:
                if line.strip():
                    self._dispatch(line)
        except Failure as failure:
            self._break(failure)
        except RecursionError:
            self._break(LimitExceeded("the agent sent JSON that is nested too deeply"))

    def _dispatch(self, line: bytes) -> None:
        if self._check:
            self._check.add_line(line, {key: request.method for key, request in self._pending.items()})
        try:
            message = decode(line)
        except ValueError:
            message = None
        if not isinstance(message, dict):
            self._transcript.note_oddity("not_json_rpc", line[:8000].decode(errors="replace"))
        elif isinstance(message.get("method"), str):
            self._serve(message)
        elif isinstance(message.get("id"), int) and message["id"] in self._pending:
            self._on_meta(message.get("result"))
            _, response, on_result = self._pending.pop(message["id"])
            on_result(message.get("result"))
            response.set_result(message)
        else:
            self._transcript.note_oddity("not_json_rpc", line[:8000].decode(errors="replace"))

    def _serve(self, message: dict[str, Any]) -> None:
        method, params = message["method"], message.get("params")
        self._on_meta(params)
        if handler := self._handlers.get(method):
            answer = {"result": handler(params if isinstance(params, dict) else {})}
        else:
            self._transcript.note_oddity("unknown_method", method)
            answer = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
        # A message can arrive before `open` has set `self.process`. It needs no response, because an agent has no valid
        # request to make before it gets our first one.
        if message.get("id") is not None and hasattr(self, "process"):
            self._send({"id": message["id"], **answer})
            if self.process.unread_input > MAX_UNREAD_BYTES:
                raise ProtocolError("the agent sends requests without reading the answers")
