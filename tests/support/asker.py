"""A small one-shot agent for the `command` harness. It makes model calls in a row, and prints the last answer.

Its prompt is JSON: `name` is what it asks about, `calls` is how many it makes, `stream` streams them, and `timeout` is
how long it waits for the next byte. If a call fails it prints "gave up", as if that were its answer.
"""

import json
import os
import socket
import sys


def ask(text, stream, timeout):
    _, _, address, prefix = os.environ["OPENAI_BASE_URL"].split("/")
    host, port = address.split(":")
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": text}], "stream": stream})
    head = f"POST /{prefix}/chat/completions HTTP/1.0\r\nAuthorization: Bearer {os.environ['OPENAI_API_KEY']}\r\n"
    with socket.create_connection((host, int(port)), timeout) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        answer = connection.makefile("rb").read().decode().partition("\r\n\r\n")[2]
    if not stream:
        return json.loads(answer)["choices"][0]["message"]["content"]
    events = [json.loads(line[5:]) for line in answer.splitlines() if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


def main():
    task = json.loads(sys.stdin.read())
    try:
        for number in range(task.get("calls", 1)):
            answer = ask(f"{task['name']} {number}", task.get("stream", False), task.get("timeout"))
    except (OSError, KeyError):
        answer = "gave up"
    print(answer, end="")


main()
