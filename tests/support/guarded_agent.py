"""An agent on the official ACP SDK that demands authentication, has modes and options, and replies with its state."""

import asyncio
import json

import acp
from acp import schema

MODES = [schema.SessionMode(id=name, name=name) for name in ("ask", "plan")]


def choices(*values):
    return [schema.SessionConfigSelectOption(value=value, name=value) for value in values]


class Agent:
    def __init__(self):
        self.state = {"model": "small", "effort": "low", "fast": False, "mode": "ask"}

    def on_connect(self, client):
        self.client = client

    def options(self):
        def select(name, options):
            return schema.SessionConfigOptionSelect(id=name, name=name, current_value=self.state[name], options=options)

        group = schema.SessionConfigSelectGroup(group="all", name="All", options=choices("small", "large"))
        fast = schema.SessionConfigOptionBoolean(id="fast", name="fast", current_value=self.state["fast"])
        efforts = choices("low", "high") if self.state["model"] == "large" else choices("low")
        return [select("effort", efforts), select("model", [group]), *([fast] if self.shows_booleans else [])]

    async def initialize(self, protocol_version, client_capabilities, client_info, **_):
        self.state["client"] = f"{client_info.name} {client_info.version}"
        self.shows_booleans = client_capabilities.session.config_options.boolean is not None
        return schema.InitializeResponse(
            protocol_version=1, auth_methods=[schema.AuthMethodAgent(id="key", name="Key")]
        )

    async def authenticate(self, method_id, **_):
        self.state["signed_in"] = method_id

    async def new_session(self, **_):
        if "signed_in" not in self.state:
            raise acp.RequestError.auth_required()
        modes = schema.SessionModeState(current_mode_id="ask", available_modes=MODES)
        return schema.NewSessionResponse(session_id="s", modes=modes, config_options=self.options())

    async def set_session_mode(self, mode_id, **_):
        self.state["mode"] = mode_id

    async def set_config_option(self, config_id, value, **_):
        self.state |= {config_id: value, "mode": "ask"}
        return schema.SetSessionConfigOptionResponse(config_options=self.options())

    async def prompt(self, session_id, **_):
        reply = schema.AgentMessageChunk(content=schema.TextContentBlock(text=json.dumps(self.state)))
        await self.client.session_update(session_id=session_id, update=reply)
        return schema.PromptResponse(stop_reason="end_turn")


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
