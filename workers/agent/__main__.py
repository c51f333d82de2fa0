"""An ACP agent that gives its model a shell and the tools of the session's MCP servers.

Usage: python FOLDER [TOOL_TIMEOUT [--ask] [--chat]], with the gateway's OPENAI_ variables. With --ask, it asks for
permission before each tool call. With --chat, it has no shell and no default system prompt.
"""

import json
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .chat import ModelError, complete
    from .client import Cancelled, Client
    from .tools import Tools
else:  # Python runs this folder as a script, so relative imports do not work.
    from chat import ModelError, complete
    from client import Cancelled, Client
    from tools import Tools

SYSTEM_PROMPT = (
    "You work in a folder on a computer. Use the bash tool when it helps. "
    "When you are done, reply without calling it; your last message is your answer."
)
CAPABILITIES = {"promptCapabilities": {"image": True}, "mcpCapabilities": {"http": True, "sse": True}}
STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


class Session:
    def __init__(self, client: Client, session_id: str, tools: Tools, asks: bool) -> None:
        self._client = client
        self._id = session_id
        self._tools = tools
        self._asks = asks
        self._model_calls = 0
        system_prompt = SYSTEM_PROMPT if tools.has_shell else ""
        if path := os.environ.get("SYSTEM_PROMPT_FILE"):
            with open(path, encoding="utf-8", newline="") as file:
                system_prompt = file.read()
        self._messages: list[dict[str, Any]] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if path := os.environ.get("HISTORY_FILE"):
            with open(path, encoding="utf-8") as file:
                self._messages += json.load(file)

    def prompt(self, blocks: list[dict[str, Any]]) -> str:
        """Let the model call tools until it answers. Returns the stop reason."""
        self._messages.append({"role": "user", "content": _content(blocks)})
        try:
            while True:
                message, finish_reason = self._complete()
                if finish_reason in STOP_REASONS:
                    message.pop("tool_calls", None)
                if "tool_calls" not in message and not message["content"]:
                    # Send the empty message too. Otherwise the client would take the previous one as the reply.
                    self._say("content", "")
                self._messages.append(message)
                if "tool_calls" not in message:
                    return STOP_REASONS.get(finish_reason, "end_turn")
                self._run_tools(message["tool_calls"])
        except Cancelled:
            return "cancelled"

    def _complete(self) -> tuple[dict[str, Any], str]:
        """Call the model. If its answer breaks off, call it again for as long as the gateway asks for that."""
        while True:
            self._model_calls += 1
            try:
                return complete(self._client, self._messages, self._tools.definitions, self._say)
            except ModelError as error:
                if error.retry_after is None:
                    raise
                self._client.sleep(error.retry_after)

    def _say(self, field: str, text: str) -> None:
        kind = "agent_message_chunk" if field == "content" else "agent_thought_chunk"
        # Each model call is a message of its own, so that the text of one that broke off is not part of the reply.
        self._update(kind, content={"type": "text", "text": text}, messageId=f"{field}-{self._model_calls}")

    def _update(self, kind: str, /, **fields: Any) -> None:
        update = {"sessionUpdate": kind, **fields}
        self._client.send(method="session/update", params={"sessionId": self._id, "update": update})

    def _run_tools(self, calls: list[dict[str, Any]]) -> None:
        # Give every tool call a placeholder result first. If a cancel left a call without a result, the provider would
        # refuse the history.
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "[cancelled]"} for call in calls]
        self._messages += answers
        for call, answer in zip(calls, answers, strict=True):
            described = self._tools.describe(call)
            self._update("tool_call", **described, status="in_progress")
            if self._asks and not self._is_permitted(described):
                answer["content"], succeeded = "Permission to use this tool was denied.", False
            else:
                answer["content"], succeeded = self._tools.run(call)
            content = [{"type": "content", "content": {"type": "text", "text": answer["content"]}}]
            status = "completed" if succeeded else "failed"
            self._update("tool_call_update", toolCallId=call["id"], status=status, content=content)

    def _is_permitted(self, call: dict[str, Any]) -> bool:
        options = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
        request = {"sessionId": self._id, "toolCall": call, "options": options}
        return (
            self._client.ask("session/request_permission", request).get("outcome", {}).get("optionId") == "allow_once"
        )


def _content(blocks: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    text = "".join(block.get("text") or block.get("uri", "") for block in blocks if block.get("type") != "image")
    urls = [f"data:{block['mimeType']};base64,{block['data']}" for block in blocks if block.get("type") == "image"]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": text}, *images] if images else text


def main() -> None:
    tool_timeout = float(sys.argv[1]) if len(sys.argv) > 1 else 600
    client = Client()
    sessions: dict[str, Session] = {}
    for request in client.requests():
        method, params = request["method"], request.get("params", {})
        try:
            if method == "initialize":
                answer = {"result": {"protocolVersion": 1, "agentCapabilities": CAPABILITIES, "authMethods": []}}
            elif method == "session/new":
                session_id = os.urandom(8).hex()
                tools = Tools(
                    client, params["cwd"], params.get("mcpServers", []), tool_timeout, "--chat" not in sys.argv
                )
                sessions[session_id] = Session(client, session_id, tools, asks="--ask" in sys.argv)
                answer = {"result": {"sessionId": session_id}}
            elif method != "session/prompt":
                answer = {"error": {"code": -32601, "message": "Method not found"}}
            elif params["sessionId"] in sessions:
                answer = {"result": {"stopReason": sessions[params["sessionId"]].prompt(params["prompt"])}}
            else:
                answer = {"error": {"code": -32602, "message": "Unknown session"}}
        except (ModelError, OSError, Cancelled) as error:
            answer = {"error": {"code": -32603, "message": str(error)}}
        client.send(id=request["id"], **answer)


if __name__ == "__main__":
    main()
