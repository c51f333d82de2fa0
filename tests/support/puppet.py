"""An ACP agent whose prompts are Python, run with the helpers below. Standard library only, so it starts quickly.

The variables PUPPET_START, PUPPET_NEW (before the session/new response), PUPPET_GREET (after it), PUPPET_CLOSE and
PUPPET_EXIT hold code for those moments. PUPPET_OFFERS holds capabilities, as JSON.
"""

import json
import os
import sys
import time

prompt_id = None
received = []


def raw(data):
    sys.stdout.buffer.write(data if isinstance(data, bytes) else data.encode() + b"\n")
    sys.stdout.buffer.flush()


def send(**message):
    raw(json.dumps({"jsonrpc": "2.0", **message}))


def update(kind, /, **fields):
    send(method="session/update", params={"sessionId": "s1", "update": {"sessionUpdate": kind, **fields}})


def say(text, **fields):
    update("agent_message_chunk", content={"type": "text", "text": str(text)}, **fields)


def meta(value, namespace="ns"):
    update("session_info_update", _meta={namespace: value})


def respond(stop_reason="end_turn", **fields):
    global prompt_id
    send(id=prompt_id, result={"stopReason": stop_reason, **fields})
    prompt_id = None


def receive():
    line = sys.stdin.readline()
    received.append(json.loads(line) if line else None)
    return received[-1]


def ask(method, **params):
    send(id="from-agent", method=method, params=params)
    return receive()


def write(path, text, mode="w"):
    with open(path, mode) as file:  # noqa: PTH123
        file.write(text)


def until(path):
    while not os.path.exists(path):  # noqa: PTH110
        time.sleep(0.02)


def until_cancelled():
    while (message := receive()) and message.get("method") != "session/cancel":
        pass
    respond("cancelled")


def call(body, path="/v1/chat/completions", key=None):
    """The gateway's status and body."""
    import http.client

    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    headers = {"Authorization": f"Bearer {key or os.environ['OPENAI_API_KEY']}"}
    connection.request("POST", path, body if isinstance(body, str) else json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def chat(text, **more):
    """The model's reply, or nothing: like many real agents, it carries on after a failed call."""
    status, body = call({"messages": [{"role": "user", "content": text}], **more})
    return json.loads(body)["choices"][0]["message"]["content"] if status == 200 else ""


def hook(name):
    exec(os.environ.get(f"PUPPET_{name}", ""), globals())


def serve():
    global prompt_id
    hook("START")
    while message := receive():
        method = message.get("method")
        if method == "initialize":
            closing = {"sessionCapabilities": {"close": {}}} if "PUPPET_CLOSE" in os.environ else {}
            offers = json.loads(os.environ.get("PUPPET_OFFERS", "{}"))
            send(id=message["id"], result={"protocolVersion": 1, "agentCapabilities": closing | offers})
        elif method == "session/new":
            hook("NEW")
            send(id=message["id"], result={"sessionId": "s1"})
            hook("GREET")
        elif method == "session/close":
            hook("CLOSE")
        elif method == "session/prompt":
            prompt_id = message["id"]
            exec(message["params"]["prompt"][-1]["text"], globals())
            if prompt_id is not None:
                respond()
    hook("EXIT")


if __name__ == "__main__":
    serve()
