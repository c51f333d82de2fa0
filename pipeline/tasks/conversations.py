"""Splits a row's conversation into a system prompt, earlier turns and the prompt."""

import re
from dataclasses import dataclass, field
from typing import Any

from ...schemas.encoding import dig, whole_characters
from .cells import parse_cell

# ShareGPT files say "human" and "gpt".
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
# The files of OpenAI's evals give few-shot examples as system messages with these names.
_EXAMPLE_ROLES = {"example_user": "user", "example_assistant": "assistant"}
_FORM = 'a list such as [{"role": "user", "content": "..."}]'


@dataclass
class Conversation:
    system_prompt: str = ""
    earlier: list[dict[str, str]] = field(default_factory=list)
    prompt: str = ""
    images: list[str] = field(default_factory=list)
    """The prompt's pictures, as paths or data URLs."""


def read_conversation(messages: Any, prompt: str | None) -> Conversation:
    """If `prompt` is given, it follows the messages. Otherwise the last of them is the prompt. Raises ValueError."""
    messages = parse_cell(messages)
    # OpenAI's evals also allow plain text. Text that only begins like a conversation is a broken one.
    if isinstance(messages, str) and prompt is None and not re.match(r"\s*\[\s*\{", messages):
        return Conversation(prompt=whole_characters(messages))
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f"the conversation must be {_FORM}")
    read = [_read_message(message, number) for number, message in enumerate(messages, 1)]
    read += [] if prompt is None else [("user", prompt, [])]
    if read and all(role == "system" for role, _, _ in read):  # Many of OpenAI's evals ask in a system message.
        read[-1] = ("user", *read[-1][1:])
    if not read or read[-1][0] != "user":
        raise ValueError(
            "the conversation must end with a user message, which is the prompt; "
            'to leave out a last reply, write taskset.messages = "COLUMN[:-1]"'
        )
    *before, (_, prompt, images) = read
    system, earlier = [], []
    for number, (role, text, pictures) in enumerate(before, 1):
        if pictures:
            raise ValueError(f"message {number} has a picture, which only the last message may have")
        if role == "system" and earlier:
            raise ValueError(f"message {number} is a system message in the middle of the conversation; put it first")
        if role == "system":
            system.append(text)
        else:
            earlier.append({"role": role, "content": text})
    return Conversation("\n\n".join(filter(None, system)), earlier, prompt, images)


def _read_message(message: dict[str, Any], number: int) -> tuple[str, str, list[str]]:
    # In a Parquet file each message has every key that any message has, with null for those that it lacks.
    given = message.get("role") or message.get("from")
    role = _ROLES.get(str(given).lower())
    role = _EXAMPLE_ROLES.get(str(message.get("name")), role) if role == "system" else role
    if not role or message.get("tool_calls") or message.get("function_call"):
        what = "calls a tool" if role else f"has the role {given!r}"
        raise ValueError(f"message {number} {what}; a conversation may have only system, user and assistant text")
    content = message.get("value") if message.get("content") is None else message["content"]
    texts, images = [], []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(text := part if isinstance(part, str) else dig(part, "text"), str):
            texts.append(text)
        elif isinstance(url := dig(part, "image_url", "url") or dig(part, "image_url"), str):
            images.append(url)
        else:
            raise ValueError(f"the content of message {number} must be text, or a list of text and image_url parts")
    return role, whole_characters("\n".join(texts)), images
