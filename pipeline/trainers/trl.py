"""Supplies rollouts to TRL's GRPOTrainer. This module imports neither TRL nor torch."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...configs.errors import UsageError
from ...schemas.trace import WireTrace
from ..training.blocking import Feed, Run
from .common import longest, samples_of, split, why_no_samples

log = logging.getLogger(__name__)

REWARD_KEY = "rollstream_reward"


def _require_text(prompt: Any) -> str:
    if not isinstance(prompt, str):
        raise UsageError("the dataset's prompts are not text; pass task_of to convert each to a prompt or a row")
    return prompt


class TrlRollouts:
    """A rollout function for GRPOTrainer, in each of any number of processes.

    Pass the instance as `rollout_func`, and its `reward` method as `reward_funcs`. `task_of` converts one of the
    dataset's prompts to the prompt or row to submit. No feed is needed. One that is given is acknowledged.
    """

    def __init__(
        self, run: Run, feed: Feed | None = None, task_of: Callable[[Any], str | Mapping[str, Any]] = _require_text
    ) -> None:
        self._run, self._feed, self._task_of = run, feed, task_of
        self.traces: list[WireTrace] = []
        """The traces of this process's last batch, one for each row."""

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        if self._feed:
            # The trainer has finished its step on the previous batch, so that batch can be acknowledged.
            self._feed.ack()
        # A process may have only part of a group. TRL joins the parts when it compares their rewards.
        groups = [(self._task_of(prompt), len(list(same))) for prompt, same in itertools.groupby(prompts)]
        step = trainer.state.global_step
        started = [self._run.start_rollouts(task, group_size=size, policy_version=step) for task, size in groups]
        try:
            self.traces = [episode.traces[0] for group in started for episode in group.result()]
        finally:
            for group in started:
                group.cancel()
        while self._feed and self._feed.groups(len(groups), timeout=0):
            pass
        return self._rows(trainer)

    def reward(self, **columns: Any) -> list[float | None]:
        """Return the batch's rewards.

        A rollout that cannot be trained on gets None, which keeps it out of its group's baseline.
        """
        return columns[REWARD_KEY]

    def _rows(self, trainer: Any) -> dict[str, list[Any]]:
        rows = [_row(trace, trainer.processing_class.eos_token_id) for trace in self.traces]
        failed = [trace for trace, row in zip(self.traces, rows, strict=True) if row[REWARD_KEY] is None]
        usable = [len(rows) - len(failed)]
        if trainer.accelerator.num_processes > 1:
            from accelerate.utils import gather_object  # pyright: ignore[reportMissingImports]

            usable = gather_object(usable)
        if not any(usable):
            raise UsageError(f"no rollout of the batch can be trained on: {why_no_samples(failed[0])}")
        if failed:
            why = why_no_samples(failed[0])
            log.warning("%d of %d rollouts cannot be trained on, such as %s", len(failed), len(rows), why)
        return {key: [row[key] for row in rows] for key in rows[0]}


def _row(trace: WireTrace, filler: int) -> dict[str, Any]:
    samples = samples_of(trace)
    prompt, completion, mask, logprobs = split(longest(samples)) if samples else ([filler], [filler], [0], [0.0])
    return {
        "prompt_ids": prompt,
        "completion_ids": completion,
        "logprobs": logprobs,
        "env_mask": mask,
        REWARD_KEY: trace.reward if samples else None,
    }
