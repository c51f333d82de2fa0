"""Prime Agent."""

import os

from ...configs.presets import PrimeAgentConfig
from ..failures import NotInstalled
from ..runtimes.base import Needs
from .base import KEY_VARIABLE, PROVIDER, LaunchContext, LaunchPlan, Preset
from .pi import models_file

MAX_SOCKET_PATH_BYTES = 107


class PrimeAgent(Preset[PrimeAgentConfig]):
    config_type = PrimeAgentConfig
    program = "prime-agent"
    source = "github.com/PrimeIntellect-ai/prime-agent at v0.8.0"

    def needs(self) -> Needs:
        return super().needs() + Needs.of_command([self.config.kernel_python or ""])

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        config = self.config
        # Prime Agent creates a socket with a name of this length in TMPDIR, which is next to HOME. If the path is too
        # long, the agent hangs without an error message.
        if len(launch.path(f"prime-agent-{os.getuid()}/worker-{'0' * 25}.sock").encode()) > MAX_SOCKET_PATH_BYTES:
            raise NotInstalled(
                "the box's path is too long for Prime Agent's sockets; start the worker with TMPDIR=/tmp"
            )
        args = ["--mode", "acp", "--provider", PROVIDER, "--model", launch.model, "--offline"]
        # Without its own daemon socket, the agent would connect to another rollout's daemon.
        args += ["--daemon-socket", launch.path("daemon.sock")]
        args += ["--autonomous"] if config.autonomous else []
        args += [word for gate in config.gates for word in ("--autonomous-gate", gate)]
        args += ["--autonomous-max-continuations", str(config.max_continuations)] if config.max_continuations else []
        # With `autoRefine` on, the agent periodically asks the model whether to refine itself.
        settings = {"autoRefine": {"enabled": False}}
        kernel = (
            {"PRIME_AGENT_KERNEL_PYTHON": launch.context.box.command([config.kernel_python])[0]}
            if config.kernel_python
            else {}
        )
        return LaunchPlan(
            args=args,
            env={"PRIME_AGENT_CODING_AGENT_DIR": launch.path(".prime"), "PRIME_AGENT_TELEMETRY": "0", **kernel},
            files={
                ".prime/models.json": models_file(launch, config, KEY_VARIABLE),
                ".prime/settings.json": self.settings(settings),
            },
        )
