"""One model call, from the request to an answer that the model itself ended. Agents, judges and `doctor` all use it."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field

from ...schemas.encoding import encode
from ..failures import Failure, ProviderDenied, ProviderRejected, ProviderUnavailable
from .adjustments import Adjustment, find_adjustment
from .apis.answer import Answer
from .apis.base import EndpointApi
from .apis.neutral import Json
from .endpoints import retries
from .endpoints.caller import Caller, Tries
from .events import Listener, read_stream
from .journal import Kept, SeatJournal
from .opaque import is_about_opaque

DRAIN_SECONDS = 1
"""How long to wait, after an answer's end, for the response's end. Only then can the connection be used again."""


async def _at_once(data: bytes) -> AsyncGenerator[bytes]:
    yield data


async def _copying(chunks: AsyncIterator[bytes], copy: list[bytes]) -> AsyncGenerator[bytes]:
    async for chunk in chunks:
        copy.append(chunk)
        yield chunk


@dataclass
class Exchange:
    caller: Caller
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
    tries: Tries = field(default_factory=Tries, init=False)
    journal: SeatJournal | None = field(default=None, init=False)
    id_seed: str = field(default_factory=lambda: secrets.token_hex(11), init=False)
    """For making up ids that the provider left out. A kept answer must get the same ids again."""

    async def run(self, listener: Listener | None = None) -> Answer:
        """Return the model's answer. Raises a Failure.

        While the listener has passed nothing on, a failed call is made again, and a refused one is adjusted.
        """
        self._listener = listener or Listener()
        if self.journal:
            path, headers = self.api.path + self.query, self.api.upstream_headers(self.headers, None)
            self._digest, self._asked_at = self.journal.digest(path, headers, self.body, self.encode), time.time()
            if kept := self.journal.take(self._digest):
                return await self._replay(kept)
        for known in self.caller.endpoint.adjustments:
            if known.fits(self.body, self.optional):
                self._adjust(known)
        while True:
            try:
                return await self._retrying()
            except Failure as raised:
                failure = self._explain(raised)
                if self._listener.has_sent or not self._mend(failure):
                    # If leaving the opaque fields out did not help, the refusal before that is the one to report.
                    raise ((type(failure) is ProviderRejected and self.opaque_refusal) or failure) from None
                self._listener.discard(self._answer, failure)

    def change_body(self, change: Callable[[Json], Json]) -> None:
        """Change the body, both with and without the opaque fields."""
        self.body = change(self.body)
        if without_opaque := self.without_opaque:
            self.without_opaque = lambda: change(without_opaque())

    def keep_answer(self) -> None:
        """Put the answer in the journal, if there is one. The listener calls this once it finds the answer fit."""
        if not self.journal or self.tries.is_replayed:
            return
        kept = Kept(
            self._digest,
            self._asked_at,
            self.caller.provider.without_secrets(b"".join(self._received)),
            self._is_stream,
            self._answer.cost,
            self.caller.clock.read(),
            self.tries.policy_version,
            self.tries.later_policy_version,
            self.adjustments,
            bool(self.opaque_refusal),
            self.id_seed,
        )
        self.journal.keep(kept, self._answer)

    async def _replay(self, kept: Kept) -> Answer:
        """Take the kept answer as if the provider had just sent it, so that it is delivered and recorded as before."""
        tries, answer = self.tries, self.api.answer_type()
        tries.is_replayed, self.id_seed = True, kept.id_seed
        tries.policy_version, tries.later_policy_version = kept.policy_version, kept.later_policy_version
        if kept.without_opaque and self.without_opaque:
            self.body, self.opaque_refusal = self.without_opaque(), ProviderRejected("it refused its own fields")
        for adjustment in kept.adjustments:
            self._adjust(adjustment)
        self._listener.start(answer)
        answer.was_accepted, answer.cost, body = True, kept.cost, None
        if kept.is_stream:
            await read_stream(self._renamed(_at_once(kept.response)), answer, self._listener, math.inf)
        else:
            answer.add_body(body := self._renamed_body(kept.response))
        self.caller.clock.advance_to(kept.clock)
        await self._listener.finish(self._request(), body)
        return answer

    def _request(self) -> bytes:
        return self.journal.renaming.request(self.encode(self.body)) if self.journal else self.encode(self.body)

    def _renamed(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        return self.journal.renaming.stream(chunks) if self.journal and self.journal.renaming.is_needed else chunks

    def _renamed_body(self, body: bytes) -> bytes:
        return self.journal.renaming.body(body) if self.journal else body

    def _adjust(self, adjustment: Adjustment) -> None:
        self.body = adjustment.apply(self.body)
        self.adjustments.append(adjustment)

    async def _retrying(self) -> Answer:
        while True:
            try:
                return await self._attempt()
            except (ProviderUnavailable, ProviderDenied) as failure:
                if self._listener.has_sent:
                    raise
                if (seconds := await retries.seconds_before_retry(self.caller, self.tries, failure)) is None:
                    raise
                self._listener.discard(self._answer, failure)
            await retries.rest(self.caller, self.tries, seconds)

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
        sent, self._received = self._request(), []
        async with self._answering(sent, answer, self._listener, self._received) as body:
            self._is_stream = body is None
            await self._require_finish_reason(sent, answer)
            self.caller.endpoint.learn(self.adjustments)
            await self._listener.finish(sent, body)
        return answer

    @contextlib.asynccontextmanager
    async def _answering(
        self, sent: bytes, answer: Answer, listener: Listener, received: list[bytes]
    ) -> AsyncIterator[bytes | None]:
        """Wait for a turn, send the request and read its answer. Yield the body, or None for a stream.

        For the journal, the provider's own bytes are added to `received`.
        """
        body = chunks = None
        async with contextlib.AsyncExitStack() as connection:
            async with self.caller.request(self.tries, self.api, len(sent), answer) as provider:
                listener.start(answer)
                headers = self.api.upstream_headers(self.headers, provider.key)
                response = await connection.enter_async_context(
                    provider.post(self.api.path + self.query, sent, headers)
                )
                answer.was_accepted = True
                if response.content_type == "text/event-stream":
                    chunks = await connection.enter_async_context(contextlib.aclosing(provider.chunks(response)))
                    paced = self.caller.pool.pacer.paced(chunks, response, answer)
                    read = await connection.enter_async_context(contextlib.aclosing(paced))
                    read = self._probing(read, answer) if self.tries.turn.is_probe else read
                    read = self._renamed(_copying(read, received)) if self.journal else read
                    await read_stream(read, answer, listener, provider.timeout, provider.without_secrets)
                else:
                    received.append(await provider.read(response))
                    answer.add_body(body := self._renamed_body(received[0]))
            yield body
            if chunks:
                with contextlib.suppress(Failure, TimeoutError):
                    async with asyncio.timeout(DRAIN_SECONDS):
                        async for _ in chunks:
                            pass

    async def _probing(self, chunks: AsyncIterator[bytes], answer: Answer) -> AsyncGenerator[bytes]:
        async for chunk in chunks:
            yield chunk
            if answer.has_content:
                self.caller.note_sign_of_life(self.tries)

    async def _require_finish_reason(self, sent: bytes, answer: Answer) -> None:
        """Raise ProviderUnavailable if the answer has no finish reason, unless this server never gives one.

        One answer cannot show which it is. So if the server's first answer has none, the call is made a second time.
        """
        endpoint, kind = self.caller.endpoint, (self.api.path, bool(self.body.get("stream")))
        if answer.raw_finish_reason:
            endpoint.gives_finish_reasons[kind] = True
            return
        async with endpoint.finding_out:
            if kind not in endpoint.gives_finish_reasons:
                async with self._answering(sent, second := self.api.answer_type(), Listener(), []):
                    endpoint.gives_finish_reasons.setdefault(kind, bool(second.raw_finish_reason))
                why = "the call was repeated, to see whether the server ever gives a finish reason"
                self._listener.discard(second, ProviderUnavailable(why))
        if endpoint.gives_finish_reasons[kind]:
            raise ProviderUnavailable("the provider's answer has no finish reason, though its other answers have one")
