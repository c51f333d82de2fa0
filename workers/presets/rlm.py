"""RLM, an agent whose only tool is an IPython kernel.

Early versions read their settings from environment variables, and write their metrics to a file. Later versions read
the `_meta` of `session/new`, and report in `_meta`. This preset supplies both, and each version ignores the other form.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from ...configs.presets import PresetConfig
from ...schemas.encoding import decode, dig
from ..harnesses.acp import AcpSession, Dialect
from ..harnesses.base import HarnessSession, SessionContext
from .base import LaunchContext, LaunchPlan, Preset

RUNTIME_NAMESPACE = "ai.prime.rlm/runtime-v1"
SESSION_NAMESPACE = "ai.prime.rlm/session-v1"


class _Session(AcpSession):
    async def shut_down(self) -> None:
        await super().shut_down()
        transcript = self.context.transcript
        reported = dig(transcript.last_meta(SESSION_NAMESPACE) or await self._state(), "metrics")
        transcript.reports["agent_metrics"] = {
            name: float(value)
            for name, value in (reported.items() if isinstance(reported, dict) else ())
            if isinstance(value, int | float) and math.isfinite(value)
        }

    async def _state(self) -> Any:
        """Return the state file in which early versions write their metrics, or None if it is missing or invalid."""
        box = self.context.box
        found = await box.run(["sh", "-c", 'cat "$0"/sessions/*/meta.json', self.context.env["RLM_HOME"]], timeout=10)
        with contextlib.suppress(ValueError):
            return decode(found.stdout)


class Rlm(Preset[PresetConfig]):
    config_type = PresetConfig
    takes_images = False
    program = "rlm"
    source = "github.com/PrimeIntellect-ai/nano-rlm at 83ef01f"

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        policy = self.config.settings
        runtime = {
            "session_id": "rollout",
            "model": launch.model,
            # RLM need not retry, because the gateway already does.
            "provider": {"base_url": launch.base_url, "api_key": launch.key, "max_retries": 0},
            "policy": policy,
            "skills": [],
            "kernel_env": {},
            **dict.fromkeys(("system_prompt_path", "append_to_system_prompt", "search_api_key")),
        }
        return LaunchPlan(
            args=["--acp"],
            env={
                "RLM_HOME": launch.path(".rlm"),
                "RLM_BASE_URL": launch.base_url,
                "RLM_API_KEY": launch.key,
                "RLM_MODEL": launch.model,
                "RLM_SDK_MAX_RETRIES": "0",
                **{
                    f"RLM_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
                    for name, value in policy.items()
                },
            },
            # RLM stops its kernel before it reports its metrics, so `session/close` can be slow.
            dialect=Dialect(session_meta={RUNTIME_NAMESPACE: runtime}, close_seconds=20),
        )

    async def start(self, context: SessionContext, dialect: Dialect, argv: Sequence[str]) -> HarnessSession:
        return await _Session(context, self.config, dialect).start(argv)
