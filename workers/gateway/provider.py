"""Sends requests to a model's provider, retries them, and turns error responses into Failures.

This is where a 429 is retried. `Provider._post_with_backoff` retries a 408, 409, 429, 5xx or network error up to
`gateway.retries` times, with exponential backoff that respects Retry-After. It then raises ProviderUnavailable. If that
fails the turn (see `turn_outcome.py`), the whole rollout runs again, up to `retries.max_retries` times.
"""

import asyncio
import contextlib
import email.utils
import io
import random
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import aiohttp

from ..failures import ContextExceeded, Failure, ProviderDenied, ProviderRejected, ProviderUnavailable
from ..redaction import MIN_SECRET_CHARACTERS, REDACTED, Redactor, head
from .proxy import describe_error, proxy_for

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 60
MAX_ERROR_BYTES = 16 * 2**10
MAX_BODY_BYTES = 64 * 2**20

_CONTEXT_EXCEEDED = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|(prompt|input)( is)? too long"
    r"|maximum model length|exceeds the max_model_len"
    r"|(exceeds?|(longer|greater) than)\b[^.]{0,40}\bcontext (length|window|size|limit)"
    r"|exceeds the maximum number of tokens allowed|maximum prompt length|range of input length|model token limit"
    r"|context window exceeds",
    re.IGNORECASE,
)
_DENIED = re.compile(
    r"model_not_found|invalid_api_key|insufficient_quota|(invalid|unknown) model|api key not valid"
    r"|credit balance is too low",
    re.IGNORECASE,
)

OnRetry = Callable[[Failure], None]


def new_http_session() -> aiohttp.ClientSession:
    # No connection limit, because the number of sessions already bounds concurrency. No cookies, because rollouts share
    # this client and one rollout's cookies must not be sent with another's request.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())


def classify(status: int, body: str) -> Failure:
    """Return the Failure for an error response. Only ProviderUnavailable is retried."""
    message = f"the provider answered {status}: {head(body.strip(), 2000)}"
    if status in (401, 402, 403, 404) or (status < 500 and _DENIED.search(body)):
        return ProviderDenied(f"{message} (check the key, the model's name and the base_url)", status, body)
    if status != 429 and _CONTEXT_EXCEEDED.search(body):
        return ContextExceeded(message, status, body)
    if status in (408, 409, 429) or status >= 500:
        return ProviderUnavailable(message, status, body)
    return ProviderRejected(message, status, body)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait that the Retry-After header asks for, or None if it is missing or invalid."""
    value = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None


@dataclass(frozen=True)
class Provider:
    """The client for one seat's model endpoint."""

    http: aiohttp.ClientSession
    base_url: str
    key: str | None = field(repr=False)
    silence: float
    """The longest wait for the provider's next bytes, in seconds."""
    retries: int
    headers: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def secret(self) -> str | None:
        """The key to redact, or None if it is a placeholder such as "anything", which a model might also write."""
        return None if re.fullmatch(r"[A-Za-z]{0,15}", self.key or "") else self.key

    def without_key(self, data: bytes) -> bytes:
        key = self.secret or ""
        return data.replace(key.encode(), REDACTED.encode()) if len(key) >= MIN_SECRET_CHARACTERS else data

    @contextlib.asynccontextmanager
    async def post(
        self, path: str, body: bytes, on_retry: OnRetry = lambda _: None, headers: Mapping[str, str] = {}
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, with retries, and yield the 200 response for `chunks` or `read`. Raises a Failure.

        Before each retry, `on_retry` is called with the failure that caused it.
        """
        response = await self._post_with_backoff(path, body, headers, on_retry)
        try:
            yield response
        finally:
            response.release()

    async def chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        size = 0
        while True:
            with self._network():
                chunk = await response.content.readany()
            if not chunk:
                return
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                raise ProviderRejected("the provider's answer is over the limit of 64 MiB; set sampling.max_tokens")
            yield chunk

    async def read(self, response: aiohttp.ClientResponse) -> bytes:
        return b"".join([chunk async for chunk in self.chunks(response)])

    async def _post_with_backoff(
        self, path: str, body: bytes, headers: Mapping[str, str], on_retry: OnRetry
    ) -> aiohttp.ClientResponse:
        attempt = 0
        while True:
            delay = FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 10) * random.uniform(1, 1.5)
            try:
                with self._network():
                    response = await self._send(path, body, headers)
                    if response.status == 200:
                        return response
                    delay = max(delay, retry_after(response.headers) or 0)
                    async with response:
                        text = (await self.read(response))[:MAX_ERROR_BYTES].decode(errors="replace")
                raise classify(response.status, Redactor([self.secret]).text(text))
            except ProviderUnavailable as failure:
                # A read timeout is not retried here, because it has already taken the whole of `gateway.timeout`.
                if attempt >= self.retries or isinstance(failure.__cause__, aiohttp.SocketTimeoutError):
                    raise
                on_retry(failure)
            await asyncio.sleep(min(delay, MAX_BACKOFF_SECONDS))
            attempt += 1

    async def _send(self, path: str, body: bytes, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        authorization = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return await self.http.post(
            self.base_url + path,
            data=io.BytesIO(body) if len(body) > 2**20 else body,
            headers={"Content-Type": "application/json", **self.headers, **headers, **authorization},
            timeout=aiohttp.ClientTimeout(sock_connect=min(self.silence, 30), sock_read=self.silence),
            proxy=proxy_for(self.base_url),
            allow_redirects=False,
        )

    @contextlib.contextmanager
    def _network(self) -> Iterator[None]:
        """Turn a timeout or a connection error into a Failure."""
        try:
            yield
        except aiohttp.SocketTimeoutError as error:
            raise ProviderUnavailable(f"{self.base_url} was silent for {self.silence:g} s") from error
        except aiohttp.ClientConnectorCertificateError as error:
            problem = f"the certificate of {error.host} does not verify ({error.certificate_error})"
            raise ProviderDenied(f"{problem}; set SSL_CERT_FILE to a file with its authority's certificate") from None
        except (aiohttp.ClientError, OSError) as error:
            problem = Redactor([self.secret]).text(describe_error(error))
            raise ProviderUnavailable(f"the connection to {self.base_url} failed ({problem})") from None
