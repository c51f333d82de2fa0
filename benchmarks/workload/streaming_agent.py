"""An ACP agent that passes on each chunk of the model's answer as it reads it. Run it with `python -S -E`.

Each turn adds 10 KB to its history, as the output of a tool would.
"""

import http.client
import json
import os

from agent import say, serve

ADDRESS, _, PREFIX = os.environ["OPENAI_BASE_URL"].removeprefix("http://").partition("/")
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
OUTPUT = "one line of a file.\n" * 500
messages = []


def pieces_of(response):
    for line in response:
        if line.startswith(b"data: {") and (choices := json.loads(line[5:])["choices"]):
            yield choices[0]["delta"].get("content")


def converse(prompt):
    messages.append({"role": "user", "content": f"{prompt}\n{OUTPUT}"})
    connection, pieces = http.client.HTTPConnection(ADDRESS), []
    body = json.dumps({"model": "adder", "stream": True, "messages": messages})
    connection.request("POST", f"/{PREFIX}/chat/completions", body, HEADERS)
    for piece in filter(None, pieces_of(connection.getresponse())):
        say(piece)
        pieces.append(piece)
    connection.close()
    messages.append({"role": "assistant", "content": "".join(pieces)})


serve(converse)
