"""Serves a run to prime-rl, by the protocol of verifiers 0.4.0's env server: msgpack over ZeroMQ.

A request is an id, a method and a payload. Its answer is the id, "delta" and a trace, for each trace, and then the id,
"reply" and the rest of the episode.
"""

import asyncio
import logging
from typing import Any

import msgspec

from ...configs.errors import UsageError
from ...configs.extras import require_extra
from ...schemas.episode import WireEpisode
from ...schemas.trace import WireTrace
from ..results.exports.verifiers import record_of
from ..training.run import AsyncRun
from .common import row_of

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 * 2**20
_LISTS = ("nodes", "calls", "errors", "extra_usage")
"""The fields that verifiers' client takes only from outside a delta's `open`."""


class _Client(msgspec.Struct):
    base_url: str


class _RunRequest(msgspec.Struct):
    task_data: dict[str, Any]
    client: _Client
    model: str
    sampling: dict[str, Any]


class _CancelRequest(msgspec.Struct):
    request_id: str


class EnvServer:
    def __init__(self, address: str) -> None:
        require_extra("zmq", "prime-rl", "serve-env")
        import zmq.asyncio

        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        # With a limit on queued messages, ZeroMQ would drop answers without a word.
        for option, value in {zmq.LINGER: 0, zmq.SNDHWM: 0, zmq.MAXMSGSIZE: MAX_REQUEST_BYTES}.items():
            self._socket.setsockopt(option, value)
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(f"cannot listen at {address}: {error}; give one such as tcp://127.0.0.1:5000") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._answering: dict[tuple[bytes, bytes], asyncio.Task[None]] = {}

    def close(self) -> None:
        self._context.destroy()

    async def serve(self, run: AsyncRun) -> None:
        """Answer requests until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                frames = await self._socket.recv_multipart()
                if len(frames) != 4:
                    log.warning("Ignored a message that is not a request of verifiers 0.4.0")
                elif (key := (frames[0], frames[1])) not in self._answering:
                    self._answering[key] = task = tasks.create_task(self._answer(run, *frames))
                    task.add_done_callback(lambda _, key=key: self._answering.pop(key))

    async def _answer(self, run: AsyncRun, client: bytes, request_id: bytes, method: bytes, payload: bytes) -> None:
        async def send(kind: bytes, data: Any) -> None:
            await self._socket.send_multipart([client, request_id, kind, msgspec.msgpack.encode(data)])

        try:
            if method == b"run":
                head = _record(await _rollout(run, msgspec.msgpack.decode(payload, type=_RunRequest)))
                for trace in (traces := head.pop("traces")):
                    rest = {name: value for name, value in trace.items() if name not in _LISTS}
                    await send(b"delta", {"trace": trace["id"], "open": rest} | {name: trace[name] for name in _LISTS})
                sizes = [{"id": it["id"], "nodes": len(it["nodes"]), "calls": len(it["calls"])} for it in traces]
                reply = {"head": head, "traces": sizes}
            elif method == b"cancel":
                cancelled = msgspec.msgpack.decode(payload, type=_CancelRequest).request_id.encode()
                reply = {"cancelled": bool((task := self._answering.get((client, cancelled))) and task.cancel())}
            elif method == b"health":
                reply = {}
            else:
                raise UsageError(f"unknown method {method!r:.50}; this server speaks the protocol of verifiers 0.4.0")
        except Exception as error:
            log.warning("A request failed: %s", error, exc_info=not isinstance(error, UsageError | msgspec.DecodeError))
            reply = {"success": False, "error": f"{type(error).__name__}: {error}"}
        await send(b"reply", {"success": True} | reply)


async def _rollout(run: AsyncRun, request: _RunRequest) -> WireEpisode:
    columns = {name: value for name, value in request.task_data.items() if value is not None}
    # prime-rl gives the version at the rollout's start as the salt of the server's prefix cache.
    salt = str(request.sampling.get("cache_salt"))
    return await run.rollout(
        row_of(columns.pop("prompt", ""), columns),
        base_url=request.client.base_url,
        model=request.model,
        sampling={name: value for name, value in request.sampling.items() if value is not None},
        policy_version=int(salt) if salt.isdecimal() else None,
    )


def _record(episode: WireEpisode) -> dict[str, Any]:
    record = record_of(episode)
    for trace, dumped in zip(episode.traces, record["traces"], strict=True):
        _add_experts(trace, dumped["nodes"])
    return record


def _add_experts(trace: WireTrace, nodes: list[dict[str, Any]]) -> None:
    """verifiers wants a row for each token of a node. A path's last token has none, so it repeats the row before."""
    if not [node.pop("experts") for node in nodes if "experts" in node]:
        return
    for path, sample in zip(trace.sample_paths(), trace.samples(), strict=False):
        rows, start = sample.routed_experts, 0
        rows = rows[[*range(len(rows)), -1]]
        for index in path:
            own, start = rows[start : start + len(nodes[index]["token_ids"])], start + len(nodes[index]["token_ids"])
            array = {"__nd__": True, "dtype": str(own.dtype), "shape": list(own.shape), "data": own.tobytes()}
            nodes[index]["routed_experts"] = array
