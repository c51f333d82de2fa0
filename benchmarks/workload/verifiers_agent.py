"""The benchmark's agent, as a harness of verifiers."""

import json
import os

import verifiers.v1 as vf
from verifiers.v1 import acp

__all__ = ["Given"]


class Given(acp.ACPHarness[vf.HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def prepare_acp(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        env = {"OPENAI_BASE_URL": endpoint, "OPENAI_API_KEY": secret}
        return acp.ACPConfig(env, json.loads(os.environ["BENCH_AGENT"]), data.prompt)
