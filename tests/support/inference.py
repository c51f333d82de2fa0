"""A stand-in for vLLM 0.36 or SGLang 1.0 under a trainer: slots, pauses, weight versions and routed experts.

Its tokens are bytes, and END closes a message. It follows vLLM's entrypoints/openai/chat_completion and
entrypoints/rl/online, and SGLang's srt/entrypoints/openai/serving_chat.py. Both are paused by vLLM's routes.
"""

import asyncio
import base64
import io
import itertools
import json
import struct
import threading
import time
import urllib.request
import zlib
from dataclasses import dataclass, field

from aiohttp import web

END = 256
STEP_SECONDS = 0.02
LAYERS, TOP_K = 3, 2


def digest(texts):
    return f"{zlib.crc32(json.dumps(texts).encode()):08x}"


def write_as_asked(request):
    """A prompt starts with the length of its answer. The answer starts with a digest of all the prompts so far."""
    prompts = [message["content"] for message in request["messages"] if message["role"] == "user"]
    length = prompts[-1].split()[0]
    return {"content": digest(prompts).ljust(int(length) if length.isdigit() else 0, ".")}


def conversation(*lengths, name="", right=True):
    """A row of several turns for `write_as_asked`. The reward `contains` gives it 1 if it is `right`."""
    prompts = [f"{length} {name}" for length in lengths]
    return {"prompt": prompts[0], "followups": prompts[1:], "answer": digest(prompts) if right else "never"}


def calling(*texts, system=None, **more):
    """The puppet's code for a call. The texts are the user's and the assistant's in turn."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return f"call({ {'messages': messages, **more}!r})"


def render(message):
    """The chat template. Like real ones, it writes a call's arguments anew, and leaves out the call's id."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    calls = [[it["function"]["name"], json.loads(it["function"]["arguments"])] for it in message.get("tool_calls", [])]
    return [*(text + (json.dumps(calls) if calls else "")).encode(), END]


def logprob_of(token):
    return struct.unpack("f", struct.pack("f", -(token + 1) / 97))[0]


def experts_of(tokens):
    import numpy as np

    return (np.array(tokens)[:, None, None] + np.arange(LAYERS * TOP_K).reshape(LAYERS, TOP_K)) % 128


@dataclass(eq=False)
class Served:
    request: dict
    session: str | None
    prompt: list
    completion: list = field(default_factory=list)
    versions: list = field(default_factory=list)
    """One for each token of the completion."""
    outcome: str = "dropped"
    """Or else "answered" or "aborted". It is "dropped" until then, and stays so if the client leaves."""


class InferenceServer:
    def __init__(self, kind="vllm", slots=1000, tokens_a_step=10**6, reply=write_as_asked, **flags):
        """The flags are `version`, `experts`, and SGLang's `return_ids`."""
        self.kind, self.slots, self.tokens_a_step, self.reply, self.flags = kind, slots, tokens_a_step, reply, flags
        self.version, self.mode = flags.get("version", "default"), None
        self.log, self.open_calls, self.refusals = [], set(), 0
        self.busy = []
        """The start and the end of each time that a slot generated."""
        self._call_numbers = itertools.count()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pause("abort")
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def post(self, path, **body):
        request = urllib.request.Request(self.origin + path, json.dumps(body).encode())
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def pause(self, mode):
        self.post(f"/pause?mode={mode}")

    def resume(self, version=None):
        if version is not None:
            self.post("/update_weight_version", new_version=str(version))
        self.post("/resume")

    def seat(self, **client):
        harness = {"id": "chat", "command": None, "metadata": None}
        return {"model": "policy", "client": {"type": "train", "base_url": self.url, **client}, "harness": harness}

    @property
    def answered(self):
        return [served for served in self.log if served.outcome == "answered"]

    async def _start(self):
        self._free, self._resumed = asyncio.Semaphore(self.slots), asyncio.Event()
        self._resumed.set()
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/{action:pause|resume|update_weight_version|abort_request}", self._control)
        app.router.add_get("/{page:.*}", self._describe)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.origin = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.origin}/v1"

    async def _describe(self, _request):
        """What a router asks of a new server."""
        return web.json_response({"model_path": "policy", "served_model_name": "policy", "is_generation": True})

    async def _control(self, request):
        action = request.match_info["action"]
        if action == "update_weight_version":
            self.version = (await request.json())["new_version"]
        elif action != "resume":
            self.mode = request.query.get("mode", "abort")
            self._resumed.clear() if self.mode == "keep" else self._resumed.set()
            while self.mode == "abort" and self.open_calls:
                await asyncio.sleep(0.005)
        if action in ("resume", "abort_request"):
            self.mode = None
            self._resumed.set()
        return web.json_response({})

    async def _complete(self, http):
        request = await http.json()
        if self.mode == "abort":
            self.refusals += 1
            error = {"message": "The engine is paused.", "type": "ServiceUnavailableError", "code": 503}
            return web.json_response({"error": error}, status=503)
        if request.get("stream"):
            return web.json_response({"error": {"message": "This stand-in does not stream.", "code": 400}}, status=400)
        prompt = list(json.dumps(request["tools"]).encode()) if request.get("tools") else []
        for message in request["messages"]:
            prompt += [*f"<{message['role']}>".encode(), *render(message)]
        prompt += b"<assistant>"
        message = {"role": "assistant", **self.reply(request)}
        for call in message.get("tool_calls", []):
            call["id"] = f"chatcmpl-tool-{next(self._call_numbers)}"
        self.log.append(served := Served(request, http.headers.get("X-Session-ID"), prompt))
        self.open_calls.add(served)
        try:
            async with self._free:
                await self._generate(served, render(message))
        finally:
            self.open_calls.remove(served)
        reason = "abort" if served.outcome == "aborted" else "tool_calls" if message.get("tool_calls") else "stop"
        if reason == "abort":
            message = {"role": "assistant", "content": bytes(served.completion).decode(errors="replace")}
        return web.json_response(self._answer(served, message, reason))

    async def _generate(self, served, tokens):
        while len(served.completion) < len(tokens):
            await self._resumed.wait()
            if self.mode == "abort":
                served.outcome = "aborted"
                return
            began, new = time.monotonic(), tokens[len(served.completion) :][: self.tokens_a_step]
            served.completion += new
            served.versions += [self.version] * len(new)
            await asyncio.sleep(STEP_SECONDS if self.tokens_a_step < 10**6 else 0)
            self.busy.append((began, time.monotonic()))
        served.outcome = "answered"

    def _answer(self, served, message, reason):
        request, prompt, completion, spans = served.request, served.prompt, served.completion, []
        for version, same in itertools.groupby(served.versions):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": version, "start": start, "end": start + len(list(same))})
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        if request.get("logprobs"):
            choice["logprobs"] = {"content": [{"token": "t", "logprob": logprob_of(it)} for it in completion]}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
        answer = {"id": "c", "object": "chat.completion", "created": 0, "model": request["model"], "usage": usage}
        experts = experts_of((prompt + completion)[:-1]) if self.flags.get("experts") else None
        if self.kind == "vllm":
            if request.get("return_token_ids"):
                answer["prompt_token_ids"], choice["token_ids"] = prompt, completion
            choice["weight_versions"] = spans if request.get("return_weight_versions") else None
            if experts is not None:
                import numpy as np

                np.save(file := io.BytesIO(), experts.astype("uint8"))
                choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
            return answer | {"choices": [choice]}
        extension = {"input_ids": prompt, "output_ids": [completion]} if self.flags.get("return_ids") else {}
        if request.get("return_token_ids"):
            choice["prompt_token_ids"], choice["response_token_ids"] = prompt, completion
        if experts is not None and request.get("return_routed_experts"):
            extension["routed_experts"] = base64.b64encode(experts.astype("<i4").tobytes()).decode()
        metadata = {"weight_version": spans[-1]["version"] if spans else self.version, "weight_versions": spans}
        return answer | {"choices": [choice | {"matched_stop": END}], "metadata": metadata, "sglext": extension or None}
