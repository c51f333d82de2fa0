"""An ACP agent for load tests. Its prompt is a JSON list: the name of a function in this file, then its arguments."""

import json
import os
import socket
import statistics
import sys
import time

from agent import http_request, notification, say, serve


def flood(kind, count):
    """Send `count` updates as fast as the worker reads them."""
    fields = {
        "agent_message_chunk": {"content": {"type": "text", "text": "word "}},
        "tool_call_update": {"toolCallId": "call", "status": "in_progress", "rawOutput": "a line of output"},
    }
    line = json.dumps({"jsonrpc": "2.0", **notification(kind, **fields[kind])}) + "\n"
    for _ in range(count // 500):
        sys.stdout.write(line * 500)


def drip(per_second, seconds):
    """Send chunks at a steady rate. Each chunk's text is the time at which it was sent."""
    for _ in range(per_second * seconds):
        say(f"{time.time()} ")
        time.sleep(1 / per_second)


def _first_byte(base_url, messages, *where):
    address, request = http_request(base_url, messages, *where)
    started, response = time.perf_counter(), b""
    with socket.create_connection(address) as connection:
        connection.sendall(request)
        while b"data:" not in response:
            response += connection.recv(2**16) or sys.exit(response)
        seconds = time.perf_counter() - started
        while connection.recv(2**16):
            pass
    return seconds


def converse(model_url, calls, history_bytes):
    """Make each model call twice, directly and through the gateway, and reply with the median difference in time.

    Each round adds a tool call and its result to the history.
    """
    messages, added = [{"role": "system", "content": "word " * (history_bytes // 5)}], []
    for number in range(calls):
        call = {"id": f"call-{number}", "type": "function", "function": {"name": "sh", "arguments": '{"line": "ls"}'}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": f"Add {number} and 1."}]
        direct = _first_byte(model_url, messages)
        added.append(_first_byte(os.environ["OPENAI_BASE_URL"], messages) - direct)
    say(json.dumps({"median": statistics.median(added), "last_bytes": len(json.dumps(messages))}))


def _tool_use(api, call_id, output):
    """Return one tool call and its result, as the messages of that API."""
    arguments = {"line": "ls"}
    if api == "messages":
        use = {"type": "tool_use", "id": call_id, "name": "sh", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": output}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    function = {"name": "sh", "arguments": json.dumps(arguments)}
    if api == "responses":
        call = {"type": "function_call", "call_id": call_id, **function}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": output}]
    call = {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
    return [call, {"role": "tool", "tool_call_id": call_id, "content": output}]


def translate(model_url, api, calls):
    """Like `converse`, but call the gateway in another API, with a history of 80 tool results of 1 KB."""
    outputs, added = [f"Add {number} and 1. {'word ' * 197}" for number in range(80)], []
    for number in range(calls):
        outputs.append(f"Add {number} and 1.")
        chat, other = (
            [it for n, text in enumerate(outputs) for it in _tool_use(name, f"call-{n}", text)]
            for name in ("chat", api)
        )
        direct = _first_byte(model_url, chat)
        added.append(
            _first_byte(os.environ["OPENAI_BASE_URL"], other, api, "input" if api == "responses" else api) - direct
        )
    say(json.dumps({"median": statistics.median(added), "last_bytes": len(json.dumps(other))}))


def perform(prompt):
    name, *arguments = json.loads(prompt)
    globals()[name](*arguments)


serve(perform)
