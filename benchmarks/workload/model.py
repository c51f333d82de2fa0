"""A mock chat completions server that adds two numbers. It prints its port. Usage: model.py SECONDS_PER_CALL

It answers "Add 2 and 3." with "The sum is 5". If the prompt says "Pad with N bytes.", N bytes of filler come first.
If it says "Stream N chunks.", filler makes the answer N chunks long, and they are written one by one, 50 a second.
If it says "Think first.", the streamed answer has reasoning. GET /v1/traffic gives the bytes of all calls and streams.
"""

import asyncio
import re
import socket
import sys
from collections import Counter

import msgspec
from aiohttp import web

DELAY = float(sys.argv[1])
SECONDS_PER_CHUNK = 0.02
traffic = Counter()


def pieces(prompt, count):
    padding = re.search(r"Pad with (\d+) bytes", prompt)
    total = sum(map(int, re.search(r"Add (\d+) and (\d+)", prompt).groups()))
    filler = ["word " * (int(padding[1]) // 5)] if padding else ["word "] * (count - 4)
    return [*filler, "The ", "sum ", "is ", str(total)]


async def write_slowly(request, events):
    """The event with the role goes with the first chunk, and the three that end the answer go with the last."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for data in [b"".join(events[:2]), *events[2:-4]]:
        await asyncio.sleep(SECONDS_PER_CHUNK)
        await response.write(data)
    await asyncio.sleep(SECONDS_PER_CHUNK)
    await response.write_eof(b"".join(events[-4:]))
    return response


async def complete(request):
    asked = msgspec.json.decode(await request.read())
    prompt = str(asked["messages"][-1]["content"])
    paced = re.search(r"Stream (\d+) chunks", prompt)
    words = pieces(prompt, int(paced[1]) if paced else 4)
    await asyncio.sleep(DELAY)
    usage = {"prompt_tokens": 10, "completion_tokens": len(words), "total_tokens": 10 + len(words)}
    common = {"id": "sum", "created": 0, "model": asked["model"]}
    if not asked.get("stream"):
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "".join(words)}}
        return web.json_response({**common, "object": "chat.completion", "choices": [choice], "usage": usage})
    thought = {"reasoning_content": "It is a sum."} if "Think first." in prompt else {}
    deltas = [{"role": "assistant", **thought}, *({"content": word} for word in words), {}]
    chunks = [{"choices": [{"index": 0, "delta": it, "finish_reason": None if it else "stop"}]} for it in deltas]
    chunks.append({"choices": [], "usage": usage})
    events = [*(msgspec.json.encode({**common, "object": "chat.completion.chunk", **it}) for it in chunks), b"[DONE]"]
    events = [b"data: %s\n\n" % event for event in events]
    traffic.update(requests=request.content_length, answers=sum(map(len, events)))
    if paced:
        return await write_slowly(request, events)
    return web.Response(body=b"".join(events), content_type="text/event-stream")


async def tell_traffic(_):
    return web.json_response(traffic.total())


app = web.Application(client_max_size=2**26)
app.router.add_post("/v1/chat/completions", complete)
app.router.add_get("/v1/traffic", tell_traffic)
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
print(listener.getsockname()[1], flush=True)
web.run_app(app, sock=listener, backlog=4096, access_log=None, print=None)
