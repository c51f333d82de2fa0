"""One seat's trace as a flat row, for the exports that are tables."""

from typing import Any

from ....schemas.encoding import encode
from ....schemas.trace import WireTrace


def row_of(trace: WireTrace) -> dict[str, Any]:
    rollout, seat, usage = trace.rollout, trace.agent, trace.usage
    error = trace.errors[-1] if trace.errors and not trace.ok else None
    return {
        **rollout.model_dump(include={"run", "group", "index", "attempt", "policy_version"}),
        "rollout": rollout.id,
        "task": trace.task.key,
        "seat": seat.name,
        "trainable": seat.trainable,
        "model": seat.config.model,
        "harness": seat.config.harness.id,
        "status": trace.status,
        "stop_condition": trace.stop_condition,
        "error_type": error and error.type,
        "error": error and error.message,
        "prompt": trace.task.data.prompt,
        "reply": trace.last_reply,
        "data": encode(trace.task.data.row()).decode(),
        "turns": len(trace.turns),
        "calls": len(trace.calls),
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cached_input_tokens or 0,
        "output_tokens": usage.completion_tokens,
        "reward": trace.reward,
        "agent_seconds": trace.timing.agent.seconds,
        **{f"rewards.{name}": reward.score for name, reward in trace.rewards.items()},
        **{f"metrics.{name}": value for name, value in trace.metrics.items()},
    }
