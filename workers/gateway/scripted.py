"""The scripted model, for the demo and for checking agents.

It is a few fixed rules, not a language model, and two of them are wrong on purpose.
"""

import asyncio
import itertools
import json
import re
from typing import Any

from aiohttp import web

from ...schemas.encoding import dig, encode
from ...schemas.messages import Message, ToolCall, Usage
from .apis.base import Api
from .apis.neutral import Json, as_text, assistant

# Each rule is a pattern to find in the prompt, and the shell command to run for it.
RULES = {
    r"How many lines does (\S+) have": "wc -l < {0}",
    r"How many words are in (\S+?)\?": "wc -w < {0}",
    r"Append the line '(\w+)' to (\S+)\. How many lines": "echo {0} >> {1} && wc -l < {1}",
    r"Add up the numbers in (\S+)\.": "awk '{{ sum += $1 }} END {{ print sum }}' {0}",
    # Wrong on purpose if the numbers differ in length, because it sorts them as text.
    r"What is the largest number in (\S+?)\?": "sort {0} | tail -n 1",
    # Wrong on purpose if equal lines are not adjacent, because it does not sort first.
    r"How many different lines are in (\S+?)\?": "uniq {0} | wc -l",
    r"How many lines of (\S+) mention (\w+)": "grep -c {1} {0}",
    r"Go into the folder (\w+)": "cd {0} && ls",
    r"How many files are in the folder you are in": "ls | wc -l",
    r"Keep the number (\d+) in the shell variable (\w+)": "{1}={0} && echo ${1}",
    r"Multiply the shell variable (\w+) by (\d+)": "echo $(({0} * {1}))",
    r"Remove the lines that mention (\w+) from (\S+)\.": "grep -v {0} {1} > kept && mv kept {1} && wc -l < {1}",
    r"Use the shell to multiply (\d+) by (\d+)": "echo $(({0} * {1}))",
}

STALL = "Think about this until you are cancelled"
"""A prompt that contains this text is never answered, for checking that an agent can be cancelled."""
NO_RULE = "I am the scripted demo model, and have no rule for this."
_SHELL_NAMES = ("bash", "exec_command", "shell", "terminal", "exec", "run_shell_command", "ipython")


def shell_call(tools: list[Json], command: str, call_id: str) -> ToolCall | None:
    """Return a call that runs the command with the agent's shell tool, or None if no tool looks like one."""
    for tool in sorted(tools, key=lambda tool: tool["name"].lower() not in _SHELL_NAMES):
        schema = dig(tool, "parameters", "properties") or {}
        if parameter := next((name for name in ("command", "cmd", "code") if name in schema), None):
            value: Any = ["sh", "-c", command] if dig(schema, parameter, "type") == "array" else command
            if parameter == "code":
                value = f"import subprocess; print(subprocess.getoutput({command!r}))"
            required = dict.fromkeys(dig(tool, "parameters", "required") or (), "Run a command")
            return ToolCall(id=call_id, name=tool["name"], arguments=json.dumps(required | {parameter: value}))
    return None


def _since_last_answer(messages: list[Message]) -> list[Message]:
    """Return the messages after the model's last one, newest first.

    The last message alone is not enough, because agents add reminders and other messages around a prompt.
    """
    return list(itertools.takewhile(lambda message: message.role != "assistant", reversed(messages)))


def _text(messages: list[Message], role: str) -> str:
    return "\n".join(as_text(message.content or "") for message in messages if message.role == role)


def next_action(messages: list[Message], tools: list[Json]) -> str | ToolCall | None:
    """Return the model's next text or tool call, or None if no rule applies."""
    recent, call_id = _since_last_answer(messages), f"call_{len(messages)}"
    if any(message.role == "tool" for message in recent):
        return f"The result is {' '.join(_text(recent, 'tool').split())}."
    prompt = _text(recent, "user")
    if matches := [match for pattern in RULES if (match := re.search(pattern, prompt))]:
        first = min(matches, key=re.Match.start)
        return shell_call(tools, RULES[first.re.pattern].format(*first.groups()), call_id)
    if match := re.search(r"How many (\w+) are in stock", prompt):
        names = [tool["name"] for tool in tools if tool["name"].endswith("count_stock")]
        return ToolCall(id=call_id, name=names[0], arguments=json.dumps({"item": match[1]})) if names else None
    if "Which product did you work out" in prompt:
        return " ".join(["It was", *re.findall(r"The result is .*", _text(messages, "assistant"))])
    return None


async def answer(api: Api, request: web.Request) -> web.Response:
    asked = await request.json()
    messages = api.read_prompt(asked)
    if STALL in _text(_since_last_answer(messages), "user"):
        await asyncio.Event().wait()
    tools = api.read_tools(asked)
    action = next_action(messages, [tool.record() for tool in tools]) or NO_RULE
    said = assistant([], [], [action]) if isinstance(action, ToolCall) else assistant([action], [], [])
    # The usage counts words, since there is no tokenizer.
    usage = Usage(prompt_tokens=len(str(messages).split()), completion_tokens=len(str(said).split()))
    writer = api.writer_type(asked, asked["model"])
    body = writer.write_message(said, tools, "tool_calls" if said.tool_calls else "stop", usage)
    if asked.get("stream"):
        return web.Response(body=writer.take_events(), content_type="text/event-stream")
    return web.Response(body=encode(body), content_type="application/json")
