"""The settings that one submitted group may have for itself."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import ValidationError

from ...configs.agent import AgentConfig
from ...configs.errors import UsageError, describe, suggest
from ...configs.run import MAX_GROUP_SIZE
from ..tasks.rows.base import MAX_DEPTH, is_too_deep

MAX_PRIORITY = 1000


class Scheduling(TypedDict, total=False):
    """Keywords for a group. Here and below, a value of None is the same as leaving the keyword out."""

    priority: int | None
    """Among the run's waiting rollouts, those with a higher one start first. The default is 0."""
    retry_errors: int | None
    """How often a rollout that ends with an error of any kind is run again, before the error is its result."""


class SubmitOptions(Scheduling, total=False):
    base_url: str | Sequence[str] | None
    """The endpoint, or several replicas of it, in place of the config's `base_url` and `replicas`."""
    model: str | None
    sampling: Mapping[str, Any] | None
    """These replace the config's parameters of the same names. One that is None removes the config's."""
    group_size: int | None
    """In place of the config's `rollouts`."""


class GroupOptions(SubmitOptions, total=False):
    policy_version: int | None


def check_version(policy_version: object, is_required: bool = False) -> None:
    if (is_required or policy_version is not None) and type(policy_version) is not int:
        raise UsageError(f"policy_version must be an int, such as the trainer's step, not {policy_version!r}")


def check_options(options: SubmitOptions) -> None:
    for name in options.keys() - GroupOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword {name!r}; {suggest(name, GroupOptions.__optional_keys__)}")
    check_version(options.get("policy_version"))
    ranges = {"group_size": (1, MAX_GROUP_SIZE), "priority": (-MAX_PRIORITY, MAX_PRIORITY), "retry_errors": (0, 100)}
    for name, (least, most) in ranges.items():
        if (value := options.get(name)) is not None and (type(value) is not int or not least <= value <= most):
            raise UsageError(f"{name} must be an int from {least} to {most}, not {value!r}")


def seat_changes(seat: AgentConfig, options: GroupOptions) -> dict[str, Any] | None:
    """Return the keys of the seat that the options replace, checked as a config's are."""
    urls, model, sampling = options.get("base_url"), options.get("model"), options.get("sampling")
    if urls is None and model is None and not sampling:
        return None
    if not seat.client:
        raise UsageError("base_url, model and sampling need a seat with a model; set env.agent.model and its client")
    changes: dict[str, Any] = {} if model is None else {"model": model}
    if urls is not None:
        first, *others = [urls] if isinstance(urls, str) or not urls else urls
        changes["client"] = seat.client.model_dump() | {"base_url": first, "replicas": others or None}
    if sampling:
        if is_too_deep(dict(sampling)):
            raise UsageError(f"sampling is nested too deeply, past {MAX_DEPTH} levels")
        merged = seat.sampling.model_dump() | dict(sampling)
        changes["sampling"] = {key: value for key, value in merged.items() if value is not None}
    try:
        return AgentConfig.model_validate(changes).model_dump(mode="json", include=set(changes))
    except ValidationError as error:
        raise UsageError(describe(error.errors())) from None
    except ValueError as error:
        raise UsageError(f"sampling must have only values that JSON can hold ({error})") from None
