"""The demo's scripted model. It is a few fixed rules, not a language model, and two of them are wrong on purpose."""

import json
import re
from typing import Any

from aiohttp import web

# A request's pattern, and the command that the rule runs for it.
RULES = {
    r"How many lines does (\S+) have": "wc -l < {0}",
    r"How many words are in (\S+?)\?": "wc -w < {0}",
    r"Append the line '(\w+)' to (\S+)\. How many lines": "echo {0} >> {1} && wc -l < {1}",
    r"Add up the numbers in (\S+)\.": "awk '{{ sum += $1 }} END {{ print sum }}' {0}",
    # Wrong where the numbers differ in length: it sorts them as text.
    r"What is the largest number in (\S+?)\?": "sort {0} | tail -n 1",
    # Wrong where equal lines are apart: it does not sort first.
    r"How many different lines are in (\S+?)\?": "uniq {0} | wc -l",
    r"How many lines of (\S+) mention (\w+)": "grep -c {1} {0}",
    r"Go into the folder (\w+)": "cd {0} && ls",
    r"How many files are in the folder you are in": "ls | wc -l",
    r"Keep the number (\d+) in the shell variable (\w+)": "{1}={0} && echo ${1}",
    r"Multiply the shell variable (\w+) by (\d+)": "echo $(({0} * {1}))",
    r"Remove the lines that mention (\w+) from (\S+)\.": "grep -v {0} {1} > kept && mv kept {1} && wc -l < {1}",
}


def next_message(messages: list[dict[str, Any]]) -> dict[str, Any]:
    last = messages[-1]
    if last["role"] == "tool":
        return {"role": "assistant", "content": f"The result is {' '.join(last['content'].split())}."}
    for pattern, command in RULES.items():
        if match := re.match(pattern, str(last["content"])):
            function = {"name": "bash", "arguments": json.dumps({"command": command.format(*match.groups())})}
            call = {"index": 0, "id": f"call_{len(messages)}", "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": "assistant", "content": "I am the scripted demo model, and have no rule for this."}


async def handle(request: web.Request) -> web.Response:
    asked = await request.json()
    message = next_message(asked["messages"])
    # Words stand in for tokens.
    usage = {"prompt_tokens": len(str(asked["messages"]).split()), "completion_tokens": len(str(message).split())}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    answer = {"id": "scripted", "created": 0, "model": asked["model"], "usage": usage}
    if not asked.get("stream"):
        return web.json_response(answer | {"object": "chat.completion", "choices": [choice | {"message": message}]})
    event = json.dumps(answer | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]})
    return web.Response(text=f"data: {event}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
