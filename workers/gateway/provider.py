"""Sends HTTP requests to a model's provider, and keeps its secrets out of what comes back."""

import asyncio
import contextlib
import io
import json
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote, quote_plus

import aiohttp
from yarl import URL

from ...configs.endpoint import VARIABLE, EndpointConfig
from ..failures import NotInstalled, ProviderDenied, ProviderRejected, ProviderUnavailable
from ..redaction import MIN_SECRET_CHARACTERS, REDACTED, Redactor, read_variable
from .errors import classify, retry_after
from .proxy import describe_error, proxy_for

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 60
MAX_ERROR_BYTES = 16 * 2**10
MAX_BODY_BYTES = 64 * 2**20


def backoff_seconds(earlier_retries: int) -> float:
    return min(FIRST_BACKOFF_SECONDS * 2 ** min(earlier_retries, 10) * random.uniform(1, 1.5), MAX_BACKOFF_SECONDS)


def silence(problem: str) -> ProviderUnavailable:
    """Return the failure for a silent provider. The call is not made again, as it has used all of `gateway.timeout`."""
    failure = ProviderUnavailable(problem)
    failure.retry_after = None
    return failure


@dataclass(frozen=True)
class Provider:
    """The HTTP client for one URL, with the credentials of one seat or judge."""

    http: aiohttp.ClientSession
    base_url: str
    timeout: float
    """The longest wait for the provider's next bytes, in seconds."""
    retries: int
    key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    query: Mapping[str, str] = field(default_factory=dict, repr=False)
    variables: tuple[str, ...] = field(default=(), repr=False)
    """The values of the environment variables in `headers` and `query`."""

    @cached_property
    def secrets(self) -> list[str]:
        """The values to redact. They leave out a placeholder such as "anything", which a model might also write."""
        plain = [it for it in (self.key or "", *self.variables) if not re.fullmatch(r"[A-Za-z]{0,15}", it)]
        # An error may quote a secret as JSON or a URL escapes it.
        in_urls = [URL().with_query(it=it).raw_query_string.removeprefix("it=") for it in plain]
        in_urls += [escape(it, safe="") for it in plain for escape in (quote, quote_plus)]
        in_json = [json.dumps(it)[1:-1].replace("/", slash) for it in plain for slash in ("/", "\\/")]
        return [it for it in dict.fromkeys(plain + in_urls + in_json) if len(it) >= MIN_SECRET_CHARACTERS]

    def without_secrets(self, data: bytes) -> bytes:
        for secret in self.secrets:
            data = data.replace(secret.encode(), REDACTED.encode())
        return data

    async def fetch(self, path: str, body: bytes, headers: Mapping[str, str] = {}) -> bytes:
        """Return the body of the answer to a request that is not a model call. Raises a Failure.

        Such a request samples nothing, so it is retried here, outside the endpoint's limits and holds.
        """
        made = 0
        while True:
            try:
                async with self.post(path, body, headers) as response:
                    return await self.read(response)
            except ProviderUnavailable as failure:
                if failure.retry_after is None or made >= self.retries:
                    raise
                await asyncio.sleep(max(backoff_seconds(made), min(failure.retry_after, MAX_BACKOFF_SECONDS)))
            made += 1

    @contextlib.asynccontextmanager
    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str] = {}
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request once, and yield the 200 response for `chunks` or `read`. Raises a Failure."""
        with self._network():
            response = await self._send(path, body, headers)
        try:
            if response.status != 200:
                failure = classify(
                    response.status, (await self.read(response))[:MAX_ERROR_BYTES].decode(errors="replace")
                )
                if isinstance(failure, ProviderUnavailable):
                    failure.retry_after = retry_after(response.headers) or 0
                raise failure
            yield response
        finally:
            response.release()

    async def chunks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
        """Yield the body as it arrives. The caller must apply `without_secrets`, to pieces that cannot split one."""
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
        return self.without_secrets(b"".join([chunk async for chunk in self.chunks(response)]))

    async def _send(self, path: str, body: bytes, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        ours = {"Content-Type": "application/json", **headers}
        ours |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        configured = {name.lower() for name in self.headers}
        return await self.http.post(
            self.base_url + path,
            params=self.query or None,
            data=io.BytesIO(body) if len(body) > 2**20 else body,
            headers={name: value for name, value in ours.items() if name.lower() not in configured}
            | dict(self.headers),
            timeout=aiohttp.ClientTimeout(sock_connect=min(self.timeout, 30), sock_read=self.timeout),
            proxy=proxy_for(self.base_url),
            allow_redirects=False,
        )

    @contextlib.contextmanager
    def _network(self) -> Iterator[None]:
        """Turn a timeout or a connection error into a Failure."""
        try:
            yield
        except aiohttp.SocketTimeoutError:
            raise silence(f"{self.base_url} was silent for {self.timeout:g} s") from None
        except aiohttp.ClientConnectorCertificateError as error:
            problem = f"the certificate of {error.host} does not verify ({error.certificate_error})"
            raise ProviderDenied(f"{problem}; set SSL_CERT_FILE to a file with its authority's certificate") from None
        except (aiohttp.ClientError, OSError) as error:
            problem = Redactor(self.secrets).text(describe_error(error))
            raise ProviderUnavailable(f"the connection to {self.base_url} failed ({problem})") from None


def make_provider(http: aiohttp.ClientSession, config: EndpointConfig, timeout: float, retries: int) -> Provider:
    """Raises NotInstalled if a variable that the config names is unset or unusable."""
    values = {name: read_variable(name, key).strip() for name, key in config.secret_variables().items()}
    if unusable := next((name for name, value in values.items() if not value.isprintable()), None):
        raise NotInstalled(f"the environment variable {unusable} holds a line break or a control character")

    def resolved(table: Mapping[str, str] | None) -> dict[str, str]:
        return {name: VARIABLE.sub(lambda match: values[match[1]], text) for name, text in (table or {}).items()}

    key, headers, query = values.get(config.api_key_var or ""), resolved(config.headers), resolved(config.query)
    return Provider(http, config.base_url, timeout, retries, key, headers, query, tuple(values.values()))
