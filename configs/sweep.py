"""Expands a config's `[sweep]` into one ordinary config for each combination of its values."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .base import check_name
from .errors import UsageError
from .loading import ConfigSource, assign, drop_replaced_endpoints, load_source, load_table, parse_value, read_source
from .run import RunConfig
from .sweep_labels import MAX_NAME, NAMING_KEYS, digest_of, label_values, run_name

MAX_RUNS = 256
MAX_SWEEP_NAME = MAX_NAME - 20
_SHARED_KEYS = ("name", "sweep", "concurrency", "limits")


@dataclass(frozen=True)
class Combination:
    config: RunConfig
    labels: dict[str, str]
    """The label of its value on each axis. It is empty for a config that has no sweep."""
    digest: str = ""


@dataclass(frozen=True)
class _Value:
    label: str
    settings: dict[str, Any]
    """What it sets, by dotted key. None removes the key."""
    is_typed: bool
    """Whether it comes from the command line, where a path starts from the current directory."""


def load_combinations(source: ConfigSource, overrides: Mapping[str, str]) -> tuple[str, list[Combination], Path]:
    """Return the name of the sweep or the single run, its runs, and the folder that relative paths start from."""
    if isinstance(source, RunConfig):
        config, folder = load_source(source, overrides)
        return config.name, [Combination(config, {})], folder
    table, path = read_source(source)
    typed = {key: text for key, text in overrides.items() if key.partition(".")[0] == "sweep"}
    overrides = {key: text for key, text in overrides.items() if key not in typed}
    if not (axes := _read_axes(table.pop("sweep", None), typed)):
        config = load_table(table, overrides, path)
        return config.name, [Combination(config, {})], path.parent
    name = check_name(overrides.pop("name", "").strip('"') or table.get("name", ""), "the sweep's name")
    if len(name) > MAX_SWEEP_NAME:
        raise UsageError(f"a sweep's name starts the names of its runs, so it may have {MAX_SWEEP_NAME} characters")
    _refuse_overlaps(axes, overrides)
    runs: dict[str, Combination] = {}
    for values in itertools.product(*axes.values()):
        run = run_name(name, [value.label for value in values], list(runs))
        try:
            config = _combine(table | {"name": run}, values, overrides, path)
        except UsageError as error:
            raise UsageError(f"in the sweep's run {run}: {error}") from None
        digest = digest_of({key: it for value in values for key, it in value.settings.items()}, 16)
        runs[run] = Combination(config, {axis: value.label for axis, value in zip(axes, values, strict=True)}, digest)
    _refuse_equal_runs(runs)
    return name, list(runs.values()), path.parent


def _read_axes(sweep: Any, typed: Mapping[str, str]) -> dict[str, list[_Value]]:
    sweep = parse_value("sweep", typed["sweep"]) if "sweep" in typed else sweep
    if sweep is not None and not (isinstance(sweep, dict) and sweep):
        raise UsageError('sweep: give keys with lists of values, as in "env.agent.model" = ["small", "large"]')
    lists: dict[str, Any] = {}
    for key, values in _leaves(sweep or {}):
        if lists.setdefault(key, values) is not values:
            raise UsageError(f"sweep: {key} is given twice; put all its values in one list")
    for key, text in typed.items():
        if key != "sweep":
            lists[key.removeprefix("sweep.")] = parse_value(key, text)
    lists = {key: values for key, values in lists.items() if values is not None}
    for key, values in lists.items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"sweep: {key} needs a list of one or more values, as in [1, 2] or ['a', 'b']")
    if (count := math.prod(map(len, lists.values()))) > MAX_RUNS:
        raise UsageError(f"the sweep has {count:,} runs, and may have {MAX_RUNS}; divide it, or leave out some values")
    return {key: _read_axis(key, values, "sweep" in typed or f"sweep.{key}" in typed) for key, values in lists.items()}


def _read_axis(key: str, values: list[Any], is_typed: bool) -> list[_Value]:
    values = [None if value == "null" else copy.copy(value) for value in values]
    has_label = [isinstance(value, dict) and isinstance(value.get("label"), str) for value in values]
    given = [value.pop("label") if has else None for value, has in zip(values, has_label, strict=True)]
    for label in filter(None, given):
        if given.count(check_name(label, f"a label in the sweep's {key}")) > 1:
            raise UsageError(f"sweep: two values of {key} have the label {label!r}; change one")
    # An axis that is not named after a key of the config sets several keys together.
    is_group = "." not in key and key not in (*RunConfig.model_fields, "sweep")
    is_group = is_group and all(isinstance(value, dict) for value in values)
    settings = [dict(_leaves(value)) if is_group else {key: value} for value in values]
    for name in itertools.chain(*settings):
        if name.partition(".")[0] in _SHARED_KEYS:
            raise UsageError(f"sweep: {name} holds for the whole sweep, so it cannot vary; set it outside [sweep]")
    labels = label_values(key, values, given)
    return [_Value(label, its, is_typed) for label, its in zip(labels, settings, strict=True)]


def _leaves(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key without quotes as nested tables. This gives the dotted keys back."""
    for key, value in table.items():
        if isinstance(value, dict) and value and not (prefix == "" and "." in key):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _refuse_overlaps(axes: Mapping[str, list[_Value]], overrides: Mapping[str, str]) -> None:
    owners: dict[str, str] = {}
    for axis, values in axes.items():
        for key in {key for value in values for key in value.settings}:
            if owners.setdefault(key, axis) != axis:
                raise UsageError(f"sweep: both {owners[key]} and {axis} set {key}; leave it to one of them")
            tables = [it for value in values if isinstance(it := value.settings.get(key), dict)]
            naming = {f"{key}.{name}" for name in NAMING_KEYS if any(name in table for table in tables)}
            if hiding := next((it for it in overrides if it in naming or f"{key}.".startswith(f"{it}.")), None):
                remedy = f"--sweep.{axis} '[...]' gives it other values, and --sweep.{axis} null removes it"
                raise UsageError(f"--{hiding} would undo the sweep's axis {axis}; {remedy}")


def _combine(table: dict[str, Any], values: tuple[_Value, ...], overrides: Mapping[str, str], path: Path) -> RunConfig:
    table, typed = copy.deepcopy(table), {}
    settings = [(key, setting, value.is_typed) for value in values for key, setting in value.settings.items()]
    drop_replaced_endpoints(table, [key for key, setting, _ in settings if setting is not None])
    # Whole tables go first, so that another axis can set a key within them.
    for key, setting, is_typed in sorted(settings, key=lambda it: it[0].count(".")):
        if is_typed and key in ("taskset.path", "env.agent.runtime.image") and isinstance(setting, str):
            typed[key] = setting
        else:
            assign(table, key, None if setting == "null" else copy.deepcopy(setting))
    return load_table(table, {**typed, **overrides}, path)


def _refuse_equal_runs(runs: Mapping[str, Combination]) -> None:
    seen: dict[str, str] = {}
    for name, run in runs.items():
        if (other := seen.setdefault(run.config.model_dump_json(exclude={"name"}), name)) != name:
            remedy = "remove the repeated value, or raise `rollouts` to repeat each task"
            raise UsageError(f"the sweep's runs {other} and {name} would have the same settings; {remedy}")
