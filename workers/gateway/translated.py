"""A call whose agent and endpoint speak different APIs. The answer is written in the agent's API as it arrives."""

from aiohttp import web

from ...schemas.encoding import encode
from ...schemas.messages import Message, ToolCall
from .apis.answer import Answer
from .apis.neutral import assistant
from .call import Call
from .delivery import Delivery
from .route import Route
from .tokens import training_request
from .translation import Translation


class Translated(Delivery):
    def __init__(self, translation: Translation, route: Route, call: Call, request: web.Request) -> None:
        exchange = translation.exchange(route.provider)
        if route.trains:
            exchange.encode = lambda body: encode(training_request(body))
        super().__init__(route, call, exchange, request)
        self._translation = translation
        call.left_out = translation.left_out

    def start(self, answer: Answer) -> None:
        super().start(answer)
        self._writer = self._call.api.writer_type(self._call.request, self._route.model)
        self._call.answer_id = self._writer.id
        self._reasoning_written = self._text_written = 0
        self._calls: list[ToolCall] = []

    def accept_event(self, forward: bool) -> None:
        super().accept_event(forward)
        self._write_new_pieces()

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
            call, tool = self._translation.call_for_agent(streamed.record())
            self._calls.append(call)
            self._writer.add_call(call, tool)

    async def flush(self) -> None:
        if self._call.answer.has_content:
            self._call.retried_failure = None
        if self._is_stream(None):
            await self._send_content(self._writer.take_events())

    def _is_stream(self, body: bytes | None) -> bool:
        return bool(self._call.request.get("stream"))

    def _last_content(self, body: bytes | None) -> tuple[Message, bytes]:
        answer = self._call.answer
        self._write_new_pieces(is_over=True)
        whole = self._writer.finish(answer.ending or ("tool_calls" if self._calls else "stop"), answer.usage)
        said = assistant(answer.text, answer.reasoning, self._calls)
        return said, self._writer.take_events() if self._is_stream(body) else encode(whole)
