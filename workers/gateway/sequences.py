"""Adds calls with token ids to the message tree, so that each path from a root to a leaf is what the model saw."""

from array import array
from typing import NamedTuple

from ...schemas.messages import Message, Node
from .apis.neutral import Json, Tool
from .call import Call
from .tokens import Tokens
from .tree import MessageTree, identity

_LEAVE_PROBABILITIES_ALONE = ("max_tokens", "max_completion_tokens", "stop", "stop_token_ids", "seed")


class _Tip(NamedTuple):
    """The end of a sample: its last node, all of its token ids, and what its last call sent and got."""

    node: int
    token_ids: "array[int]"
    sampled: int
    """How many of the ids the last call sampled."""
    messages: list[Message]
    said: Message
    tools: list[Tool]
    sampling: Json


class Sequences:
    """Joins calls into samples, which are token sequences for training.

    Tokens are stored only on the nodes of the model's answers. So two samples may share a prompt's nodes, but they
    never share a token.
    """

    def __init__(self, tree: MessageTree) -> None:
        self._tree = tree
        self._tips: list[_Tip] = []

    def add(self, call: Call, said: Message, tokens: Tokens) -> tuple[int, str | None]:
        """Add a call. Return the node of its answer and, if it starts a sample other than the first, the reason.

        The call extends the longest sample whose token ids are a prefix of its prompt's. A trainer recomputes a
        sample's logprobs with one temperature, so the sampling must also be the same.
        """
        prompt, messages = array("q", tokens.prompt), call.messages
        sampling = {key: it for key, it in (call.sampling or {}).items() if key not in _LEAVE_PROBABILITIES_ALONE}
        extended = [tip for tip in self._tips if prompt[: len(tip.token_ids)] == tip.token_ids]
        tip = max((it for it in extended if it.sampling == sampling), key=lambda it: len(it.token_ids), default=None)
        reason = None
        if tip:
            self._tips.remove(tip)
        elif self._tips:
            reason = "sampling_changed" if extended else _why_split(self._tips, call, prompt)
        known = len(tip.token_ids) if tip else 0
        node = Node(
            parent=self._tree.add(messages[len(tip.messages) + 1 :], tip.node) if tip else self._tree.add(messages),
            sampled=True,
            message=said,
            token_ids=tokens.prompt[known:] + tokens.completion,
            mask=[False] * (len(prompt) - known) + [True] * len(tokens.completion),
            logprobs=tokens.logprobs,
            experts=tokens.experts and tokens.experts.rows_from(max(0, known - 1)),
        )
        index, token_ids = self._tree.append(node), prompt + array("q", tokens.completion)
        self._tips.append(_Tip(index, token_ids, len(tokens.completion), messages, said, call.tools, sampling))
        return index, reason


def _without_system(messages: list[Message]) -> list[Message]:
    return messages[next((at for at, it in enumerate(messages) if it.role != "system"), 0) :]


def _is_continued(tip: _Tip, later: list[Message]) -> bool:
    earlier = [*_without_system(tip.messages), tip.said]
    return len(later) >= len(earlier) and all(
        old is new or identity(old) == identity(new) for old, new in zip(earlier, later, strict=False)
    )


def _why_split(tips: list[_Tip], call: Call, prompt: "array[int]") -> str:
    """Return why the call's prompt begins with no sample's ids. docs/samples.md explains each reason."""
    later = _without_system(call.messages)
    if not (tip := next((tip for tip in reversed(tips) if _is_continued(tip, later)), None)):
        answers = {identity(tip.said) for tip in tips}
        has_history = any(identity(message) in answers for message in later if message.role == "assistant")
        is_same_task = len(later) > 1 and any(_without_system(tip.messages)[:1] == later[:1] for tip in tips)
        return "agent_changed_history" if has_history or is_same_task else "new_conversation"
    if tip.messages[: -len(_without_system(tip.messages))] != call.messages[: -len(later)]:
        return "system_prompt_changed"
    if tip.tools != call.tools:
        return "tools_changed"
    answer_start = len(tip.token_ids) - tip.sampled
    if tip.said.reasoning_content:
        return "reasoning_rewritten"
    return "answer_rewritten" if prompt[:answer_start] == tip.token_ids[:answer_start] else "template_changed_history"
