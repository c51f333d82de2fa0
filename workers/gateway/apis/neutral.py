"""The neutral form of a model call. Each API is read into it and written from it, so no module knows two APIs."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from ....schemas.encoding import encode, parse_object
from ....schemas.messages import Message, ToolCall, text_part

Json = dict[str, Any]
Ending = Literal["stop", "tool_calls", "length", "refusal", "pause"]
"""The ways in which a model ends its own answer."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
"""The exceptions that are raised when code reads JSON of the wrong shape."""
ROLES = {"developer": "system", "function": "tool"}
TEXT_ARGUMENT = "input"
"""The key that holds a tool call's arguments when they are plain text and the API needs a JSON object."""


class Untranslatable(Exception):
    """The request needs something that the endpoint's API cannot be given. The argument names it."""


def as_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON. This keeps content that a trace has no field for."""
    return value if isinstance(value, str) else encode(value).decode()


def arguments_object(arguments: str) -> Json:
    """Return a tool call's arguments as an object, even if the model wrote broken JSON."""
    parsed = parse_object(arguments.strip() or "{}")
    return {TEXT_ARGUMENT: arguments} if parsed is None else parsed


def valid_arguments(arguments: str) -> str:
    """Return a tool call's arguments as the text of a JSON object. Some servers refuse a history with anything else."""
    return arguments if parse_object(arguments) is not None else as_text(arguments_object(arguments))


def assistant(text: Iterable[str], reasoning: Iterable[str], calls: list[ToolCall]) -> Message:
    return Message(
        role="assistant",
        content="".join(text) or (None if calls else ""),
        reasoning_content="".join(reasoning) or None,
        tool_calls=calls or None,
    )


class PromptMessage(msgspec.Struct):
    """One message of a request. It holds more than the trace's Message, which `record` gives."""

    role: str
    parts: list[Json] = []
    """Text and pictures, as `text_part` and `image_part` make them."""
    reasoning: str = ""
    calls: list[ToolCall] = []
    call_id: str | None = None
    """In a tool's result, the id of the call that it answers."""
    opaque: Any = None
    """What the provider attached to this answer and wants back, in the form of the endpoint's API."""
    untranslatable: list[str] = []
    """The kinds of content, such as "document", that `parts` holds only as JSON text, for the trace."""
    hints: list[str] = []
    """The names of fields, such as "cache_control", that this form leaves out and that the model can do without."""

    @classmethod
    def of(cls, said: Message) -> "PromptMessage":
        """Return an answer as the message that it becomes in the next request."""
        return cls("assistant", [text_part(str(said.content or ""))], calls=said.tool_calls or [])

    def add_text(self, text: Any) -> None:
        self.parts.append(text_part(as_text(text)))

    def add_untranslatable(self, kind: Any, content: Any) -> None:
        self.untranslatable.append(as_text(kind))
        self.add_text(content)

    @property
    def text(self) -> str:
        """The text parts. A model's answer is one text; in other messages each part is a paragraph of its own."""
        if len(self.parts) < 2:
            return self.parts[0].get("text", "") if self.parts else ""
        texts = (part["text"] for part in self.parts if part["type"] == "text")
        return ("" if self.role == "assistant" else "\n\n").join(texts)

    @property
    def pictures(self) -> list[Json]:
        return [part for part in self.parts if part["type"] != "text"]

    def record(self) -> Message:
        if self.role == "assistant":
            return assistant([self.text], [self.reasoning], self.calls)
        # Clients send the same text sometimes as a string and sometimes as parts, and both must give the same node.
        content = self.parts if self.pictures else "".join(part["text"] for part in self.parts)
        return Message(role=self.role, content=content, tool_call_id=self.call_id)  # pyright: ignore[reportArgumentType]


class Tool(NamedTuple):
    """A tool that a request offers to the model."""

    kind: str
    """The agent's own tools are "function", "custom" (it takes plain text) or "tool_search". The rest are hosted."""
    fields: Json
    """Its definition, with the key names of chat completions: `name`, `description`, `parameters` and any others."""
    namespace: str | None = None
    namespace_description: str | None = None
    """Only the first tool of a namespace has it, so that the model reads it once."""

    @property
    def own_name(self) -> str:
        """A provider's own tool may have no name, so its type stands in."""
        return str(self.fields.get("name") or self.fields.get("type") or self.kind)

    @property
    def name(self) -> str:
        """The name that traces and the neutral form use for the tool and its calls."""
        return f"{self.namespace}.{self.own_name}" if self.namespace else self.own_name

    def record(self) -> Json:
        fields = {key: value for key, value in self.fields.items() if value is not None and key != "type"}
        return {"type": "function", **fields, "name": self.name}


class Request(msgspec.Struct):
    messages: list[PromptMessage] = []
    tools: list[Tool] = []
    tool_choice: str | None = None
    """"auto", "none" or "required"."""
    allowed_tools: list[str] = []
    """The names of the tools that the model may call. Empty means all."""
    parallel_tool_calls: bool = True
    output_format: Json | None = None
    """None for free text, {} for any JSON object, or else a table with `name`, `schema` and perhaps `strict`."""
    sampling: Json = {}
    """With the key names of chat completions."""
    stream: bool = False
    left_out: list[str] = []
    """The names of the request's fields that the endpoint does not get."""

    def leave_out(self, table: Json, known: Iterable[str], prefix: str = "") -> None:
        """Note each key of `table` that has a value and is not in `known`."""
        self.left_out += [prefix + key for key in table.keys() - known if table[key] not in (None, False, [], {})]

    @property
    def system_count(self) -> int:
        """The number of system messages at the start. Together they are the system prompt."""
        return next((index for index, it in enumerate(self.messages) if it.role != "system"), len(self.messages))

    @property
    def system_prompt(self) -> str:
        return "\n\n".join(message.text for message in self.messages[: self.system_count])

    @property
    def forced_tool(self) -> str | None:
        """The name of the one tool that the model must call, if there is one."""
        return self.allowed_tools[0] if self.tool_choice == "required" and len(self.allowed_tools) == 1 else None


def given(**fields: Any) -> Json:
    """Return the fields that are not None."""
    return {key: value for key, value in fields.items() if value is not None}


def effort_for(budget: int) -> str:
    """Return the reasoning effort that stands for a budget of thinking tokens."""
    return "none" if not budget else "low" if budget < 4096 else "medium" if budget < 16384 else "high"
