"""One model call, from the request to an answer that the model itself ended. Agents, judges and `doctor` all use it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field

from ...schemas.encoding import encode
from ..failures import Failure, ProviderDenied, ProviderRejected, ProviderUnavailable
from .adjustments import Adjustment, find_adjustment
from .apis.answer import Answer
from .apis.base import EndpointApi
from .apis.neutral import Json
from .events import Listener, read_stream
from .opaque import is_about_opaque
from .provider import Provider

DRAIN_SECONDS = 1
"""How long to wait, after an answer's end, for the response's end. Only then can the connection be used again."""


@dataclass
class Exchange:
    provider: Provider
    api: EndpointApi
    body: Json
    optional: Collection[str] = ()
    """The dotted names of the fields that may be changed if the model refuses them."""
    without_opaque: Callable[[], Json] | None = None
    """Returns the body without the provider's opaque fields. None if the body has none."""
    headers: Mapping[str, str] = field(default_factory=dict)
    query: str = ""
    encode: Callable[[Json], bytes] = encode

    adjustments: list[Adjustment] = field(default_factory=list, init=False)
    """The adjustments that the last request had."""
    opaque_refusal: Failure | None = field(default=None, init=False)
    """The refusal after which the opaque fields were left out, if they were."""
    retries_made: int = field(default=0, init=False)

    async def run(self, listener: Listener | None = None) -> Answer:
        """Return the model's answer. Raises a Failure.

        While the listener has passed nothing on, a failed call is made again, and a refused one is adjusted.
        """
        self._listener = listener or Listener()
        for known in self.provider.endpoint.adjustments:
            if known.fits(self.body, self.optional):
                self._adjust(known)
        while True:
            try:
                return await self.provider.retrying(self._attempt, self._before_retry, self.retries_made)
            except Failure as raised:
                failure = self._explain(raised)
                if self._listener.has_sent or not self._mend(failure):
                    # If leaving the opaque fields out did not help, the refusal before that is the one to report.
                    raise ((type(failure) is ProviderRejected and self.opaque_refusal) or failure) from None
                self._listener.discard(self._answer, failure)

    def _adjust(self, adjustment: Adjustment) -> None:
        self.body = adjustment.apply(self.body)
        self.adjustments.append(adjustment)

    def _before_retry(self, failure: Failure) -> bool:
        if self._listener.has_sent:
            return False
        self._listener.discard(self._answer, failure)
        self.retries_made += 1
        return True

    def _mend(self, failure: Failure) -> bool:
        """Change the body as the provider's refusal calls for. Return False if there is nothing to change."""
        new = find_adjustment(failure, self.body, self.optional, self.api.required_fields)
        new = new if new and not any(new == old or new.undoes(old) for old in self.adjustments) else None
        may_be_opaque = type(failure) is ProviderRejected and (not new or is_about_opaque(failure))
        if may_be_opaque and self.without_opaque and not self.opaque_refusal:
            self.body, self.opaque_refusal = self.without_opaque(), failure
            for adjustment in self.adjustments:
                self.body = adjustment.apply(self.body)
            return True
        if new:
            self._adjust(new)
        return bool(new)

    def _explain(self, failure: Failure) -> Failure:
        """If the failure suggests that the endpoint or the model lacks this API, return one that names the setting."""
        if failure.status_code in (404, 405, 501) and "model_not_found" not in failure.body:
            remedy = f"If the endpoint does not serve POST {self.api.path} ({self.api.name}), set client.api"
            return ProviderDenied(f"{failure}. {remedy} to the API that it serves", failure.status_code, failure.body)
        if isinstance(failure, ProviderRejected) and "/v1/responses" in failure.body and self.api.setting == "chat":
            return ProviderDenied(f'{failure}. Set client.api = "responses"', failure.status_code, failure.body)
        return failure

    async def _attempt(self) -> Answer:
        answer = self._answer = self.api.answer_type()
        self._listener.start(answer)
        sent = self.encode(self.body)
        async with self._answering(sent, answer, self._listener) as body:
            await self._require_finish_reason(sent, answer)
            self.provider.endpoint.learn(self.adjustments)
            await self._listener.finish(sent, body)
        return answer

    @contextlib.asynccontextmanager
    async def _answering(self, sent: bytes, answer: Answer, listener: Listener) -> AsyncIterator[bytes | None]:
        """Send the request and read its answer. Yield the body, or None for a stream."""
        provider = self.provider
        headers = self.api.upstream_headers(self.headers, provider.key)
        async with provider.post(self.api.path + self.query, sent, headers) as response:
            if response.content_type != "text/event-stream":
                answer.add_body(body := await provider.read(response))
                yield body
                return
            async with contextlib.aclosing(provider.chunks(response)) as chunks:
                await read_stream(chunks, answer, listener, provider.timeout, provider.without_secrets)
                yield None
                with contextlib.suppress(Failure, TimeoutError):
                    async with asyncio.timeout(DRAIN_SECONDS):
                        async for _ in chunks:
                            pass

    async def _require_finish_reason(self, sent: bytes, answer: Answer) -> None:
        """Raise ProviderUnavailable if the answer has no finish reason, unless this server never gives one.

        One answer cannot show which it is. So if the server's first answer has none, the call is made a second time.
        """
        endpoint, kind = self.provider.endpoint, (self.api.path, bool(self.body.get("stream")))
        if answer.raw_finish_reason:
            endpoint.gives_finish_reasons[kind] = True
            return
        async with endpoint.finding_out:
            if kind not in endpoint.gives_finish_reasons:
                async with self._answering(sent, second := self.api.answer_type(), Listener()):
                    endpoint.gives_finish_reasons.setdefault(kind, bool(second.raw_finish_reason))
                why = "the call was repeated, to see whether the server ever gives a finish reason"
                self._listener.discard(second, ProviderUnavailable(why))
        if endpoint.gives_finish_reasons[kind]:
            raise ProviderUnavailable("the provider's answer has no finish reason, though its other answers have one")
