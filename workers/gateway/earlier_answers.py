"""Keeps the answers that a later request may continue, by naming one in `previous_response_id`."""

from typing import NamedTuple

from ...schemas.messages import Message
from .apis.neutral import PromptMessage, Tool
from .call import Call


class _Earlier(NamedTuple):
    node: int | None
    instructions: object
    conversation: list[PromptMessage]
    """Its messages without the instructions, if it was translated. The endpoint then has no copy of them."""
    tools: list[Tool]
    """The tools that those messages brought with them, such as the ones that a tool search found."""


class EarlierAnswers:
    def __init__(self) -> None:
        self._by_id: dict[str | None, _Earlier] = {}

    def keep(self, call: Call, node: int | None, said: Message) -> None:
        if call.answer.id and not call.is_translated:
            self._by_id[call.answer.id] = _Earlier(node, call.instructions, [], [])
        elif call.answer_id and call.request.get("store") is not False:
            conversation = [*call.conversation[call.system_count :], PromptMessage.of(said)]
            own = {tool.name for tool in call.api.read_tools({"tools": call.request.get("tools")})}
            tools = [tool for tool in call.tools if tool.name not in own]
            self._by_id[call.answer_id] = _Earlier(node, call.instructions, conversation, tools)

    def add_to(self, call: Call) -> None:
        """Give a call what it inherits from the answer that it names. Raises ValueError if it needs an unknown one."""
        earlier = self._by_id.get(previous_id := call.request.get("previous_response_id"))
        if earlier:
            call.parent = earlier.node
            call.tools = list({tool.name: tool for tool in (*call.tools, *earlier.tools)}.values())
            call.conversation[call.system_count : call.system_count] = earlier.conversation
            # With the same instructions as before, the tree already has that system message.
            call.messages = call.messages[call.system_count if earlier.instructions == call.instructions else 0 :]
        elif previous_id and call.is_translated:
            raise ValueError(f"previous_response_id {previous_id!r:.100} names no response of this rollout")
