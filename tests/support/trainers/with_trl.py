"""One of several processes of TRL's GRPOTrainer. It takes two steps, and writes what it trained on."""

import json
import os
from pathlib import Path

import tiny_model
from datasets import Dataset
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from rollstream.pipeline import Run, TrlRollouts

rank, rows, seen = os.environ["RANK"], json.loads(Path("rows.json").read_text()), []
folder = tiny_model.save(f"model-{rank}")

with Run("run.toml") as run:
    rollouts = TrlRollouts(run, task_of=lambda prompt: rows[int(prompt)])

    def reward(completion_ids, **columns):
        seen.extend(zip(completion_ids, rollouts.reward(**columns), strict=True))
        return rollouts.reward(**columns)

    # Each step has one group of 4, so each process gets half of it.
    sizes = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 2}
    config = GRPOConfig(**sizes, use_cpu=True, bf16=False, ddp_backend="gloo", save_strategy="no", report_to=[])
    trainer = GRPOTrainer(
        folder,
        reward_funcs=reward,
        rollout_func=rollouts,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": list(map(str, range(len(rows))))}),
        processing_class=PreTrainedTokenizerFast.from_pretrained(folder),
    )
    trainer.train()
Path(f"result-{rank}.json").write_text(json.dumps([trainer.accelerator.num_processes, trainer.state.global_step, seen]))
