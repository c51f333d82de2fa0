"""What the adapters share: a process's open runs, a trainer's row as a task, and a trace as what a trainer takes."""

import asyncio
import atexit
import threading
from collections.abc import Mapping
from typing import Any, Unpack

from ...schemas.samples import Sample
from ...schemas.trace import WireTrace
from ..training.blocking import Run
from ..training.group_options import GroupOptions

RETRY_ERRORS = 2

_runs: dict[tuple[str, str | None], Run] = {}
_opening = threading.Lock()


class NothingToTrainOn(RuntimeError):
    """A rollout failed, or has no tokens, and the trainer has no way to leave it out."""


def _open(config: str, redis: str | None) -> Run:
    with _opening:
        if (config, redis) not in _runs:
            run = _runs[config, redis] = Run(config, redis=redis)
            atexit.register(run.__exit__, None)
        return _runs[config, redis]


async def run_rollout(
    config: str, redis: str | None, row: Mapping[str, Any], **options: Unpack[GroupOptions]
) -> WireTrace:
    """Return the primary seat's trace. The process opens the run once, and any of its event loops may call this."""
    run = _runs.get((config, redis)) or await asyncio.to_thread(_open, config, redis)
    options = {"retry_errors": RETRY_ERRORS, **options, "group_size": 1}
    [episode] = await asyncio.wrap_future(run.start_rollouts(row, **options))
    return episode.traces[0]


def row_of(prompt: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row to submit. A prompt that is text is its `prompt`, and a conversation is its `messages`."""
    return _plain({**columns, "prompt" if isinstance(prompt, str) else "messages": prompt})


def _plain(value: Any) -> Any:
    """Turn arrays and tensors into lists. A row that was read from Parquet has them at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def samples_of(trace: WireTrace) -> list[Sample]:
    """Return the samples of a trace that has a reward, and otherwise none."""
    return trace.samples() if trace.reward is not None else []


def longest(samples: list[Sample]) -> Sample:
    """Return the sample with the most sampled tokens, for a trainer that takes only one of a rollout."""
    return max(samples, key=lambda sample: sum(sample.mask))


def split(sample: Sample) -> tuple[list[int], list[int], list[int], list[float]]:
    """Return the prompt's ids, and then the ids, the mask and the logprobs from the first sampled token on."""
    start = sample.mask.index(True)
    mask = list(map(int, sample.mask[start:]))
    return sample.token_ids[:start], sample.token_ids[start:], mask, sample.logprobs[start:]


def was_cut_short(trace: WireTrace) -> bool:
    """Return whether a budget or a limit on tokens ended the agent's work."""
    return trace.stop_condition != "agent_completed" or trace.calls[-1].finish_reason == "length"


def why_no_samples(trace: WireTrace) -> str:
    if not trace.ok:
        return f"{trace.errors[-1].type}: {trace.errors[-1].message} (rollout {trace.rollout.id})"
    lacking = 'it has no tokens or no reward; set client.type = "train" and a reward'
    return f"{trace.info.get('unfit_for_training') or lacking} (rollout {trace.rollout.id})"
