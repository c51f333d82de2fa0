"""A generate function for slime 0.3, and a filter for the groups that it makes."""

import asyncio
import copy
import math
from typing import Any

from ...configs.errors import UsageError
from ...schemas.samples import Sample
from ...schemas.trace import WireTrace
from .common import NothingToTrainOn, row_of, run_rollout, samples_of, split, was_cut_short, why_no_samples

ABORT_POLL_SECONDS = 0.1
# slime's other parameters shape the text of a bare completion, and would put end tokens into a chat's messages.
_SAMPLING = {
    **{name: name for name in ("temperature", "top_p", "top_k", "stop", "stop_token_ids")},
    "max_new_tokens": "max_tokens",
    "sampling_seed": "seed",
}


async def generate(args: Any, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False) -> list[Any]:
    """For `--custom-generate-function-path`. Returns one of slime's samples for each of the rollout's."""
    from slime.rollout.sglang_rollout import GenerateState  # pyright: ignore[reportMissingImports]

    if not getattr(args, "rollstream_config", None):
        raise UsageError("set rollstream_config to the run's config, in the file of slime's --custom-config-path")
    if not evaluation and "custom_params" in sampling_params:
        raise UsageError("a chat completion does not say which tokens top-p kept; set --rollout-top-p 1")
    running = asyncio.create_task(_rollout(args, sample, sampling_params))
    try:
        # Once its batch is full, slime aborts the servers' requests and waits for the rest. They would be made again.
        while not (await asyncio.wait([running], timeout=ABORT_POLL_SECONDS))[0]:
            if GenerateState(args).aborted:
                sample.status = sample.Status.ABORTED
                return [sample]
    finally:
        running.cancel()
    if samples := samples_of(trace := running.result()):
        return [_filled(args, sample, trace, it) for it in samples]
    if evaluation or not (args.dynamic_sampling_filter_path or "").startswith(f"{__name__}."):
        remedy = f"To drop such groups, pass --dynamic-sampling-filter-path {__name__}.keep_scored"
        raise NothingToTrainOn(why_no_samples(trace) + ("" if evaluation else f". {remedy}"))
    # With no reward at all, slime would ask its own reward model for one.
    sample.status, sample.reward = sample.Status.FAILED, math.nan
    return [sample]


def keep_scored(_args: Any, group: list[list[Any]], **_: Any) -> Any:
    """For `--dynamic-sampling-filter-path`. It drops a group that has a failed rollout."""
    return _verdict("failed" if _has_failed(group) else None)


def keep_unequal(_args: Any, group: list[list[Any]], **_: Any) -> Any:
    """Like `keep_scored`, and it also drops a group whose rewards are all equal."""
    is_equal = len({samples[0].reward for samples in group}) < 2
    return _verdict("failed" if _has_failed(group) else "equal_rewards" if is_equal else None)


def _has_failed(group: list[list[Any]]) -> bool:
    return any(samples[0].status == samples[0].Status.FAILED for samples in group)


def _verdict(reason_to_drop: str | None) -> Any:
    from slime.rollout.filter_hub.base_types import DynamicFilterOutput  # pyright: ignore[reportMissingImports]

    return DynamicFilterOutput(keep=not reason_to_drop, reason=reason_to_drop)


async def _rollout(args: Any, sample: Any, sampling_params: dict[str, Any]) -> WireTrace:
    from slime.utils.http_utils import get  # pyright: ignore[reportMissingImports]

    # The router removes the keys that ask for token ids, so calls go straight to its servers.
    servers = (await get(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/workers"))["workers"]
    return await run_rollout(
        args.rollstream_config,
        getattr(args, "rollstream_redis", None),
        row_of(sample.prompt, {"label": sample.label, **sample.metadata}),
        base_url=[f"{server['url']}/v1" for server in servers],
        sampling={_SAMPLING[name]: it for name, it in sampling_params.items() if name in _SAMPLING and it is not None},
    )


def _filled(args: Any, asked: Any, trace: WireTrace, sample: Sample) -> Any:
    filled, (_, response, mask, logprobs) = copy.copy(asked), split(sample)
    filled.rollout_id = asked.index if asked.rollout_id is None else asked.rollout_id
    filled.tokens, filled.response, filled.response_length = sample.token_ids, trace.last_reply, len(response)
    filled.loss_mask, filled.rollout_log_probs, filled.reward = mask, logprobs, trace.reward
    filled.status = asked.Status.TRUNCATED if was_cut_short(trace) else asked.Status.COMPLETED
    filled.weight_versions = [str(it) for it in dict.fromkeys(sample.token_versions) if it is not None]
    if (experts := sample.routed_experts) is not None:
        import torch  # pyright: ignore[reportMissingImports]

        filled.rollout_routed_experts = torch.from_numpy(experts).reshape(-1, args.num_layers, args.moe_router_topk)
    return filled
