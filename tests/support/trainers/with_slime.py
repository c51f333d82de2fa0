"""Has slime's own rollout loop fill one batch, and writes it. slime is in no registry, so it must be on PYTHONPATH."""

import asyncio
import itertools
import json
import sys
from argparse import Namespace
from pathlib import Path

import tiny_model
from slime.rollout.sglang_rollout import generate_rollout_async
from slime.utils.http_utils import init_http_client
from slime.utils.types import Sample

from rollstream.pipeline.trainers.slime import keep_unequal

ADAPTER = "rollstream.pipeline.trainers.slime"


class Arguments(Namespace):
    def __getattr__(self, _name):
        """A flag that is not given."""


args = Arguments(
    **{"rollstream_config": "run.toml", "custom_generate_function_path": f"{ADAPTER}.generate"},
    **{"dynamic_sampling_filter_path": f"{ADAPTER}.keep_scored", "hf_checkpoint": tiny_model.save("model")},
    **{"sglang_router_ip": "127.0.0.1", "sglang_router_port": int(sys.argv[1]), "sglang_server_concurrency": 64},
    **{"rollout_num_gpus": 2, "rollout_num_gpus_per_engine": 1, "rollout_global_dataset": True},
    **{"rollout_batch_size": 2, "over_sampling_batch_size": 4, "n_samples_per_prompt": 2},
    **{"rollout_temperature": 0.7, "rollout_top_p": 1.0, "rollout_top_k": -1, "rollout_max_response_len": 99},
    **{"num_layers": 3, "moe_router_topk": 2},
)
rows, numbers = json.loads(Path("rows.json").read_text()), itertools.count()
groups = [[Sample(index=next(numbers), **row) for _ in range(2)] for row in rows]
init_http_client(args)
output, _ = asyncio.run(generate_rollout_async(args, 0, lambda _: groups))
samples = [sample for group in output.samples for rollout in group for sample in rollout]
names = ("rollout_id", "tokens", "response_length", "loss_mask", "reward", "weight_versions")
described = [
    {name: getattr(it, name) for name in names} | {"experts": it.rollout_routed_experts.tolist()} for it in samples
]
filters = [keep_unequal(args, [[Sample(reward=it)] for it in rewards]).keep for rewards in ([0, 1], [1, 1])]
assert filters == [True, False]
Path("result.json").write_text(json.dumps({"samples": described, "stragglers": [it.status.value for it in groups[-1]]}))
