"""Adds calls with token ids to the message tree, so that each path from a root to a leaf is what the model saw."""

from array import array
from typing import NamedTuple

from ...schemas.messages import Message, Node
from .tokens import Tokens
from .tree import MessageTree


class _Tip(NamedTuple):
    """The end of a sample: its last node, its number of messages, and all of its token ids."""

    node: int
    messages: int
    token_ids: "array[int]"


class Sequences:
    """Joins calls into samples, which are token sequences for training.

    Tokens are stored only on the nodes of the model's answers. So two samples may share a prompt's nodes, but they
    never share a token.
    """

    def __init__(self, tree: MessageTree) -> None:
        self._tree = tree
        self._tips: list[_Tip] = []

    def add(self, messages: list[Message], said: Message, tokens: Tokens) -> int:
        """Add a call, and return the node of its answer.

        The call extends the longest sample whose token ids are a prefix of its prompt's. If there is none, it starts a
        sample.
        """
        prompt = array("q", tokens.prompt)
        extended = [tip for tip in self._tips if prompt[: len(tip.token_ids)] == tip.token_ids]
        tip = max(extended, key=lambda tip: len(tip.token_ids), default=None)
        if tip:
            self._tips.remove(tip)
        unsampled = tokens.prompt[len(tip.token_ids) if tip else 0 :]
        node = Node(
            parent=self._tree.add(messages[tip.messages :], tip.node) if tip else self._tree.add(messages),
            sampled=True,
            message=said,
            token_ids=unsampled + tokens.completion,
            mask=[False] * len(unsampled) + [True] * len(tokens.completion),
            logprobs=tokens.logprobs,
        )
        self._tips.append(_Tip(self._tree.append(node), len(messages) + 1, prompt + array("q", tokens.completion)))
        return self._tips[-1].node
