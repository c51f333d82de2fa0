"""An ACP agent with one tool, a shell. Usage: python FOLDER [TOOL_TIMEOUT], with the OPENAI_ variables set."""

import json
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .chat import ModelError, complete
    from .client import Cancelled, Client
    from .shell import Shell
else:  # Run as a folder, it has no package.
    from chat import ModelError, complete
    from client import Cancelled, Client
    from shell import Shell

SYSTEM_PROMPT = (
    "You work in a folder on a computer. Use the bash tool when it helps. "
    "When you are done, reply without calling it; your last message is your answer."
)
TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in a shell that keeps its directory and variables between calls.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}
STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


class Session:
    def __init__(self, client: Client, session_id: str, cwd: str, tool_timeout: float) -> None:
        self._client = client
        self._id = session_id
        self._shell = Shell(client, cwd, tool_timeout)
        system_prompt = SYSTEM_PROMPT
        if path := os.environ.get("SYSTEM_PROMPT_FILE"):
            with open(path, encoding="utf-8", newline="") as file:
                system_prompt = file.read()
        self._messages: list[dict[str, Any]] = [{"role": "system", "content": system_prompt}]

    def prompt(self, blocks: list[dict[str, Any]]) -> str:
        """Let the model call the shell until it answers. Returns the stop reason."""
        text = "".join(block.get("text") or block.get("uri", "") for block in blocks)
        self._messages.append({"role": "user", "content": text})
        try:
            while True:
                message, finish_reason = complete(self._client, self._messages, [TOOL], self._say)
                if finish_reason in STOP_REASONS:
                    message.pop("tool_calls", None)
                if "tool_calls" not in message and not message["content"]:
                    # An empty last message is the answer too; the one before it must not pass for it.
                    self._say("content", "")
                self._messages.append(message)
                if "tool_calls" not in message:
                    return STOP_REASONS.get(finish_reason, "end_turn")
                self._run_tools(message["tool_calls"])
        except Cancelled:
            return "cancelled"

    def _say(self, field: str, text: str) -> None:
        kind = "agent_message_chunk" if field == "content" else "agent_thought_chunk"
        self._update(kind, content={"type": "text", "text": text}, messageId=f"{field}-{len(self._messages)}")

    def _update(self, kind: str, /, **fields: Any) -> None:
        update = {"sessionUpdate": kind, **fields}
        self._client.send(method="session/update", params={"sessionId": self._id, "update": update})

    def _run_tools(self, calls: list[dict[str, Any]]) -> None:
        # Every call has an answer from the start, since a provider refuses a history where a cancel left one without.
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "[cancelled]"} for call in calls]
        self._messages += answers
        for call, answer in zip(calls, answers, strict=True):
            command = _command_of(call)
            described = {"toolCallId": call["id"], "title": (command or "invalid call")[:200], "kind": "execute"}
            self._update("tool_call", **described, status="in_progress", rawInput={"command": command})
            if command is None:
                answer["content"], succeeded = 'The only tool is bash, and it takes {"command": "..."}.', False
            else:
                answer["content"], succeeded = self._shell.run(command)
            content = [{"type": "content", "content": {"type": "text", "text": answer["content"]}}]
            status = "completed" if succeeded else "failed"
            self._update("tool_call_update", toolCallId=call["id"], status=status, content=content)


def _command_of(call: dict[str, Any]) -> str | None:
    try:
        command = json.loads(call["function"]["arguments"])["command"]
    except (ValueError, LookupError, TypeError):
        return None
    return command if call["function"]["name"] == "bash" and isinstance(command, str) else None


def main() -> None:
    tool_timeout = float(sys.argv[1]) if len(sys.argv) > 1 else 600
    client = Client()
    sessions: dict[str, Session] = {}
    for request in client.requests():
        method, params = request["method"], request.get("params", {})
        try:
            if method == "initialize":
                answer = {"result": {"protocolVersion": 1, "agentCapabilities": {}, "authMethods": []}}
            elif method == "session/new":
                session_id = os.urandom(8).hex()
                sessions[session_id] = Session(client, session_id, params["cwd"], tool_timeout)
                answer = {"result": {"sessionId": session_id}}
            elif method != "session/prompt":
                answer = {"error": {"code": -32601, "message": "Method not found"}}
            elif params["sessionId"] in sessions:
                answer = {"result": {"stopReason": sessions[params["sessionId"]].prompt(params["prompt"])}}
            else:
                answer = {"error": {"code": -32602, "message": "Unknown session"}}
        except (ModelError, OSError) as error:
            answer = {"error": {"code": -32603, "message": str(error)}}
        client.send(id=request["id"], **answer)


if __name__ == "__main__":
    main()
