"""Asks for rollouts with verifiers' own client, as prime-rl's orchestrator does, and writes what it read."""

import asyncio
import json
import sys
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.serve import EnvClient


async def main(address, url, held_url):
    client, result = EnvClient(address), {"episodes": []}
    await client.wait_for_server_startup(60)
    sampling = vf.SamplingConfig(temperature=0.7, extra_body={"cache_salt": "7"})

    def run(row, url=url):
        data = vf.WireTaskData(idx=0, **row).model_dump(mode="json")
        return client.run(TrainClientConfig(base_url=url, api_key_var="NO_KEY"), "step-7", sampling, data)

    rows = json.loads(Path("rows.json").read_text())
    held = asyncio.create_task(run(rows[0], held_url))
    for episode in await asyncio.gather(*map(run, rows)):
        [trace] = episode.traces
        branches = [[it.token_ids, it.sampled_mask, it.routed_experts.tolist()] for it in trace.branches if trace.ok]
        result["episodes"].append([episode.ok, trace.reward if trace.ok else trace.errors[-1].type, branches])
    held.cancel()
    try:
        await run(rows[0], "no url")
    except RuntimeError as error:
        result["refusal"] = str(error)
    await client.close()
    Path("result.json").write_text(json.dumps(result))


asyncio.run(main(*sys.argv[1:]))
