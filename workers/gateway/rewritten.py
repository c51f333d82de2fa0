"""A call whose answer is written anew in the agent's API as it arrives, instead of passing through."""

from collections.abc import Callable

from aiohttp import web

from ...schemas.encoding import encode
from ...schemas.messages import ToolCall
from .apis.answer import Answer
from .apis.neutral import Tool, assistant
from .call import Call
from .delivery import Delivery, Rest
from .exchange import Exchange
from .route import Route

CallForAgent = Callable[[ToolCall, str], tuple[ToolCall, Tool | None]]
"""It gets one of the model's calls, and an id to use if the call's own will not do."""


class Rewritten(Delivery):
    def __init__(
        self, route: Route, call: Call, exchange: Exchange, request: web.Request, call_for_agent: CallForAgent
    ) -> None:
        super().__init__(route, call, exchange, request)
        self._call_for_agent = call_for_agent

    def start(self, answer: Answer) -> None:
        super().start(answer)
        self._writer = self._call.api.writer_type(self._call.request, self._route.model)
        self._call.answer_id = self._writer.id
        self._reasoning_written = self._text_written = 0
        self._calls: list[ToolCall] = []

    def _write_new_pieces(self, is_over: bool = False) -> None:
        """Write the text that is new, and each tool call whose arguments are whole.

        Half a tool call is not written, because two of the APIs need its arguments as an object, and the text of a
        custom tool must first be taken out of one.
        """
        answer = self._call.answer
        if reasoning := "".join(answer.reasoning[self._reasoning_written :]):
            self._writer.add_reasoning(reasoning)
        if text := "".join(answer.text[self._text_written :]):
            self._writer.add_text(text)
        self._reasoning_written, self._text_written = len(answer.reasoning), len(answer.text)
        for streamed in answer.calls[len(self._calls) :]:
            if not is_over and not streamed.is_whole:
                break
            call, tool = self._call_for_agent(streamed.record(), f"call_{self._exchange.id_seed}{len(self._calls):02}")
            # The agent could not tell that a custom tool's text was cut off, and would run it.
            if tool and tool.kind == "custom" and answer.ending == "length" and not streamed.is_whole:
                break
            self._calls.append(call)
            self._writer.add_call(call, tool)

    def _new_events(self) -> bytes:
        if self._call.request.get("stream"):
            self._write_new_pieces()
        return self._writer.take_events()

    def _rest(self, body: bytes | None) -> Rest:
        answer = self._call.answer
        self._write_new_pieces(is_over=True)
        self._call.left_out.update(["pictures in the answer"] if answer.has_pictures else [])
        whole = self._writer.finish(answer.ending or ("tool_calls" if self._calls else "stop"), answer.usage)
        said = assistant(answer.text, answer.reasoning, self._calls)
        return (
            Rest(said, events=self._writer.take_events())
            if self._call.request.get("stream")
            else Rest(said, body=encode(whole))
        )
