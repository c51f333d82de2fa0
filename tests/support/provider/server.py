"""The HTTP server. It runs in a thread of its own, so a test may block or await."""

import asyncio
import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from .makers import PROFILES
from .script import Cut, ErrorInside, HttpError, Reply
from .state import ApiError, Memory, Request, new_id
from .usage import input_tokens

MAX_BODY_BYTES = 64 * 2**20


class StrictProvider:
    """`script(conversation)` returns a Reply, a text, an HttpError, an ErrorInside or a Cut. It may block.

    `apis` limits the APIs that are served. `model` picks one of the profile's `models` for `self.model`; requests may
    name any of them.
    """

    def __init__(self, profile, script, apis=None, model=None):
        self.profile = PROFILES[profile]
        self.script = script
        self.apis = tuple(api for api in apis or self.profile.apis if api in self.profile.apis)
        self.model = model or self.profile.models[0]
        if not self.apis or self.model not in self.profile.models:
            raise ValueError(f"{profile} has the APIs {list(self.profile.apis)} and the models {self.profile.models}")
        self.key = new_id("strict-key-")
        self._memory = Memory()
        self.requests = []
        self.refusals = []
        """The message of each error that the request caused, rather than the script."""
        self.losses = self._memory.losses
        """What the maker accepts with no error but then goes without, such as a field that it does not read."""
        self.served = []
        """The usage of each answer that was sent whole."""
        self.billed = []
        """The usage of each answer that the model wrote, also if it was cut off or nobody read it."""
        self._crashes = []

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.base_url = self.url_for(self.apis[0])
        self.query = self.profile.query(self.apis[0])
        self._scripts = ThreadPoolExecutor(256)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._scripts.shutdown(wait=False)
        if self._crashes:
            raise self._crashes[0]

    def url_for(self, api):
        """The URL that /chat/completions, /responses or /messages follows. Some makers have one for each API."""
        return self.origin + self.profile.prefixes(api)[0]

    def headers_for(self, api):
        return self.profile.headers(api, self.key)

    def _run(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener):
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=512).start()
        await self._closing.wait()
        await runner.cleanup()

    async def _handle(self, http):
        if http.method == "GET" and http.path.endswith("/models"):
            models = [{"id": name, "object": "model", "created": 0, "owned_by": "test"} for name in self.profile.models]
            return web.json_response({"object": "list", "data": models})
        body = None
        with contextlib.suppress(ValueError):
            body = json.loads(await http.read())
        request = Request(self.profile.route(http.path), http.path, http.headers.copy(), dict(http.query), body)
        self.requests.append(request)
        name = "messages" if request.api == "count_tokens" else request.api
        if http.method != "POST" or name not in self.apis:
            status, text = self.profile.not_found(request)
            self.refusals.append(f"{status} for {http.method} {http.path}")
            return web.Response(status=status, text=text, content_type=_type_of(text))
        api = self.profile.apis[name](request, self._memory)
        try:
            request.conversation = self._admit(request, api)
        except ApiError as error:
            self.refusals.append(error.message)
            return self._error(error, api)
        if request.api == "count_tokens":
            return web.json_response({"input_tokens": input_tokens(request.conversation)})
        try:
            outcome = await self._loop.run_in_executor(self._scripts, self.script, request.conversation)
            return await self._answer(http, api, Reply(outcome) if isinstance(outcome, str) else outcome)
        except Exception as error:
            # A client would retry the 500 and hide the mistake in the script, so leaving the `with` raises it.
            self._crashes.append(error)
            return self._error(ApiError(f"The test's script failed: {error!r}", 500), api)

    def _admit(self, request, api):
        self.profile.authenticate(request, self.key)
        if not isinstance(request.body, dict):
            raise ApiError("We could not parse the JSON body of your request.")
        self.profile.check_model(request)
        try:
            api.check()
            conversation = api.read()
            api.check_conversation(conversation)
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            # Every maker refuses a missing field or a wrong type, each in its own words.
            raise ApiError(f"The request has a missing field or a value of the wrong type: {error!r}") from error
        return conversation

    def _error(self, error, api, headers=None):
        return web.json_response(self.profile.error_body(error, api), status=error.status, headers=headers)

    async def _answer(self, http, api, outcome):
        if isinstance(outcome, HttpError):
            return self._error(self.profile.fault(outcome.kind), api, outcome.headers)
        if isinstance(outcome, ErrorInside):
            error, answer = self.profile.fault(outcome.kind), api.answer(outcome.after or Reply())
            sent = api.failed_stream(answer, error) if api.streams else api.failed_body(answer, error)
            if sent is None:
                return self._error(error, api)
            return await _send(http, api, _events(sent) if api.streams else _body(api, sent))
        is_cut = isinstance(outcome, Cut)
        answer = api.answer(outcome.reply if is_cut else outcome)
        self.billed.append(answer.usage)
        whole = _events(api.stream(answer)) if api.streams else _body(api, api.whole(answer))
        pieces = whole[: outcome.events if api.streams else 1] if is_cut else whole
        if pieces == whole:
            self.served.append(answer.usage)
        return await _send(http, api, pieces, drop=is_cut and not outcome.clean)


def _type_of(text):
    return "application/json" if text.startswith(("{", "[")) else "text/plain"


def _encode(value):
    # A lone surrogate has no UTF-8 form, and this handler writes it as JSON's escape.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _body(api, value):
    """In two halves, so that a Cut can stop between them."""
    data = api.padding + _encode(value)
    return [data[: len(data) // 2], data[len(data) // 2 :]]


def _events(events):
    """A string is a line as it stands. An object with a type is a named event."""
    return [
        f"{it}\n\n".encode()
        if isinstance(it, str)
        else (f"event: {it['type']}\n".encode() if "type" in it else b"") + b"data: " + _encode(it) + b"\n\n"
        for it in events
    ]


async def _send(http, api, pieces, drop=False):
    content_type = "text/event-stream; charset=utf-8" if api.streams else "application/json"
    response = web.StreamResponse(headers={"Content-Type": content_type})
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        for piece in pieces:
            await response.write(piece)
        if drop and http.transport:
            http.transport.close()
    return response
