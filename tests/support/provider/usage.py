"""Token counts, and a prompt cache. A token is about four characters."""

import hashlib
import itertools
from dataclasses import dataclass

IMAGE_TOKENS = 85
MESSAGE_TOKENS = 4


@dataclass(frozen=True)
class Usage:
    """A share that the maker's answer does not reveal is 0 here, so a client's counts can be compared with these."""

    input: int
    """All input, with what was read from the cache and written to it."""
    cached: int
    output: int
    """All output, with the reasoning."""
    reasoning: int
    written: int = 0
    """The input that was written to the cache."""


def tokens(text):
    return -(-len(text) // 4)


def said_tokens(said):
    return tokens(said.text) + sum(tokens(call.name + call.text) for call in said.calls)


def _sizes(conversation):
    """What comes before the messages, and then each message."""
    yield tokens(conversation.system) + sum(tokens(repr(tool)) for tool in conversation.tools)
    for message in conversation.messages:
        yield MESSAGE_TOKENS + said_tokens(message) + IMAGE_TOKENS * len(message.images)


def input_tokens(conversation):
    return MESSAGE_TOKENS + sum(_sizes(conversation))


class PromptCache:
    """Real caches skip prompts under about 1,000 tokens. This one has no minimum, so that short tests see hits."""

    def __init__(self):
        self._prompts = set()

    def use(self, conversation):
        """Keeps the prompt. Returns the tokens of the longest earlier prompt that it begins with, and of the rest."""
        digest, hit, total = hashlib.sha256(), 0, 0
        parts = [(conversation.system, conversation.tools), *conversation.messages]
        for part, total in zip(parts, itertools.accumulate(_sizes(conversation)), strict=True):
            digest.update(ascii(part).encode())
            if digest.digest() in self._prompts:
                hit = total
        self._prompts.add(digest.digest())
        return hit, total - hit
