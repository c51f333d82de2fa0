"""Trains SmolLM2-135M-Instruct with TRL's GRPO, on a CPU. It needs $REDIS_URL and a worker of each stage."""

import argparse
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from policy_server import serve
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollstream.pipeline import Run, TrlRollouts

WORDS = (
    "apple river cloud tiger piano garden silver window candle forest button rocket pepper castle ocean pencil "
    "winter bridge coffee ladder monkey island yellow hammer basket dragon mirror cookie engine flower jacket lemon"
)


class CheckedRollouts(TrlRollouts):
    """Checks the captured logprobs before each step, by having the trainer recompute those of one two-turn rollout."""

    difference = 0.0
    """The largest difference between a captured and a recomputed logprob at the last step."""

    def __call__(self, prompts: Any, trainer: Any) -> dict[str, list[Any]]:
        rows = super().__call__(prompts, trainer)
        row = next(row for row, trace in enumerate(self.traces) if len(trace.samples()) == 1 and len(trace.calls) == 2)
        ids, mask = torch.tensor([rows["prompt_ids"][row] + rows["completion_ids"][row]]), rows["env_mask"][row]
        with torch.no_grad():
            again = trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), len(mask))[0][
                0
            ]
        self.difference = float(((again - torch.tensor(rows["logprobs"][row])) * torch.tensor(mask)).abs().max())
        return rows


class Curve(TrainerCallback):
    def __init__(self, rollouts: CheckedRollouts) -> None:
        self._rollouts = rollouts

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            bar, difference = "#" * round(logs["reward"] * 40), self._rollouts.difference
            print(f"step {state.global_step:3}  logprobs within {difference:.0e}  reward {logs['reward']:.2f} {bar}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    serve(model, tokenizer, port=8123)
    with Run(Path(__file__).with_name("train.toml"), fresh=True) as run, run.feed("trainer") as feed:
        rollouts = CheckedRollouts(run, feed, task_of=lambda word: {"id": word, "word": word})
        config = GRPOConfig(
            max_steps=options.steps,
            num_generations=run.group_size,
            per_device_train_batch_size=2 * run.group_size,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            output_dir="runs/grpo-model",
        )
        trainer = GRPOTrainer(
            model,
            reward_funcs=rollouts.reward,
            rollout_func=rollouts,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": WORDS.split()}),
            processing_class=tokenizer,
            callbacks=[Curve(rollouts)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        feed.ack()


if __name__ == "__main__":
    main()
