"""A minimal ACP agent that makes one streamed model call per turn. Run it with `python -S -E`."""

import _socket  # `socket` would slow start-up by 20%, which would make a runner's overhead look smaller.
import json
import os
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def notification(kind, **fields):
    return {"method": "session/update", "params": {"sessionId": "only", "update": {"sessionUpdate": kind, **fields}}}


def say(text):
    send(**notification("agent_message_chunk", content={"type": "text", "text": text}))


def http_request(base_url, messages, path="chat/completions", key="messages"):
    """Return the address to connect to and the bytes to send."""
    address, _, prefix = base_url.removeprefix("http://").partition("/")
    body = json.dumps({"model": "adder", "stream": True, key: messages}).encode()
    head = f"POST /{prefix}/{path} HTTP/1.0\r\nHost: {address}\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (b"127.0.0.1", int(address.partition(":")[2])), head.encode() + body


def ask_the_model(prompt, messages=[]):  # noqa: B006  # the session's history
    messages.append({"role": "user", "content": prompt})
    address, request = http_request(os.environ["OPENAI_BASE_URL"], messages)
    connection, response, words = _socket.socket(), b"", []
    connection.connect(address)
    connection.sendall(request)
    while received := connection.recv(2**16):
        response += received
    connection.close()
    for line in response.split(b"\n"):
        for choice in json.loads(line[5:])["choices"] if line.startswith(b"data: {") else ():
            if word := choice["delta"].get("content"):
                words.append(word)
                say(word)
    messages.append({"role": "assistant", "content": "".join(words)})
    send(**notification("session_info_update", _meta={"bench": {"messages": len(messages)}}))


def serve(answer):
    results = {
        "initialize": {"protocolVersion": 1},
        "session/new": {"sessionId": "only"},
        "session/prompt": {"stopReason": "end_turn"},
    }
    for request in map(json.loads, sys.stdin):
        if request["method"] == "session/prompt":
            answer(request["params"]["prompt"][-1]["text"])
        if "id" in request:
            send(id=request["id"], result=results.get(request["method"], {}))


if __name__ == "__main__":
    serve(ask_the_model)
