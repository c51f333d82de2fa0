"""Runs the agent loop in verl's own Ray workers, for the V1 trainer and the older one, and writes what they made."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import ray
import tiny_model
import transfer_queue as tq
import verl
from hydra import compose, initialize_config_dir
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle

rows, here = json.loads(Path("rows.json").read_text()), Path.cwd()
settings = [
    f"actor_rollout_ref.model.path={tiny_model.save(here / 'model')}",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.n=2",
    "actor_rollout_ref.rollout.temperature=0.7",
    f"actor_rollout_ref.rollout.agent.agent_loop_config_path={here / 'agent_loops.yaml'}",
    "actor_rollout_ref.rollout.agent.default_agent_loop=rollstream",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
    new, old = (compose("ppo_trainer", [*settings, f"trainer.use_v1={it}"]) for it in (True, False))
columns = {name: [row[name] for row in rows] for name in rows[0]}

ray.init(num_cpus=16, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
client = LLMServerClient(new, get_router_handle(servers=dict.fromkeys(sys.argv[1:])))

arrays = {name: np.array([None, *values], dtype=object)[1:] for name, values in columns.items()}
batch = verl.DataProto(non_tensor_batch=arrays)
padded = ray.get(ray.remote(AgentLoopWorker).remote(old, client).generate_sequences.remote(batch[:-1])).batch
result = {
    "old": {name: padded[name].tolist() for name in ("input_ids", "attention_mask", "response_mask", "rm_scores")}
}

tq.init(new.transfer_queue)
worker = AgentLoopWorkerTQ.remote(new, client)
ray.get(worker.generate_sequences.remote(get_tensordict(columns, {"global_steps": 8})))
while any(tq.kv_list().get("train", {}).get(it, {}).get("status") in (None, "running") for it in columns["uid"]):
    time.sleep(0.1)
result["tags"] = tags = tq.kv_list()["train"]
keys, fields = sorted(tags.keys() - columns["uid"]), ["input_ids", "loss_mask", "rm_scores", "routed_experts"]
stored = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=fields)
result["new"] = {key: {name: stored[name][at].tolist() for name in fields} for at, key in enumerate(keys)}
Path("result.json").write_text(json.dumps(result))
ray.shutdown()
