"""The interfaces that each model API implements: toward an agent that speaks it, and toward an endpoint that does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ....schemas.encoding import encode
from ....schemas.messages import Message, ToolCall, Usage
from ...failures import Failure
from .answer import Answer
from .neutral import Ending, Json, PromptMessage, Request, Tool

NO_USAGE = Usage(prompt_tokens=0, completion_tokens=0)


class Writer(ABC):
    """Writes an answer for an agent. It is given the answer piece by piece, and makes both a stream and a body."""

    def __init__(self, request: Json, model: str) -> None:
        self.id: str | None = None
        """The answer's id, if the API lets a later request name it."""
        self._request, self._model = request, model
        self._events: list[bytes] = []

    def take_events(self) -> bytes:
        """Return the events that were written since the last call."""
        events, self._events = self._events, []
        return b"".join(events)

    def keep_alive(self) -> bytes:
        """Return bytes that mean nothing to the API's clients, between the events of a stream."""
        return b": keep-alive\n\n"

    def write_message(self, said: Message, tools: list[Tool], ending: Ending, usage: Usage | None) -> Json:
        """Write an answer that is already whole, and return it as a body."""
        if said.reasoning_content:
            self.add_reasoning(said.reasoning_content)
        if said.content:
            self.add_text(str(said.content))
        for call in said.tool_calls or []:
            self.add_call(call, next((tool for tool in tools if tool.name == call.name), None))
        return self.finish(ending, usage)

    def _send(self, event: Json, name: str | None = None) -> None:
        self._events.append((b"event: %s\n" % name.encode() if name else b"") + b"data: %s\n\n" % encode(event))

    @abstractmethod
    def add_reasoning(self, text: str) -> None: ...

    @abstractmethod
    def add_text(self, text: str) -> None: ...

    @abstractmethod
    def add_call(self, call: ToolCall, tool: Tool | None) -> None:
        """Add a whole tool call. `tool` is None if the model called a tool that it was not offered."""

    @abstractmethod
    def finish(self, ending: Ending, usage: Usage | None) -> Json:
        """Write the stream's last events, and return the answer as a whole body."""

    @abstractmethod
    def fail(self, error: Json) -> None:
        """End the stream with an error that `Api.write_error` made."""


class Api(ABC):
    """A model API as an agent speaks it: how to read its requests, and write its answers and errors."""

    name: ClassVar[str]
    path: ClassVar[str]
    """The API's path, relative to the base URL."""
    writer_type: ClassVar[type[Writer]]
    streams_context_errors: ClassVar[bool] = False
    """Whether the API reports a full context window as an event of a stream with the status 200."""

    def read_messages(self, request: Json) -> list[PromptMessage]:
        """Return the request's messages. Raises one of MALFORMED, as all methods that read a request do."""
        return [message for piece in self.split_prompt(request) for message in self.read_piece(piece)]

    def read_prompt(self, request: Json) -> list[Message]:
        """Return the request's messages as a trace records them."""
        return [message.record() for message in self.read_messages(request)]

    @abstractmethod
    def split_prompt(self, request: Json) -> list[Any]:
        """Split the request's prompt into pieces that `read_piece` can parse independently of each other.

        A piece that holds an assistant's message starts with it.
        """

    @abstractmethod
    def read_piece(self, piece: Any) -> list[PromptMessage]: ...

    @abstractmethod
    def read_tools(self, request: Json) -> list[Tool]: ...

    @abstractmethod
    def read_options(self, request: Json) -> Request:
        """Return the request in the neutral form, without its messages and tools. May raise Untranslatable."""

    @abstractmethod
    def write_error(self, failure: Failure, status: int) -> Json:
        """Return an error's body, in the words by which the API's clients know to retry, or to compact the context."""

    def write_token_count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}


class EndpointApi(Api):
    """A model API that an endpoint may speak too: how to write its requests and read its answers."""

    setting: ClassVar[str]
    """The value of `client.api` that chooses it."""
    answer_type: ClassVar[type[Answer]]
    sampling_keys: ClassVar[tuple[str, ...]]
    """The keys of `Request.sampling` that the API has a field for."""
    optional_fields: ClassVar[tuple[str, ...]]
    """The dotted names of the fields that a written request can do without, if a model refuses them."""
    required_fields: ClassVar[tuple[str, ...]] = ()
    """Those of `optional_fields` that may be lowered, but not removed or renamed."""
    count_path: ClassVar[str | None] = None
    """The path that counts a request's tokens."""
    count_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of a request that `count_path` takes."""

    @abstractmethod
    def write_request(self, request: Request) -> Json:
        """Return a request's body, without the model. Its tools are all functions.

        What the API has no field for is added to `request.left_out`.
        """

    @abstractmethod
    def with_sampling(self, request: Json, sampling: Json) -> Json:
        """Return the request with the sampling applied. `sampling` uses the keys of chat completions."""

    @abstractmethod
    def with_opaque(self, piece: Any, opaque: Any) -> Any:
        """Return an assistant's piece of a prompt with what `Answer.opaque` gave, or the same piece if it has that."""

    @abstractmethod
    def with_prompt(self, request: Json, pieces: list[Any]) -> Json:
        """Return the request with these pieces as its prompt. It is the reverse of `split_prompt`."""

    def upstream_headers(self, given: Mapping[str, str], key: str | None) -> dict[str, str]:
        """Return the extra headers to send to the provider, given the agent's headers and the provider's key."""
        return {}


def in_original_order(items: list[Json], originals: list[Json], kind_of: Callable[[Json], str]) -> list[Json]:
    """Return an answer's items as the agent sent them back, with the provider's reasoning items where they were.

    `originals` are the items that the provider sent. An agent's item also regains the fields of its original.
    """
    rest, merged = list(items), []
    for original in originals:
        if (kind := kind_of(original)) == "reasoning":
            merged.append(original)
        elif (index := next((index for index, it in enumerate(rest) if kind_of(it) == kind), None)) is not None:
            merged.append(original | rest.pop(index))
    merged += rest
    # Providers refuse reasoning that leads to nothing.
    while merged and kind_of(merged[-1]) == "reasoning":
        merged.pop()
    return merged
