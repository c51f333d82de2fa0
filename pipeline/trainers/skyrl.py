"""A generator for SkyRL 0.5."""

import asyncio
import logging
from collections import defaultdict
from statistics import fmean
from typing import Any

from ...schemas.samples import Sample
from ...schemas.trace import WireTrace
from .common import NothingToTrainOn, longest, row_of, run_rollout, samples_of, split, was_cut_short, why_no_samples

log = logging.getLogger(__name__)


class Generator:
    """Return it from `get_generator`. `step_wise` must equal SkyRL's `generator.step_wise_trajectories`."""

    def __init__(
        self, run_config: str, inference_engine_client: Any, *, step_wise: bool = False, redis: str | None = None
    ) -> None:
        from skyrl.train.generators.base import GeneratorInterface  # pyright: ignore[reportMissingImports]

        GeneratorInterface.register(type(self))
        self._run_config, self._redis = run_config, redis
        self._client, self._step_wise = inference_engine_client, step_wise

    async def generate(self, input_batch: Any) -> Any:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(self._rollout(input_batch, at)) for at in range(len(input_batch["prompts"]))]
        traces = [task.result() for task in running]
        ids, samples = input_batch.get("trajectory_ids") or [None] * len(traces), list(map(samples_of, traces))
        failed = [trace for trace, its in zip(traces, samples, strict=True) if not its]
        if len(failed) == len(traces):
            raise NothingToTrainOn(f"no rollout of the batch can be trained on: {why_no_samples(failed[0])}")
        if failed:
            log.warning("%d rollouts cannot be trained on, such as %s", len(failed), why_no_samples(failed[0]))
        groups = [it and it.instance_id for it in ids]
        rewards = _rewards([trace.reward if its else None for trace, its in zip(traces, samples, strict=True)], groups)
        output: dict[str, Any] = defaultdict(list)
        for trace, its, trajectory, reward in zip(traces, samples, ids, rewards, strict=True):
            kept = (its if self._step_wise else [longest(its)]) if its else [None]
            for sample in kept:
                row = _row(trace, sample) | {"rewards": reward if sample is kept[-1] else 0.0}
                row |= {"trajectory_ids": trajectory, "is_last_step": sample is kept[-1]} if self._step_wise else {}
                for key, value in row.items():
                    output[key].append(value)
        output["rollout_expert_indices"] = _with_fillers(output["rollout_expert_indices"])
        return {**output, "rollout_metrics": {"generate/failed_rollouts": len(failed)}}

    async def _rollout(self, batch: Any, index: int) -> WireTrace:
        extras, metadata = batch["env_extras"][index] if batch.get("env_extras") else {}, batch.get("batch_metadata")
        sampling = batch.get("sampling_params") or {}
        return await run_rollout(
            self._run_config,
            self._redis,
            row_of(batch["prompts"][index], extras),
            base_url=f"{self._client.get_endpoint_url()}/v1",
            sampling={name: it for name, it in sampling.items() if name != "logprobs" and it is not None},
            # A step's rollouts are sampled by the weights that the step before it made.
            policy_version=metadata and max(0, metadata.global_step - 1),
        )


def _rewards(rewards: list[float | None], groups: list[str | None]) -> list[float]:
    """SkyRL needs a number for a failure too. The mean of the rest of its group leaves the baseline as it is."""
    known: dict[str | None, list[float]] = defaultdict(list)
    for group, reward in zip(groups, rewards, strict=True):
        known[group] += [] if reward is None else [reward]
    overall = fmean(reward for reward in rewards if reward is not None)
    return [fmean(known[group] or [overall]) if it is None else it for group, it in zip(groups, rewards, strict=True)]


def _row(trace: WireTrace, sample: Sample | None) -> dict[str, Any]:
    prompt, response, mask, logprobs = split(sample) if sample else ([0], [0], [0], [0.0])
    return {
        "prompt_token_ids": prompt,
        "response_ids": response,
        "loss_masks": mask,
        "rollout_logprobs": logprobs,
        "stop_reasons": "error" if not sample else "length" if was_cut_short(trace) else "stop",
        "rollout_expert_indices": sample and sample.routed_experts,
    }


def _with_fillers(experts: list[Any]) -> list[Any] | None:
    """If any row has routed experts, SkyRL wants some for each, even one that it does not train on."""
    example = next((it for it in experts if it is not None), None)
    return None if example is None else [example[:1] if it is None else it for it in experts]
