"""A model's endpoint on loopback, whose answers a test decides."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from aiohttp import web

from .model_apis import write_answer

KEY = "provider-key-12345"
USAGE = {"prompt_tokens": 10, "completion_tokens": 4, "total_tokens": 14}


@dataclass
class Raw:
    """An answer as it goes on the wire. The body may be a generator of pieces."""

    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)


def stream_of(*pieces):
    return Raw(200, pieces[0] if len(pieces) == 1 and not isinstance(pieces[0], str) else pieces, SSE)


SSE = {"Content-Type": "text/event-stream"}


def event(delta=None, finish_reason=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": choices, **more}
    return f"data: {json.dumps(chunk)}\n\n"


def breaking_stream(text, ending):
    """A chat stream of the text and then `ending`, which is sent only once the gateway has passed the text on."""

    def pieces():
        sent, write = threading.Event(), web.StreamResponse.write

        async def writing(response, data):
            await write(response, data)
            if text.encode() in data:
                sent.set()

        with mock.patch.object(web.StreamResponse, "write", writing):
            yield event({"content": text})
            sent.wait(60)
        yield ending

    return stream_of(pieces())


def bash_call(command, call_id="call_1"):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return {"content": None, "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def last_text(request):
    return request["messages"][-1]["content"]


def _chat_answer(request, message):
    message = {"role": "assistant", **({"content": message} if isinstance(message, str) else message)}
    usage = message.pop("usage", USAGE)
    finish = message.pop("finish_reason", "tool_calls" if message.get("tool_calls") else "stop")
    if not request.get("stream"):
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        body = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": choices, "usage": usage}
        return Raw(200, json.dumps(body), {"Content-Type": "application/json"})
    text = message.get("content") or ""
    events = [event({"role": "assistant", "reasoning_content": message.get("reasoning_content")})]
    events += [event({"content": text[start : start + 16]}) for start in range(0, len(text), 16)]
    for index, call in enumerate(message.get("tool_calls", [])):
        arguments = call["function"]["arguments"]
        events.append(
            event({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        )
        for piece in (arguments[:5], arguments[5:]):
            events.append(event({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}))
    events.append(event({}, finish))
    if request.get("stream_options", {}).get("include_usage"):
        events.append(event(usage=usage))
    return Raw(200, "".join([*events, "data: [DONE]\n\n"]), SSE)


def render(path, request, said, usage):
    """The body of an answer that carries the Message, in the API of that path."""
    if path != "/chat/completions":
        return write_answer(path, request, said, usage)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in said.tool_calls or []
    ]
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.completion_tokens}
    counts["total_tokens"] = sum(counts.values())
    counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_input_tokens or 0}
    return _chat_answer(request, said.model_dump() | ({"tool_calls": calls} if calls else {}) | {"usage": counts}).body


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class Model:
    """`answer(request)` returns text, a chat message or a Raw; or, for any API, a Message and its usage."""

    def __init__(self, answer=last_text):
        self.answer = answer
        self.requests, self.headers, self.paths = [], [], []
        self.dropped = threading.Event()
        self.closing = threading.Event()
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                model.requests.append(request)
                model.headers.append(dict(self.headers))
                model.paths.append(self.path)
                answer = model.answer(request)
                if isinstance(answer, tuple):
                    body = render(self.path.removeprefix("/v1").partition("?")[0], request, *answer)
                    answer = Raw(200, body, SSE if request.get("stream") else {"Content-Type": "application/json"})
                raw = answer if isinstance(answer, Raw) else _chat_answer(request, answer)
                try:
                    self.send_response(raw.status)
                    for name, value in raw.headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    for piece in [raw.body] if isinstance(raw.body, str) else raw.body:
                        self.wfile.write(piece.encode())
                except OSError:
                    model.dropped.set()

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self.seat = {"model": "test-model", "client": {"base_url": self.url}}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stay_silent(self, _request):
        self.closing.wait()
        return ""

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
