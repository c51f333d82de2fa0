"""Pool. This preset has never been run against the real agent."""

import json

from ...configs.presets import PoolConfig
from .base import LaunchContext, LaunchPlan, Preset


class Pool(Preset[PoolConfig]):
    config_type = PoolConfig
    program = "pool"
    source = "github.com/poolsideai/pool at 1.0.15"
    tested = "untested"

    def declare(self, launch: LaunchContext) -> LaunchPlan:
        return LaunchPlan(
            args=["acp", "--sandbox", "disabled", "--settings", json.dumps(self.settings({}))],
            env={
                "POOLSIDE_API_KEY": launch.key,
                "POOLSIDE_STANDALONE_BASE_URL": launch.base_url,
                "POOLSIDE_STANDALONE_MODEL": launch.model,
                "XDG_CONFIG_HOME": launch.path(".config"),
                "XDG_STATE_HOME": launch.path(".local/state"),
            },
        )
