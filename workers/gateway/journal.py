"""Keeps a rollout's answered model calls, so that a later attempt need not pay for them again.

An answer is kept as the provider sent it, under a digest of the request as the provider got it. A later attempt has a
box with other paths and addresses. These are swapped for the first attempt's on the way to the provider, and back on
the way from it. So the provider sees one unbroken conversation, and its cache, signatures and token ids stay valid.
"""

import hashlib
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping

import msgspec

from ...schemas.encoding import encode
from ..redaction import Redactor
from .adjustments import Adjustment
from .apis.answer import Answer
from .apis.neutral import Json
from .renaming import Renaming

MAX_BYTES = 32 * 2**20
"""The most that is kept for one rollout, after compression."""
_LABELS = ("metadata", "prompt_cache_key")
"""The fields of a request in which agents name their session, which is new in each attempt. No model reads them."""


class Kept(msgspec.Struct):
    """One answered call."""

    digest: bytes
    asked_at: float
    response: bytes
    is_stream: bool
    cost: float | None
    clock: float
    """The agent's clock when the answer was whole."""
    policy_version: int | None
    later_policy_version: int | None
    adjustments: list[Adjustment]
    without_opaque: bool
    id_seed: str


class _Entry(msgspec.Struct):
    role: str
    names: list[str]
    call: Kept


class Journal:
    """One attempt's view of the journal. It starts with the earlier attempts' entries, and gives new ones to `save`."""

    def __init__(self, stored: Iterable[bytes], save: Callable[[bytes], None], redactor: Redactor) -> None:
        self._save, self._redactor, self._size = save, redactor, 0
        self._entries: list[_Entry] = []
        for data in stored:
            self._size += len(data)
            try:
                self._entries.append(msgspec.msgpack.decode(data, type=_Entry))
            except ValueError:
                continue  # Its call is only made again.

    def for_seat(self, role: str, names: list[str]) -> "SeatJournal":
        """`names` are the paths and addresses of the seat's box, in the same order in every attempt."""
        entries = sorted((it for it in self._entries if it.role == role), key=lambda it: it.call.asked_at)
        first_names = entries[0].names if entries else names
        return SeatJournal(
            [it.call for it in entries if it.names == first_names],
            Renaming(zip(names, first_names, strict=False)),
            lambda call, answer: self._keep(_Entry(role, first_names, call), answer),
        )

    def _keep(self, entry: _Entry, answer: Answer) -> None:
        # A secret may be split over the events of a stream, so the whole message is searched too.
        if self._redactor.finds(entry.call.response + encode(answer.message().model_dump())):
            return
        entry.call.response = zlib.compress(entry.call.response, 1)
        if self._size + len(data := msgspec.msgpack.encode(entry)) <= MAX_BYTES:
            self._size += len(data)
            self._save(data)


class SeatJournal:
    def __init__(self, calls: Iterable[Kept], renaming: Renaming, keep: Callable[[Kept, Answer], None]) -> None:
        self.renaming, self.keep = renaming, keep
        self._unused: dict[bytes, deque[Kept]] = defaultdict(deque)
        for call in calls:
            self._unused[call.digest].append(call)

    def digest(self, path: str, headers: Mapping[str, str], body: Json, encoder: Callable[[Json], bytes]) -> bytes:
        request = self.renaming.request(encoder({key: it for key, it in body.items() if key not in _LABELS}))
        return hashlib.sha256(encode([path, headers]) + request).digest()

    def take(self, digest: bytes) -> Kept | None:
        """Return an earlier attempt's answer to the request. Each is given once: a repeated request gets the next."""
        if not self._unused.get(digest):
            return None
        call = self._unused[digest].popleft()
        return msgspec.structs.replace(call, response=zlib.decompress(call.response))
