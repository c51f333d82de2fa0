"""An agent loop for verl 0.9."""

import time
from typing import Any

from ...schemas.samples import Sample
from ...schemas.trace import WireTrace
from .common import NothingToTrainOn, longest, row_of, run_rollout, samples_of, split, why_no_samples

# These differ between the rollouts of one row, so they would give each rollout another task id.
_VERLS_OWN = {"uid", "session_id", "global_steps", "priority", "dummy_tensor", "prompt", "raw_prompt", "validate"}


class AgentLoop:
    """Name it in the file of `rollout.agent.agent_loop_config_path`, with `run_config` and, if needed, `redis`.

    verl makes one for each rollout, and only calls `run`. Its `AgentLoopBase` would prepare a tokeniser each time.
    """

    def __init__(
        self, trainer_config: Any, server_manager: Any, *, run_config: str, redis: str | None = None, **_: Any
    ) -> None:
        self._config, self._servers = trainer_config.config, server_manager
        self._run_config, self._redis = run_config, redis

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        began, step = time.monotonic(), row.get("global_steps")
        # verl gives an agent loop its servers' addresses in no other way.
        addresses = await self._servers._load_balancer.get_all_servers.remote()
        trace = await run_rollout(
            self._run_config,
            self._redis,
            row_of(row["raw_prompt"], {name: it for name, it in row.items() if name not in _VERLS_OWN}),
            base_url=[f"http://{address}/v1" for address in addresses],
            sampling={name: it for name, it in sampling_params.items() if name != "logprobs"},
            # A step's rollouts are sampled by the weights that the step before it made.
            policy_version=None if step is None else max(0, int(step) - 1),
        )
        if not (samples := samples_of(trace)):
            raise NothingToTrainOn(why_no_samples(trace))
        seconds = time.monotonic() - began
        if self._config.trainer.get("use_v1"):
            return [self._output(trace, sample, seconds) for sample in samples]
        return self._output(trace, longest(samples), seconds)

    def _output(self, trace: WireTrace, sample: Sample, seconds: float) -> Any:
        from verl.experimental.agent_loop import agent_loop  # pyright: ignore[reportMissingImports]

        prompt, response, mask, logprobs = split(sample)
        limits = self._config.actor_rollout_ref.rollout
        most_in, most = limits.prompt_length, limits.response_length
        if len(prompt) > most_in:
            raise NothingToTrainOn(f"a prompt of the agent has {len(prompt)} tokens; raise data.max_prompt_length")
        experts, (oldest, newest) = sample.routed_experts, sample.policy_versions or (None, None)
        if experts is not None and experts.ndim != 3:
            raise NothingToTrainOn("SGLang does not give the shape of routed experts, which verl needs; use vLLM")
        return agent_loop.AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response[:most],
            response_mask=mask[:most],
            response_logprobs=logprobs[:most],
            routed_experts=None if experts is None else experts[: len(prompt) + most],
            reward_score=trace.reward,
            num_turns=len(trace.calls),
            metrics=agent_loop.AgentLoopMetrics(generate_sequences=seconds),
            extra_fields={"min_global_steps": oldest, "max_global_steps": newest, "reward_extra_info": {}},
        )
