"""OpenClaw. Its ACP program is a client of OpenClaw's own server, so each rollout starts that server first."""

import asyncio
import secrets
import socket
from collections.abc import Sequence

from ...configs.presets import PiConfig
from ..failures import SetupError
from ..harnesses.acp import AcpSession, Dialect
from ..harnesses.base import HarnessSession, SessionContext
from ..host.process import LiveProcess, describe_exit
from .base import KEY_VARIABLE, PROVIDER, LaunchContext, LaunchPlan, Preset
from .packages import Npm
from .pi import models_file

READY = b"[gateway] ready"
_SWITCHED_ON = (
    "OPENCLAW_HIDE_BANNER",
    "OPENCLAW_SUPPRESS_NOTES",
    "OPENCLAW_DISABLE_BONJOUR",
    "DO_NOT_TRACK",
    "NO_COLOR",
)


class _Session(AcpSession):
    server: LiveProcess

    async def shut_down(self) -> None:
        try:
            await super().shut_down()
        finally:
            await self.server.stop(patience=0.5)


class OpenClaw(Preset[PiConfig]):
    config_type = PiConfig
    program = "openclaw"
    skills_folder = ".openclaw/skills"
    packages = Npm("openclaw", "2026.9.6", ["openclaw@2026.9.6"], as_of="2026-12-25", node=(24, 16))

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        models = models_file(launch, self.config, f"${{{KEY_VARIABLE}}}")
        provider = models["providers"][PROVIDER]
        provider["request"] = {"allowPrivateNetwork": True}
        provider["models"][0].setdefault("name", launch.model)
        defaults = {
            "workspace": launch.context.box.workspace,
            "skipBootstrap": True,
            "heartbeat": {"every": "0m"},
            "sandbox": {"mode": "off"},
            "model": {"primary": f"{PROVIDER}/{launch.model}"},
            "utilityModel": "",
        }
        servers = {
            name: server | ({"transport": "streamable-http"} if "url" in server else {})
            for name, server in launch.mcp_table().items()
        }
        config = {
            "gateway": {"mode": "local", "bind": "loopback", "auth": {"mode": "token", "token": secrets.token_hex(16)}},
            "update": {"checkOnStart": False},
            "agents": {"defaults": defaults},
            "tools": {"profile": "coding", "exec": {"host": "gateway", "mode": "full"}, "toolSearch": False},
            "models": models,
            "mcp": {"servers": servers},
        }
        return LaunchPlan(
            args=["acp", "--no-prefix-cwd"],
            env={
                "OPENCLAW_STATE_DIR": launch.path(".openclaw"),
                "OPENCLAW_CONFIG_PATH": launch.path(".openclaw/openclaw.json"),
                "OPENCLAW_GATEWAY_PORT": str(_free_port()),
                **dict.fromkeys(_SWITCHED_ON, "1"),
            },
            files={".openclaw/openclaw.json": self.settings(config)},
            mcp_in_config=True,
        )

    async def start(self, context: SessionContext, dialect: Dialect, argv: Sequence[str]) -> HarnessSession:
        ready, log = asyncio.get_running_loop().create_future(), context.transcript.stderr

        def on_output(data: bytes) -> None:
            log(data)
            if not ready.done() and READY.decode() in str(log):
                ready.set_result(None)

        session = _Session(context, self.config, dialect)
        command = [*self.argv(LaunchContext(context), self.program), "gateway", "run"]
        session.server = await context.box.open_process(command, context.env, on_output, on_output)
        await asyncio.wait([ready, session.server.exited], return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            # SetupError is retried, which helps if another program took the port.
            problem = f"OpenClaw's server {describe_exit(session.server.exited.result())}"
            raise SetupError(context.transcript.with_stderr(problem))
        return await session.start(argv)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
