"""A mock chat completions server that adds two numbers. It prints its port. Usage: model.py SECONDS_PER_CALL

It answers "Add 2 and 3." with "The sum is 5". If the prompt says "Pad with N bytes.", N bytes of filler come first.
"""

import asyncio
import re
import socket
import sys

import msgspec
from aiohttp import web

DELAY = float(sys.argv[1])


def pieces(prompt):
    padding = re.search(r"Pad with (\d+) bytes", prompt)
    total = sum(map(int, re.search(r"Add (\d+) and (\d+)", prompt).groups()))
    return [*(["word " * (int(padding[1]) // 5)] if padding else []), "The ", "sum ", "is ", str(total)]


async def complete(request):
    asked = msgspec.json.decode(await request.read())
    words = pieces(str(asked["messages"][-1]["content"]))
    await asyncio.sleep(DELAY)
    usage = {"prompt_tokens": 10, "completion_tokens": len(words), "total_tokens": 10 + len(words)}
    common = {"id": "sum", "created": 0, "model": asked["model"]}
    if not asked.get("stream"):
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "".join(words)}}
        return web.json_response({**common, "object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [{"role": "assistant"}, *({"content": word} for word in words), {}]
    chunks = [{"choices": [{"index": 0, "delta": it, "finish_reason": None if it else "stop"}]} for it in deltas]
    chunks.append({"choices": [], "usage": usage})
    events = [*(msgspec.json.encode({**common, "object": "chat.completion.chunk", **it}) for it in chunks), b"[DONE]"]
    return web.Response(body=b"".join(b"data: %s\n\n" % event for event in events), content_type="text/event-stream")


app = web.Application(client_max_size=2**26)
app.router.add_post("/v1/chat/completions", complete)
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
print(listener.getsockname()[1], flush=True)
web.run_app(app, sock=listener, backlog=4096, access_log=None, print=None)
