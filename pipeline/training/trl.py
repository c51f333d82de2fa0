"""Supplies rollouts to TRL's GRPOTrainer. This module imports neither TRL nor torch."""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...configs.errors import UsageError
from ...schemas.messages import Sample
from ...schemas.trace import WireTrace
from .blocking import Feed, Run

log = logging.getLogger(__name__)

REWARD_KEY = "rollstream_reward"


def _require_text(prompt: Any) -> str:
    if not isinstance(prompt, str):
        raise UsageError("the dataset's prompts are not text; pass task_of to convert each to a prompt or a row")
    return prompt


class TrlRollouts:
    """A rollout function for GRPOTrainer.

    Pass the instance as `rollout_func`, and its `reward` method as `reward_funcs`. `task_of` converts one of the
    dataset's prompts to the prompt or row to submit.
    """

    def __init__(self, run: Run, feed: Feed, task_of: Callable[[Any], str | Mapping[str, Any]] = _require_text) -> None:
        self._run, self._feed, self._task_of = run, feed, task_of
        self.traces: list[WireTrace] = []
        """The traces of the last batch, one for each row."""

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        # The trainer has finished its step on the previous batch, so that batch can be acknowledged.
        self._feed.ack()
        size, step = self._run.group_size, trainer.state.global_step
        runs = [prompts[start : start + size] for start in range(0, len(prompts), size)]
        if trainer.accelerator.num_processes > 1 or any(list(run) != [run[0]] * size for run in runs):
            raise UsageError(f"train in one process, with num_generations equal to the run's rollouts, which is {size}")
        # The ids have a random part, because a trainer restored from a checkpoint repeats steps with other weights.
        batch = f"step{step}-{uuid.uuid4().hex[:8]}"
        ids = [
            self._run.submit(self._task_of(run[0]), group=f"{batch}-{number}", policy_version=step)
            for number, run in enumerate(runs)
        ]
        found = self._wait_for(ids)
        self.traces = [trace for group in ids for trace in found[group]]
        return self._rows(trainer.processing_class.eos_token_id)

    def reward(self, **columns: Any) -> list[float | None]:
        """Return the batch's rewards.

        A rollout that cannot be trained on gets None, which keeps it out of its group's baseline.
        """
        return columns[REWARD_KEY]

    def _wait_for(self, ids: list[str]) -> dict[str, list[WireTrace]]:
        found: dict[str, list[WireTrace]] = {}
        while missing := set(ids) - found.keys():
            if not (groups := self._feed.groups(len(missing))):
                raise UsageError(f"run {self._run.name!r} ended before the batch was complete")
            found |= {group.id: group.traces for group in groups}
        return found

    def _rows(self, filler: int) -> dict[str, list[Any]]:
        rows = [_row(trace, filler) for trace in self.traces]
        failed = [trace for trace, row in zip(self.traces, rows, strict=True) if row[REWARD_KEY] is None]
        if len(failed) == len(rows):
            raise UsageError(f"no rollout of the batch can be trained on: {_why(failed[0])}")
        if failed:
            log.warning("%d of %d rollouts cannot be trained on, such as: %s", len(failed), len(rows), _why(failed[0]))
        return {key: [row[key] for row in rows] for key in rows[0]}


def _row(trace: WireTrace, filler: int) -> dict[str, Any]:
    """Build TRL's row for a trace.

    A row holds one sequence, so if the rollout branched, the branch with the most sampled tokens is used.
    """
    samples = trace.samples() if trace.reward is not None else []
    sample = max(samples, key=lambda it: sum(it.mask), default=Sample([filler] * 2, [False] * 2, [0.0] * 2))
    start = sample.mask.index(True) if samples else 1
    return {
        "prompt_ids": sample.token_ids[:start],
        "completion_ids": sample.token_ids[start:],
        "logprobs": sample.logprobs[start:],
        "env_mask": list(map(int, sample.mask[start:])),
        REWARD_KEY: trace.reward if samples else None,
    }


def _why(trace: WireTrace) -> str:
    if not trace.ok:
        return f"{trace.errors[-1].type}: {trace.errors[-1].message}"
    return (
        trace.info.get("unfit_for_training") or 'it has no tokens or no reward; set client.type = "train" and a reward'
    )
