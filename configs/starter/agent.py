"""An agent on the official ACP SDK. It asks the model, and runs the shell commands that the model calls for."""

import asyncio
import json
import os
import uuid
from subprocess import DEVNULL, PIPE, STDOUT

import acp
import aiohttp
from acp import schema

PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
TOOLS = [{"type": "function", "function": {"name": "shell", "description": "Run a command", "parameters": PARAMETERS}}]


class MyAgent:
    def __init__(self):
        self.sessions = {}
        self.turns = {}

    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        about = schema.Implementation(name="my-agent", version="0.1")
        return schema.InitializeResponse(protocol_version=acp.PROTOCOL_VERSION, agent_info=about)

    async def new_session(self, cwd, **_):
        session_id = uuid.uuid4().hex
        self.sessions[session_id] = []
        return schema.NewSessionResponse(session_id=session_id)

    async def prompt(self, session_id, prompt, **_):
        text = "".join(block.text for block in prompt if block.type == "text")
        self.sessions[session_id].append({"role": "user", "content": text})
        turn = self.turns[session_id] = asyncio.create_task(self.work(session_id))
        await asyncio.wait([turn])
        return schema.PromptResponse(stop_reason="cancelled" if turn.cancelled() else turn.result())

    async def cancel(self, session_id, **_):
        if turn := self.turns.get(session_id):
            turn.cancel()

    async def work(self, session_id):
        """One turn. It returns the stop reason. If it raises, the rollout is an error and gets no score."""
        messages = self.sessions[session_id]
        while True:
            message, finish_reason = await ask_model(messages)
            messages.append(message)
            if text := message.get("content"):
                chunk = schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))
                await self.client.session_update(session_id, chunk)
            if finish_reason == "length":
                return "max_tokens"
            if not message.get("tool_calls"):
                return "end_turn"
            for call in message["tool_calls"]:
                output = await self.use_tool(session_id, call)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})

    async def use_tool(self, session_id, call):
        start = schema.ToolCallStart(tool_call_id=call["id"], title="shell", kind="execute", status="in_progress")
        await self.client.session_update(session_id, start)
        output = await run_shell(call["function"]["arguments"])
        end = schema.ToolCallProgress(tool_call_id=call["id"], status="completed", raw_output=output)
        await self.client.session_update(session_id, end)
        return output


async def ask_model(messages):
    """rollstream sets these variables. They lead to its gateway, which records the call and holds the real key."""
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    request = {"model": os.environ["OPENAI_MODEL"], "messages": messages, "tools": TOOLS}
    # The gateway times out a silent provider, so this client needs no timeout of its own.
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout()) as http:
        response = await http.post(url, json=request, headers=headers)
        choice = (await response.json())["choices"][0]
    return choice["message"], choice["finish_reason"]


async def run_shell(arguments):
    try:
        command = json.loads(arguments)["command"]
    except (ValueError, KeyError, TypeError):
        return 'The tool takes {"command": "..."}.'
    # Our stdin and stdout carry the protocol, so the command must not inherit them.
    process = await asyncio.create_subprocess_shell(str(command), stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    output, _ = await process.communicate()
    return output.decode(errors="replace")[-10_000:]


if __name__ == "__main__":
    asyncio.run(acp.run_agent(MyAgent()))  # pyright: ignore[reportArgumentType]  # It defines only the methods it needs.
