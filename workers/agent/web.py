"""HTTP requests that a cancel can interrupt.

`http.client` is not used: importing it would double the CPU cost of a rollout, and it cannot be interrupted. Requests
use HTTP/1.0, which needs no library, because the response is not chunked and ends when the connection closes.
"""

import re
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client import Client


class StatusError(OSError):
    """The server answered, with a status that is not 2xx."""

    def __init__(self, status: str, body: str) -> None:
        super().__init__(f"the answer is {status or 'nothing'}: {body}")
        self.status = status


class Response:
    def __init__(
        self, client: "Client", url: str, headers: dict[str, str], body: bytes, timeout: float | None = None
    ) -> None:
        """POST a JSON body and read the headers. Raises OSError for a network error, a timeout or a status not 2xx."""
        self._lines = lines = _post(client, url, headers, body, timeout)
        status = b"".join(next(lines, b"").split()[1:2]).decode(errors="replace")
        fields = (line.decode(errors="replace").partition(":") for line in iter(lambda: next(lines, b"").strip(), b""))
        self.headers = {name.lower(): value.strip() for name, _, value in fields}
        if not status.startswith("2"):
            raise StatusError(status, b" ".join(lines)[:2000].decode(errors="replace"))

    def events(self) -> Iterator[bytes]:
        """Yield the data of each server-sent event, or the whole body if the server does not stream."""
        if "text/event-stream" not in self.headers.get("content-type", ""):
            yield b"\n".join(self._lines)
        for line in self._lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield data


def _post(client: "Client", url: str, headers: dict[str, str], body: bytes, timeout: float | None) -> Iterator[bytes]:
    parts = re.fullmatch(r"(https?)://((?:\[(.+)\]|([^:/]+))(?::(\d+))?)(/.*)?", url)
    if not parts:
        raise OSError(f"{url!r} is not a full URL")
    secure, host = parts[1] == "https", parts[3] or parts[4]
    fields = {"Host": parts[2], "Content-Type": "application/json", "Content-Length": len(body), **headers}
    head = f"POST {parts[6] or '/'} HTTP/1.0\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection = socket.create_connection((host, int(parts[5] or (443 if secure else 80))))
    if secure:
        import ssl

        connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
    with connection:
        connection.sendall(head.encode() + b"\r\n" + body)
        yield from client.lines(connection.fileno(), connection.recv, timeout)
