"""Trains SmolLM2-135M-Instruct with asynchronous GRPO, on a CPU. It needs $REDIS_URL and a worker of each stage.

The next batch is sampled while the trainer learns from this one, so its tokens may be one version old.
"""

import argparse
import itertools
import statistics
from pathlib import Path
from typing import Any

import torch
from policy_server import PolicyServer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollstream.configs import load_config
from rollstream.pipeline import Group, Mixture, Run, Source
from rollstream.schemas import Sample

CONFIG = Path(__file__).with_name("train.toml")
WORDS = (
    "apple river cloud tiger piano garden silver window candle forest button rocket pepper castle ocean pencil "
    "winter bridge coffee ladder monkey island yellow hammer basket dragon mirror cookie engine flower jacket lemon"
)
HELD_OUT = (
    "anchor bottle camera desert eagle feather guitar helmet kitten magnet needle orange pillow rabbit saddle wallet"
)
CLIP = 0.2


def rows(words: str) -> list[dict[str, str]]:
    return [{"id": word, "word": word} for word in words.split()]


def held_out_reward() -> str:
    """These rollouts have a run of their own, so that they never reach the trainer's feed."""
    with Run(load_config(CONFIG, {"name": "grpo-held-out", "feeds": "[]"}), fresh=True) as run:
        started = [run.start_rollouts(row) for row in rows(HELD_OUT)]
        episodes = [episode for group in started for episode in group.result()]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return f"{statistics.fmean(rewards):.2f} over {len(rewards)} rollouts, with {len(episodes) - len(rewards)} errors"


def with_advantages(group: Group) -> list[tuple[Sample, float]]:
    """A failed rollout has no reward, and is left out of the baseline."""
    scored = [(trace, trace.reward) for trace in group.traces if trace.reward is not None]
    rewards = [reward for _, reward in scored]
    if len(set(rewards)) < 2:
        return []
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(sample, (reward - mean) / spread) for trace, reward in scored for sample in trace.samples()]


def loss_of(model: Any, samples: list[tuple[Sample, float]]) -> tuple[torch.Tensor, float]:
    """Return the loss, and the largest difference between a sampled logprob and the trainer's.

    With the same weights they must agree. For tokens that older weights sampled, their ratio corrects the gradient.
    """

    def padded(name: str) -> torch.Tensor:
        lists = [torch.tensor(getattr(sample, name)) for sample, _ in samples]
        return torch.nn.utils.rnn.pad_sequence(lists, batch_first=True)

    ids, mask, sampled = padded("token_ids"), padded("mask")[:, 1:], padded("logprobs")[:, 1:]
    logits = model.lm_head(model.model(ids).last_hidden_state[:, :-1][mask])
    ratio = (-torch.nn.functional.cross_entropy(logits, ids[:, 1:][mask], reduction="none") - sampled[mask]).exp()
    advantage = torch.tensor([advantage for _, advantage in samples])[:, None].expand_as(mask)[mask]
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    return loss, float(ratio.detach().log().abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    server = PolicyServer(model, AutoTokenizer.from_pretrained(options.model), port=8123)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    print("held-out reward before:", held_out_reward())
    with Mixture([Source(CONFIG, tasks=itertools.cycle(rows(WORDS)))], 2, max_staleness=1, fresh=True) as mixture:
        for step in range(options.steps):
            groups = mixture.batch(step)
            if samples := [pair for group in groups for pair in with_advantages(group)]:
                loss, difference = loss_of(model, samples)
                if step == 0:
                    print(f"sampled and recomputed logprobs differ by {difference:.0e} at most")
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            mixture.ack()
            mixture.pause()
            server.load(model, step + 1)
            mixture.unpause(step + 1)
            reward = statistics.fmean(it.reward for group in groups for it in group.traces if it.reward is not None)
            versions = " ".join(str(group.policy_versions) for group in groups)
            print(f"step {step:3}  sampled by {versions:17}  reward {reward:.2f} {'#' * round(reward * 40)}")
    print("held-out reward after:", held_out_reward())


if __name__ == "__main__":
    main()
