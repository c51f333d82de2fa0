"""HTTP requests that a cancel can interrupt.

`http.client` is not used: importing it would double the CPU cost of a rollout, and it cannot be interrupted. Requests
use HTTP/1.0, which needs no library, because the response is not chunked and ends when the connection closes.
"""

import os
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
        self, client: "Client", url: str, headers: dict[str, str], body: bytes | None, timeout: float | None = None
    ) -> None:
        """POST a JSON body, or GET if there is none, and read the headers.

        Raises OSError for a network error, a timeout or a status that is not 2xx.
        """
        self._lines = lines = _request(client, url, headers, body, timeout)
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


def _request(
    client: "Client", url: str, headers: dict[str, str], body: bytes | None, timeout: float | None
) -> Iterator[bytes]:
    parts = re.fullmatch(r"(https?)://((?:\[(.+)\]|([^:/]+))(?::(\d+))?)(/.*)?", url)
    if not parts:
        raise OSError(f"{url!r} is not a full URL")
    secure, host = parts[1] == "https", parts[3] or parts[4]
    content = {} if body is None else {"Content-Type": "application/json", "Content-Length": len(body)}
    head = f"{'GET' if body is None else 'POST'} {parts[6] or '/'} HTTP/1.0\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in {"Host": parts[2], **content, **headers}.items())
    connection = _connect(host, int(parts[5] or (443 if secure else 80)))
    if secure:
        import ssl

        connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
    with connection:
        connection.sendall(head.encode() + b"\r\n" + (body or b""))
        yield from client.lines(connection.fileno(), connection.recv, timeout)


def _connect(host: str, port: int) -> socket.socket:
    """Connect directly, or through the worker's proxy if the task has an allowlist."""
    proxy = re.fullmatch(r"http://(127\.0\.0\.1):(\d+)", os.environ.get("https_proxy", ""))
    if not proxy or host in os.environ.get("no_proxy", "").split(","):
        return socket.create_connection((host, port))
    connection = socket.create_connection((proxy[1], int(proxy[2])))
    connection.sendall(f"CONNECT {f'[{host}]' if ':' in host else host}:{port} HTTP/1.1\r\n\r\n".encode())
    if (answer := connection.recv(2**12)).split()[1:2] != [b"200"]:
        connection.close()
        raise OSError(f"the proxy refused: {answer.decode(errors='replace').splitlines()[-1:]}")
    return connection
