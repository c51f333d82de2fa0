"""Writes the mock model's answers to a real agent, in any API. A prompt says what the model does:
[[sh:COMMAND]], [[py:CODE]],
[[tool:END_OF_NAME ARGUMENTS]], [[say:TEXT]], [[fail:]] or [[stall:]]. After a tool, the model repeats its output."""

import itertools
import json
import re

from rollstream.schemas.messages import Message, ToolCall, Usage
from rollstream.workers.gateway.apis.chat import ChatApi
from rollstream.workers.gateway.apis.messages import MessagesApi
from rollstream.workers.gateway.apis.responses import ResponsesApi
from rollstream.workers.gateway.scripted import shell_call

from .model import Raw


class Director:
    def __init__(self, model):
        self.served = []
        self.without_tools = "A summary."
        self._model, self._numbers = model, itertools.count(1)
        model.answer = self.answer

    def answer(self, request):
        api = ResponsesApi() if "input" in request else MessagesApi() if "system" in request else ChatApi()
        messages, tools, number = (
            api.read_prompt(request),
            [it.record() for it in api.read_tools(request)],
            next(self._numbers),
        )
        news = list(itertools.takewhile(lambda message: message.role != "assistant", reversed(messages)))[::-1]
        outputs = " ".join(str(message.content) for message in news if message.role == "tool")
        orders = re.findall(r"\[\[(\w+):(.*?)\]\]", " ".join(self._text(message) for message in news), re.S)
        verb, text = orders[-1] if orders else ("say", f"Got {outputs}" if outputs else "Nothing to do.")
        if not tools:
            verb, text = "say", self.without_tools
        if verb == "fail":
            return Raw(400, json.dumps({"error": {"type": "invalid_request_error", "message": "directed to fail"}}))
        if verb == "stall":
            self._model.closing.wait()
        call = None
        if verb == "sh":
            call = shell_call(tools, text, f"call_{number}")
        elif verb == "py":
            call = ToolCall(id=f"call_{number}", name="ipython", arguments=json.dumps({"code": text}))
        elif verb == "tool":
            ending, _, arguments = text.partition(" ")
            names = [tool["name"] for tool in tools]
            name = next((name for name in names if re.sub(r"[._]+", "_", name).endswith(ending)), None)
            call, text = name and ToolCall(id=f"call_{number}", name=name, arguments=arguments), f"Only {names}"
        cached = None if isinstance(api, ChatApi) else 7
        self.served.append(Usage(prompt_tokens=100 + number, completion_tokens=10 + number, cached_input_tokens=cached))
        said = Message(role="assistant", tool_calls=[call]) if call else Message(role="assistant", content=text)
        return said, self.served[-1]

    @staticmethod
    def _text(message):
        parts = message.content if isinstance(message.content, list) else [{"text": message.content}]
        return " ".join(part.get("text") or "" for part in parts) if message.role == "user" else ""
