"""Computes a trace's rewards and metrics, or records the error that prevented it."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from ...configs.errors import UsageError
from ...configs.extras import require_extra
from ...configs.rewards import PRIME_AGENT_GUARDS, JudgeArgs, MetricConfig
from ...pipeline.redis.calls import CallsClient
from ...schemas.encoding import map_text
from ...schemas.job import RunSpec
from ...schemas.messages import Error, Span
from ...schemas.trace import MissingAcpMeta, Reward, WireTrace
from .. import prime_agent
from ..failures import Failure, RewardError, RunStopped, as_error
from ..redaction import Redactor
from . import rewards
from .pool import DEFAULT_PROCESSES, RewardPool

if TYPE_CHECKING:
    from .judge import Judges

# These built-in rewards run in the scorer itself, since the trace's size bounds their cost. A user's function or regex,
# or a symbolic comparison, can hang or crash, so it runs in a child process.
IN_PROCESS: dict[str, Callable[..., float | rewards.Graded]] = {
    "exact": rewards.exact,
    "contains": rewards.contains,
    "numeric": rewards.numeric,
    "choice": rewards.choice,
    "verify": rewards.verify,
    **{f"prime_agent.{guard}": getattr(prime_agent, guard) for guard in PRIME_AGENT_GUARDS},
}


class _ChildError(Exception):
    def __init__(self, error: Error) -> None:
        self.error = error


def _request(spec: RunSpec, function: MetricConfig) -> dict[str, Any]:
    return {"fn": function.fn, "args": function.args, "file": spec.user_file(function.file) if function.file else None}


def _lack_of_math() -> str | None:
    """Return how to install what the `math` reward needs, or None if it is installed."""
    try:
        require_extra("math_verify", "math", "the reward `math`")
    except UsageError as error:
        return str(error)
    return None


def _redactor(spec: RunSpec) -> Redactor:
    """Return a Redactor for the secrets in the scorer's environment, which a reward's exception might quote."""
    names = [function.args.get("api_key_var") for function in spec.config.functions().values()]
    names += [*spec.config.secret_variables(), *spec.config.judges_variables()]
    names += [name for name in os.environ if name.endswith(("_KEY", "_TOKEN", "_SECRET", "_PASSWORD"))]
    return Redactor(os.environ.get(name) for name in names if isinstance(name, str))


def _flow_rewards(trace: WireTrace) -> dict[str, Reward]:
    return {name: Reward(**given) for name, given in trace.info.get("flow_rewards", {}).items()}


def _total(given: dict[str, Reward]) -> float | None:
    return sum(reward.score * reward.weight for reward in given.values()) if given else None


class Scoring:
    def __init__(self, processes: int = DEFAULT_PROCESSES, client: CallsClient | None = None) -> None:
        """With `client`, the judges share their limits and costs with the fleet, and scoring may raise RunStopped."""
        self._pool, self._client = RewardPool(processes), client
        # Importing math-verify takes a second and much memory, so only the children that compare expressions do it.
        self._math_pool = RewardPool(min(processes, os.cpu_count() or 1), preload=["symbolic"])
        self.judges: Judges | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()
        await self._math_pool.close()
        if self.judges:
            await self.judges.close()

    async def check(self, spec: RunSpec) -> list[str]:
        """Load the user's reward functions, so that mistakes show before any agent runs.

        Return a message for each function that needs a module that is not installed here. Any other problem raises
        UsageError.
        """
        missing = []
        for key, function in spec.config.functions().items():
            if function.fn == "math" and (lack := _lack_of_math()):
                missing.append(f"{key}: {lack}")
            if ":" not in function.fn:
                continue
            try:
                await self._in_child(spec, function, b"")
            except Exception as problem:
                error = _error_of(problem, key, spec)
                message = f"{error.message} ({error.type} in {function.fn})"
                if error.type != "ModuleNotFoundError":
                    raise UsageError(message) from None
                missing.append(f"{message}; install that module wherever rewards are scored")
        return missing

    async def score_seats(self, spec: RunSpec, seats: Sequence[WireTrace]) -> None:
        """Score the traces of all of a rollout's seats.

        The config's rewards apply to the primary seat only. Other seats get the rewards that the flow gave them, and
        fail if scoring the primary seat fails.
        """
        primary, *others = seats
        await self.score(spec, primary)
        for trace in others if primary.is_completed else ():
            trace.ok, trace.rewards = primary.ok, _flow_rewards(trace) if primary.ok else {}
            trace.reward = _total(trace.rewards)
            trace.errors += [] if primary.ok else primary.errors[-1:]

    async def score(self, spec: RunSpec, trace: WireTrace) -> None:
        """Set the trace's rewards and metrics, replacing any earlier ones, or append an error.

        A trace that did not complete is left unchanged.
        """
        if not trace.is_completed:
            return
        trace.ok, trace.reward, trace.rewards, trace.metrics, trace.extra_usage = False, None, {}, {}, []
        trace.info.pop("judges", None)
        trace.info.pop("extracted_answers", None)
        started, key, scores = time.time(), "rewards", {}
        try:
            for key, function in spec.config.functions().items():
                result = await self._compute(spec, key, function, trace)
                if isinstance(result, rewards.Graded):
                    result, trace.info.setdefault("extracted_answers", {})[key] = result
                scores[key] = float(result)
            given = _flow_rewards(trace)
            for name in given.keys() & spec.config.rewards.keys():
                raise RewardError(f"the flow also gives a reward named {name!r}; rename the one in the config")
            given |= {
                name: Reward(score=scores[f"rewards.{name}"], weight=config.weight)
                for name, config in spec.config.rewards.items()
            }
            if not math.isfinite((total := _total(given)) or 0):
                raise RewardError("the weighted sum is not a finite number")
            trace.ok, trace.reward, trace.rewards = True, total, given
            reported = trace.info.get("agent_metrics", {}) | rewards.unclaimed_verdicts(trace, spec.config)
            trace.metrics = reported | {name: scores[f"metrics.{name}"] for name in spec.config.metrics}
        except Exception as problem:
            if isinstance(problem, RunStopped) and self._client:
                raise
            trace.errors.append(_error_of(problem, key, spec))
        if "judges" in trace.info:
            trace.info["judges"] = map_text(trace.info["judges"], _redactor(spec).text)
        trace.timing.scoring = Span(start=started, end=time.time())

    async def _compute(
        self, spec: RunSpec, key: str, function: MetricConfig, trace: WireTrace
    ) -> float | rewards.Graded:
        if function.fn in IN_PROCESS:
            return IN_PROCESS[function.fn](trace, **function.args)
        if function.fn == "math":
            return await self._compare_expressions(spec, function, trace)
        if function.fn != "judge":
            return await self._in_child(spec, function, trace.to_json())
        if not self.judges:
            from .judge import Judges

            self.judges = Judges(self._client)
        return await self.judges.judge(spec, trace, key, JudgeArgs.model_validate(function.args))

    async def _compare_expressions(
        self, spec: RunSpec, function: MetricConfig, trace: WireTrace
    ) -> float | rewards.Graded:
        if lack := _lack_of_math():
            raise RewardError(lack)
        limits = {"args.timeout": function.args["timeout"]}
        limits["env.agent.timeout.scoring"] = spec.config.env.agent.timeout.scoring
        setting, seconds = min(limits.items(), key=lambda limit: limit[1])
        try:
            return _result_of(await self._math_pool.call(_request(spec, function), trace.to_json(), seconds))
        except TimeoutError:
            raise RewardError(f"the comparison gave no result within {seconds:g} s ({setting})") from None

    async def _in_child(self, spec: RunSpec, function: MetricConfig, trace: bytes) -> float | rewards.Graded:
        return _result_of(await self._pool.call(_request(spec, function), trace, spec.config.env.agent.timeout.scoring))


def _result_of(answer: dict[str, Any]) -> float | rewards.Graded:
    if "error" in answer:
        raise _ChildError(Error.model_validate(answer["error"]))
    return rewards.Graded(**answer) if "answer" in answer else answer["score"]


def _error_of(problem: Exception, key: str, spec: RunSpec) -> Error:
    if isinstance(problem, TimeoutError):
        problem = RewardError(
            f"no result within {spec.config.env.agent.timeout.scoring:g} s (env.agent.timeout.scoring)"
        )
    error = problem.error if isinstance(problem, _ChildError) else as_error(problem)
    if isinstance(problem, Failure | MissingAcpMeta):
        error.traceback = None
    fields = error.model_dump() | {"stage": "scoring", "message": f"{key}: {error.message}"}
    return Error.model_validate(map_text(fields, _redactor(spec).text))
