"""The tools that the model may call."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client
    from .shell import Shell
    from .tool_servers import Server
else:
    from shell import Shell

BASH = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in a shell that keeps its directory and variables between calls.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}


class Tools:
    def __init__(
        self, client: "Client", cwd: str, servers: list[dict[str, Any]], timeout: float, has_shell: bool
    ) -> None:
        self.has_shell = has_shell
        self.definitions = [BASH] if has_shell else []
        self._shell = Shell(client, cwd, timeout)
        self._served: dict[str, tuple[Server, str]] = {}
        for spec in servers:
            # Imported only if there is a server, because the import would slow every rollout's start.
            server: Server = __import__("tool_servers").Server(client, spec, timeout)
            for own_name, definition in server.tools():
                self._served[definition["function"]["name"]] = server, own_name
                self.definitions.append(definition)

    def describe(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that describe a tool call in an ACP update or a request for permission."""
        name, arguments = call["function"]["name"], _arguments(call)
        if name in self._served:
            return {"toolCallId": call["id"], "title": name, "kind": "other", "rawInput": arguments}
        command = _command(call)
        title = (command or "invalid call")[:200]
        return {"toolCallId": call["id"], "title": title, "kind": "execute", "rawInput": {"command": command}}

    def run(self, call: dict[str, Any]) -> tuple[str, bool]:
        """Run a tool call. Return its output, and whether it succeeded. Raises Cancelled."""
        if served := self._served.get(call["function"]["name"]):
            arguments = _arguments(call)
            return (
                ("The arguments must be a JSON object.", False)
                if arguments is None
                else served[0].call(served[1], arguments)
            )
        if not self.has_shell:
            return "There is no such tool.", False
        if (command := _command(call)) is None:
            others = f"The tools are {', '.join(self._served)} and" if self._served else "The only tool is"
            return f'{others} bash, and it takes {{"command": "..."}}.', False
        return self._shell.run(command)


def _arguments(call: dict[str, Any]) -> dict[str, Any] | None:
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _command(call: dict[str, Any]) -> str | None:
    command = (_arguments(call) or {}).get("command")
    return command if call["function"]["name"] == "bash" and isinstance(command, str) else None
