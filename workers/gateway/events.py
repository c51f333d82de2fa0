"""Reads a provider's stream of server-sent events into an Answer."""

import codecs
import time
from collections.abc import AsyncIterator, Callable

from ..failures import Failure, ProviderUnavailable
from .apis.answer import Answer
from .provider import silence


class Listener:
    """Follows a model call, in order to pass its answer on. This one passes nothing on."""

    has_sent = False
    """Whether any of the answer has been passed on. After that, the gateway cannot make the call again."""

    def start(self, answer: Answer) -> None:
        """A request is about to be sent, and its answer will be read into `answer`."""

    def add_line(self, line: bytes) -> None:
        """A line of a stream has arrived. If it ends an event, `accept_event` or a Failure follows."""

    def accept_event(self, forward: bool) -> None:
        """An event has been read into the answer. `forward` is False if it holds only the usage."""

    async def flush(self) -> None:
        """All that has arrived so far has been read, and the answer is not over."""

    async def finish(self, sent: bytes, body: bytes | None) -> None:
        """The answer to the request `sent` is whole. `body` is the provider's, if it did not stream."""

    def discard(self, answer: Answer, failure: Failure) -> None:
        """The answer is not used, and the call goes on."""


async def read_stream(
    chunks: AsyncIterator[bytes],
    answer: Answer,
    listener: Listener,
    timeout: float,
    redact: Callable[[bytes], bytes] = bytes,
) -> None:
    """Read events until the answer is over, or the stream is. Raises a Failure unless the answer is whole."""
    partial, last_heard, name, data = b"", time.time(), b"", []

    def end_event() -> None:
        nonlocal last_heard, name
        if (text := b"\n".join(data)) not in (b"", b"ping"):
            listener.accept_event(answer.add_event(text, is_error=name == b"error"))
            last_heard = last_heard if answer.last_event_was_empty else time.time()
        name, data[:] = b"", []

    def read(line: bytes) -> None:
        nonlocal name
        if not line.strip():
            end_event()
        listener.add_line(line := redact(line.removeprefix(codecs.BOM_UTF8)))
        if line.startswith(b"event:"):
            name = line[6:].strip()
        elif line.startswith(b"data:"):
            data.append(line[5:].strip())
            # An event's data may have several lines, but some servers send no blank line after one that is whole.
            if len(data) == 1 and data[0].endswith((b"}", b"[DONE]")):
                end_event()

    while (chunk := await _next_chunk(chunks, answer)) is not None:
        *lines, partial = (partial + chunk).split(b"\n")
        for line in lines:
            read(line)
            if answer.is_over:
                return
        if (quiet := time.time() - last_heard) > timeout:
            raise silence(f"the provider sent only keep-alives or empty events for {quiet:.1f} s")
        await listener.flush()
    if partial:
        read(partial)
    end_event()
    answer.end_stream()


async def _next_chunk(chunks: AsyncIterator[bytes], answer: Answer) -> bytes | None:
    try:
        return await anext(chunks, None)
    except ProviderUnavailable:
        # After the finish reason and the usage, only the stream's closing event is lost.
        if answer.ending and answer.usage:
            return None
        raise
