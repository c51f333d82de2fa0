"""The frames that a worker and a supervisor exchange over the supervisor's stdin and stdout.

Each frame belongs to a channel: one call, one process or one connection. The worker gives calls and processes even
channel numbers, and the supervisor gives connections odd ones. A call's arguments are encoded with `marshal`. Data from
the box never is, because unmarshalling untrusted data is unsafe.
"""

CALL, DONE, FAILED, DATA, STDERR, END, EXITED, SIGNAL, DROP, CONNECTED = range(10)
FULL, DRAINED = 10, 11
"""These tell the worker to stop sending on a connection whose program reads slowly, and to go on."""
FULL_BYTES = 2**20
HEADER_BYTES = 9
MAX_PAYLOAD_BYTES = 256 * 2**20
MAX_BACKLOG_BYTES = 128 * 2**20
"""The most data that is buffered for a channel whose reader has stopped reading. Beyond it, the channel is dropped."""


def pack(kind: int, channel: int, payload: bytes = b"") -> bytes:
    return bytes([kind]) + channel.to_bytes(4, "big") + len(payload).to_bytes(4, "big") + payload


class Unpacker:
    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> "list[tuple[int, int, bytes]]":
        """Add data and return the frames that it completes, as (kind, channel, payload).

        Raises ValueError if the data is not a valid frame.
        """
        unread, frames, start = self._unread, [], 0
        unread += data
        while len(unread) - start >= HEADER_BYTES:
            size = int.from_bytes(unread[start + 5 : start + 9], "big")
            if unread[start] > DRAINED or size > MAX_PAYLOAD_BYTES:
                raise ValueError(bytes(unread[start : start + 200]))
            if (end := start + HEADER_BYTES + size) > len(unread):
                break
            frames.append(
                (unread[start], int.from_bytes(unread[start + 1 : start + 5], "big"), bytes(unread[end - size : end]))
            )
            start = end
        del unread[:start]
        return frames
