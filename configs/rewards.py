"""Rewards and metrics, and the arguments of the built-in ones."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .agent import SamplingConfig
from .base import Config, Omitted, Seconds
from .endpoint import EndpointConfig, secret_variables
from .errors import suggest
from .resume import MayChange


class NoArgs(Config):
    pass


class VerifyArgs(Config):
    key: Omitted[str] = None
    """The key to read from a Harbor task's `reward.json`."""


class FieldArgs(Config):
    field: str = "answer"
    """The task's column that holds the right answer."""


class NumericArgs(FieldArgs):
    tolerance: Annotated[float, Field(ge=0)] = 0


class TextArgs(FieldArgs):
    ignore_case: bool = False


class MathArgs(FieldArgs):
    timeout: MayChange[Seconds] = 30
    """The time allowed for one comparison, unless `timeout.scoring` is shorter."""


class ChoiceArgs(FieldArgs):
    choices: Omitted[str | list[str]] = None
    """The column that holds the options, or a column for each option. By default it is `choices`, if there is one."""
    answer_is: Omitted[Literal["label", "index", "index_from_1", "text"]] = None
    """How to read the answer, where it could be read in more than one way."""


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


class RegexArgs(Config):
    pattern: Annotated[str, AfterValidator(_check_pattern)]
    field: Omitted[str] = None
    """If set, the last match (its first group, if it has one) must equal this column."""


class Criterion(Config):
    criterion: Annotated[str, Field(min_length=1)]
    weight: Annotated[float, Field(gt=0)] = 1.0


def _criterion_table(value: Any) -> Any:
    return {"criterion": value} if isinstance(value, str) else value


class JudgeArgs(EndpointConfig):
    model: str
    field: Omitted[str] = None
    """The task's column that holds the reference answer."""
    rubric: list[Annotated[Criterion, BeforeValidator(_criterion_table)]] = []
    view: Omitted[Literal["replies", "transcript"]] = None
    """With "transcript", the judge sees the tool calls and their results too. The default is the replies."""
    sampling: SamplingConfig = SamplingConfig()
    concurrency: MayChange[PositiveInt] = 16
    """The most requests that one scorer has in flight at once."""
    retries: MayChange[Annotated[int, Field(ge=0)]] = 4
    timeout: MayChange[Seconds] = 120

    @model_validator(mode="after")
    def _needs_field_or_rubric(self) -> Self:
        if not self.field and not self.rubric:
            raise ValueError("a judge needs `field` (the column with the reference answer), `rubric`, or both")
        return self


PRIME_AGENT_GUARDS = (
    "spawned_and_finished",
    "child_failed",
    "autonomous_continued",
    "gate_attempted",
    "gate_failed",
    "goal_progressed",
    "refinement_applied",
    "goal_or_refinement",
    "subagent_tokens",
    "compactions",
)

BUILT_IN_ARGS: dict[str, type[Config]] = {
    "exact": TextArgs,
    "contains": TextArgs,
    "numeric": NumericArgs,
    "math": MathArgs,
    "choice": ChoiceArgs,
    "regex": RegexArgs,
    "verify": VerifyArgs,
    "judge": JudgeArgs,
    **{f"prime_agent.{guard}": NoArgs for guard in PRIME_AGENT_GUARDS},
}


class MetricConfig(Config):
    fn: str
    """A built-in's name, "package.module:function" or "file.py:function"."""
    args: dict[str, Any] = Field(default={}, validate_default=True)

    @field_validator("fn")
    @classmethod
    def _check_fn(cls, fn: str) -> str:
        module, _, function = fn.rpartition(":")
        if fn not in BUILT_IN_ARGS and not (module and function.isidentifier()):
            raise ValueError(
                f'{fn!r} is not built in; name your own as "file.py:function" or "package.module:function", '
                f"or {suggest(fn, BUILT_IN_ARGS)}"
            )
        return fn

    @field_validator("args")
    @classmethod
    def _resolve_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        args_type = BUILT_IN_ARGS.get(info.data.get("fn", ""))
        return args_type.model_validate(args).model_dump() if args_type else args

    @property
    def file(self) -> str | None:
        """The path of the file that defines the function, or None if `fn` names no file. It is sent with the run."""
        module = self.fn.rpartition(":")[0]
        return module if module.endswith(".py") else None

    @property
    def column(self) -> str | None:
        """The task column that a built-in function reads, or None if it reads none or is not built in."""
        return self.args.get("field") if self.fn in BUILT_IN_ARGS else None


class RewardConfig(MetricConfig):
    weight: float = 1.0


class ScoringConfig(Config):
    rewards: dict[str, RewardConfig] = {}
    metrics: dict[str, MetricConfig] = {}

    def functions(self) -> dict[str, MetricConfig]:
        """Return the rewards and metrics by their dotted key in the config, such as "rewards.correct"."""
        rewards = {f"rewards.{name}": reward for name, reward in self.rewards.items()}
        return rewards | {f"metrics.{name}": metric for name, metric in self.metrics.items()}

    def judges(self) -> dict[str, dict[str, Any]]:
        """Return the arguments of each judge, by its dotted key."""
        return {key: function.args for key, function in self.functions().items() if function.fn == "judge"}

    def judges_variables(self) -> dict[str, str]:
        """Return the variables that the judges read secrets from, each with the config key that names it."""
        judges = self.judges()
        return {name: f"{key}.args.{it}" for key, args in judges.items() for name, it in secret_variables(args).items()}
