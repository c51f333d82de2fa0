"""What a test's script is shown, and what it may answer. None of it depends on the API."""

import json
from dataclasses import dataclass, field
from typing import Literal

FaultKind = Literal["rate_limit", "overloaded", "context", "server", "credit"]


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)
    """A string is a custom tool's input, or JSON that is broken."""
    namespace: str | None = None
    """In a reply, it defaults to that of the offered tool of this name."""
    id: str | None = field(default=None, compare=False)
    """In a reply, it defaults to a new id in the maker's form."""
    custom: bool = field(default=False, compare=False)

    @property
    def text(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    images: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    reasoning: str = ""
    """The readable reasoning that the client sent back."""
    is_error: bool = False


@dataclass
class Tool:
    name: str
    parameters: dict | None = None
    namespace: str | None = None
    custom: bool = False
    description: str = ""
    strict: bool | None = None


@dataclass
class Conversation:
    system: str = ""
    """Every system and developer text, wherever it stood, joined by blank lines."""
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str | None = None
    """One of "auto", "none" and "required", or a tool's name."""
    schema: dict | None = None
    """A request for any JSON object reads as {"type": "object"}."""
    max_tokens: int | None = None
    """The cap that this maker would apply. The script decides whether the reply reaches it."""


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: str = ""
    """Dropped if the request does not let the model think. Counted but not shown if the maker hides it."""
    ending: str | None = None
    """None, "length" or "refusal", which are put in the API's words. Any other word is sent as it is."""
    redacted: bool = False
    """Anthropic alone: a redacted_thinking block follows the thinking block."""


@dataclass
class HttpError:
    """A failure with the maker's status, wording and shape. With an ApiError, only the shape is the maker's."""

    kind: FaultKind | Exception
    headers: dict = field(default_factory=dict)


@dataclass
class ErrorInside:
    """A failure that follows status 200, and the content of `after` if given.

    Where the maker would not have sent its status yet, as with most calls that are not streamed, it is an HttpError.
    """

    kind: FaultKind = "overloaded"
    after: Reply | None = None


@dataclass
class Cut:
    """The reply's stream stops after that many events; a negative number counts from its end.

    An answer that is not streamed stops halfway through its body.
    """

    reply: Reply
    events: int
    clean: bool = False
    """The HTTP body ends properly, as behind a proxy. Otherwise the connection drops."""


def parse_arguments(text):
    """The object that the text holds, or else the text."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, dict) else text
