"""A model call that is in progress."""

import asyncio
import time

from ...schemas.messages import Message, ModelCall, Span
from ..failures import Failure, as_error
from .apis.answer import Answer
from .apis.base import Api, EndpointApi
from .apis.neutral import Json, PromptMessage
from .endpoints.caller import Tries
from .tokens import Tokens


class Call:
    def __init__(self, api: Api, endpoint_api: EndpointApi, request: Json, messages: list[Message]) -> None:
        self.api, self.endpoint_api, self.request = api, endpoint_api, request
        self.is_translated = api is not endpoint_api
        self.tools = api.read_tools(request)
        self.messages = messages
        """The messages for the tree, which continue from the node `parent`."""
        self.parent: int | None = None
        self.turn: int | None = None
        self.conversation: list[PromptMessage] = []
        """In a translated call, the messages for the endpoint."""
        self.instructions = request.get("instructions")
        self.system_count = 1 if self.instructions else 0
        """How many of the first messages stand for `instructions`, which a later response does not inherit."""
        self.left_out: set[str] = set()
        self.answer = endpoint_api.answer_type()
        self.answer_id: str | None = None
        """In a translated call, the id that the agent is given for the answer."""
        self.tokens: Tokens | None = None
        self.sampling: Json | None = None
        self.tries = Tries()
        self.started = self.attempt_started = self.last_heard = time.time()
        self.handler = asyncio.current_task()
        self.ended = False
        self.retried_failure: Failure | None = None
        """The failure after which the gateway is making this call again, until the new answer has content."""

    @property
    def is_delayed(self) -> bool:
        """Whether the call waits now, or has lost over a second to holds and failed tries and still has no content."""
        return self.tries.is_waiting or (self.attempt_started - self.started > 1 and not self.answer.has_content)

    def record(self, model: str, answer: Answer, started: float, failure: Failure | None) -> ModelCall:
        return ModelCall(
            turn=self.turn,
            model=model,
            endpoint=self.endpoint_api.path,
            translated_from=self.api.path if self.is_translated else None,
            left_out=sorted(self.left_out) or None,
            raw_finish_reason=answer.raw_finish_reason and answer.raw_finish_reason[:100],
            usage=answer.usage,
            cost=answer.cost and (0.0 if self.tries.is_replayed else answer.cost),
            replayed=self.tries.is_replayed or None,
            time=Span(start=started, end=time.time()),
            error=failure and as_error(failure),
        )
