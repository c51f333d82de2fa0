"""Pool. This declaration has never been run."""

import json

from ...configs.presets import PoolConfig
from .base import Launch, Preset, Site


class Pool(Preset[PoolConfig]):
    config_type = PoolConfig
    program = "pool"
    source = "github.com/poolsideai/pool at 1.0.15"
    tested = "untested"

    def declare(self, site: Site) -> Launch:
        return Launch(
            args=["acp", "--sandbox", "disabled", "--settings", json.dumps(self.settings({}))],
            env={
                "POOLSIDE_API_KEY": site.key,
                "POOLSIDE_STANDALONE_BASE_URL": site.base_url,
                "POOLSIDE_STANDALONE_MODEL": site.model,
                "XDG_CONFIG_HOME": site.path(".config"),
                "XDG_STATE_HOME": site.path(".local/state"),
            },
        )
