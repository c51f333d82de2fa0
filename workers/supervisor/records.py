"""The records that carry frames to and from a remote box, so that no byte is lost when a stream drops.

Each end numbers the bytes that it sends, and keeps them until the other end acknowledges them. On a new stream, each
sends again what was not acknowledged, and skips what it has already received.
"""

DATA, CLOSE = 0, 1
"""A DATA record with no payload is a heartbeat. A CLOSE record's payload is the reason."""
GREETING = b"\0rollstream link 1\n"
"""The box starts each stream with it. What comes before is the output of a shell, or of a failed start."""
TOKEN_BYTES = 32
"""The worker starts each stream with the same random token, so that no program in the box can take the link over."""
HEADER_BYTES = 21
MAX_PAYLOAD_BYTES = 2**19
WINDOW_BYTES = 2**22
"""The most bytes that an end sends ahead of the acknowledgements."""
ABANDONED_SECONDS = 180
"""A box that hears nothing from its worker for this long ends its processes, and so itself."""
PID_FILE = "/tmp/.rollstream-relay"
"""It tells the box's main program which process to wait for. See `runtimes/remote/scripts.py`."""


class Endpoint:
    """One end of a link. It does no input or output itself."""

    def __init__(self) -> None:
        self.received = 0
        self.closed_because: bytes | None = None
        self._kept = bytearray()
        """All that the other end has not acknowledged, sent or not. It starts at the offset `_acknowledged`."""
        self._acknowledged = self._sent = 0
        self._unread = bytearray()

    @property
    def backlog(self) -> int:
        return len(self._kept)

    @property
    def sendable(self) -> int:
        return min(len(self._kept), WINDOW_BYTES) - (self._sent - self._acknowledged)

    def add(self, data: bytes) -> None:
        self._kept += data

    def begin_stream(self) -> None:
        self._sent = self._acknowledged
        self._unread.clear()

    def next_record(self, acknowledge: int) -> bytes:
        """Return a record with the next bytes to send, if there are any."""
        start = self._sent - self._acknowledged
        payload = self._kept[start : start + min(self.sendable, MAX_PAYLOAD_BYTES)]
        record = _pack(DATA, self._sent, acknowledge, payload)
        self._sent += len(payload)
        return record

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the stream, and return the new payload that they complete. Raises ValueError."""
        unread, fresh = self._unread, []
        unread += data
        while len(unread) >= HEADER_BYTES and self.closed_because is None:
            offset, acknowledged, size = (int.from_bytes(unread[a:b], "big") for a, b in ((1, 9), (9, 17), (17, 21)))
            is_possible = offset <= self.received and acknowledged <= self._acknowledged + len(self._kept)
            if unread[0] > CLOSE or size > MAX_PAYLOAD_BYTES or not is_possible:
                raise ValueError(bytes(unread[:200]))
            if len(unread) < (end := HEADER_BYTES + size):
                break
            if unread[0] == CLOSE:
                self.closed_because = bytes(unread[HEADER_BYTES:end])
            else:
                fresh.append(unread[HEADER_BYTES + self.received - offset : end])
                self.received += len(fresh[-1])
            if acknowledged > self._acknowledged:
                del self._kept[: acknowledged - self._acknowledged]
                self._acknowledged, self._sent = acknowledged, max(self._sent, acknowledged)
            del unread[:end]
        return b"".join(fresh)


def closing_record(reason: bytes) -> bytes:
    return _pack(CLOSE, 0, 0, reason)


def _pack(kind: int, offset: int, acknowledge: int, payload: "bytes | bytearray") -> bytes:
    numbers = offset.to_bytes(8, "big") + acknowledge.to_bytes(8, "big") + len(payload).to_bytes(4, "big")
    return bytes([kind]) + numbers + payload
