"""Reads a TOML file and the command line's overrides into a validated config."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from .base import Config
from .endpoint import EndpointConfig
from .env import WireEnvConfig
from .errors import UsageError, describe, dotted_key, suggest
from .git_url import parse_git_url
from .paths import is_harbor_folder, is_url
from .rewards import ScoringConfig
from .run import RunConfig
from .runtime import ImageConfig

ConfigSource = str | Path | Mapping[str, Any] | RunConfig
ConfigT = TypeVar("ConfigT", bound=Config)

EXAMPLES = Path(__file__).parent / "examples"
CONFIG_DIR = "{config_dir}"
MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64
# The time that tomllib takes over a dotted key grows with the square of its parts, so a long one is refused unparsed.
_LONG_KEY = re.compile(r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){1000}""", re.M)


class _ScoringSeat(Config):
    env: WireEnvConfig


def find_config(source: str | Path) -> Path:
    """Return the absolute path of a config file, or of the shipped example with that name."""
    examples = {path.stem: path for path in sorted(EXAMPLES.glob("*.toml"))}
    if Path(source).is_file():
        return Path(source).resolve()
    if str(source) in examples:
        return examples[str(source)]
    raise UsageError(
        f"{source} is not a file; give a TOML file's path or, for a shipped example, {suggest(str(source), examples)}"
    )


def read_source(source: str | Path | Mapping[str, Any]) -> tuple[dict[str, Any], Path]:
    """Return a config's table and its file's path. A dict is taken to be a file in the current directory."""
    if isinstance(source, Mapping):
        return json.loads(json.dumps(dict(source), default=str)), Path.cwd() / "(config)"
    path = find_config(source)
    return {"name": re.sub(r"[^A-Za-z0-9_-]", "-", path.stem)} | read_toml(path), path


def load_config(source: str | Path, overrides: Mapping[str, str] | None = None) -> RunConfig:
    """Load a run's config. Overrides map dotted keys to values as typed on the command line."""
    return load_source(source, overrides)[0]


def load_source(source: ConfigSource, overrides: Mapping[str, str] | None = None) -> tuple[RunConfig, Path]:
    """Return the config and the folder that its relative paths start from.

    For a dict or a RunConfig, that folder is the current directory.
    """
    if isinstance(source, RunConfig):
        if overrides:
            raise UsageError("overrides apply only to a file or a dict; with a RunConfig, set its fields directly")
        return source, Path.cwd()
    table, path = read_source(source)
    return load_table(table, overrides or {}, path), path.parent


def load_table(table: dict[str, Any], overrides: Mapping[str, str], path: Path) -> RunConfig:
    def locate(key: str, given: str) -> Path:
        """Resolve a path: from the current directory if it is an override, or else from the config file's folder."""
        # Unlike Path.expanduser, os.path.expanduser does not raise for an unknown user.
        given = os.path.expanduser(given.replace(CONFIG_DIR, str(path.parent)))  # noqa: PTH111
        named = (Path.cwd() if key in overrides else path.parent) / given
        # In a cache, such as Hugging Face's, a file is a link to one with no extension, which would hide its format.
        is_cached = named.is_file() and not named.resolve().suffix
        return named.parent.resolve() / named.name if is_cached else named.resolve()

    taskset = table["taskset"] if isinstance(table.get("taskset"), dict) else {}
    tasks = overrides.get("taskset.path", taskset.get("path"))
    tasks = tasks if isinstance(tasks, str) else ""
    git_url = parse_git_url(tasks.replace(CONFIG_DIR, str(path.parent)))
    is_harbor = not git_url.names_files if git_url else tasks and is_harbor_folder(locate("taskset.path", tasks))
    if is_harbor:
        table = _with_harbor_defaults(table, taskset, overrides)
    config = _validate(RunConfig, table, overrides, path)
    if config.taskset.path and not git_url and not is_url(config.taskset.path):
        config.taskset.path = str(locate("taskset.path", config.taskset.path))
    if isinstance(runtime := config.env.agent.runtime, ImageConfig) and runtime.dockerfile:
        runtime.image = str(locate("env.agent.runtime.image", runtime.dockerfile))
    return config


def _with_harbor_defaults(table: dict[str, Any], taskset: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    given = taskset.get("verify", {})
    verify = {"command": "/tests/test.sh", "keep_processes": True} | given if isinstance(given, dict) else given
    rewards = {} if any(key.startswith("rewards.") for key in overrides) else {"reward": {"fn": "verify"}}
    return {"rewards": rewards} | table | {"taskset": taskset | {"verify": verify}}


def load_seat(source: str, overrides: Mapping[str, str], fixed: Mapping[str, Any]) -> RunConfig:
    """Load a run config that has only a seat.

    `source` is a config, whose `env.agent` is used, or the id of a harness. `fixed` replaces keys of that seat.
    """
    is_id = not Path(source).is_file() and not source.endswith(".toml") and not (EXAMPLES / f"{source}.toml").exists()
    path = Path.cwd() / source if is_id else find_config(source)
    env = {"agent": {"harness": {"id": source}}} if is_id else read_toml(path).get("env", {})
    if not isinstance(env, dict):
        raise UsageError(f"{path}: env must be a table of keys and values, as in [env.agent]")
    table = {"env": {"agent": env.get("agent", {})}}
    for key, value in fixed.items():
        assign(table, f"env.agent.{key}", value)
    return _validate(RunConfig, table | {"name": "check"}, overrides, path)


def load_scoring(source: str | Path) -> tuple[ScoringConfig, float | None]:
    """Load only a config's rewards and metrics, and its scoring timeout if it sets one.

    The rest of the file may be absent, and its plugins need not be installed.
    """
    path = find_config(source)
    table = read_toml(path)
    if re.search(r'"(rewards|metrics)[".]', json.dumps(table.pop("sweep", None))):
        raise UsageError(f"{path}: its [sweep] varies the rewards; give a file that has just one set of them")
    seat = _validate(_ScoringSeat, {"env": table.get("env") or {"agent": {}}}, {}, path).env.agent
    table = {key: table[key] for key in table if key in ScoringConfig.model_fields or key not in RunConfig.model_fields}
    timeout = seat.timeout.scoring if "scoring" in seat.timeout.model_fields_set else None
    return _validate(ScoringConfig, table, {}, path), timeout


def replace_text(value: Any, old: str, new: str) -> Any:
    """Replace text in every string value of a nested table."""
    if isinstance(value, dict):
        return {key: replace_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def read_text(path: Path, context: str = "") -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{context}{path} is over the limit of 1 MiB; is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{context}cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{context}{path} is not UTF-8 text; save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = _parse_toml(read_text(path), str(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    # Settings are stored and sent as JSON, which has no dates, so convert TOML's dates to text here.
    return json.loads(json.dumps(table, default=str))


def _parse_toml(text: str, where: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not _LONG_KEY.search(text) and _depth(table := tomllib.loads(text)) <= MAX_DEPTH:
            return table
    raise UsageError(f"{where} is nested more than {MAX_DEPTH} levels deep; is it the right input?")


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _validate(model: type[ConfigT], table: dict[str, Any], overrides: Mapping[str, str], path: Path) -> ConfigT:
    drop_replaced_endpoints(table, [key for key, text in overrides.items() if text != "null"])
    for key, text in overrides.items():
        assign(table, key, parse_value(key, text))
    try:
        return model.model_validate(replace_text(table, CONFIG_DIR, str(path.parent)))
    except ValidationError as error:
        errors = error.errors()
    # An override such as `--name 2024` is parsed as a number. If the field needs text, retry with the value as typed.
    textual = {dotted_key(error) for error in errors if error["type"] == "string_type"} & set(overrides)
    if not textual:
        raise UsageError(f"{path}:\n  {describe(errors)}")
    for key in textual:
        assign(table, key, overrides[key])
    return _validate(model, table, {}, path)


def drop_replaced_endpoints(table: dict[str, Any], new_keys: Iterable[str]) -> None:
    """If a new key names a provider, remove the file's endpoint, so that neither gets the other's key."""
    for key in new_keys:
        owner, _, table_name = key.removesuffix(".provider").rpartition(".")
        if not key.endswith((".client.provider", ".args.provider")):
            continue
        parent: Any = table
        for name in owner.split("."):
            parent = parent.get(name) if isinstance(parent, dict) else None
        is_endpoint = isinstance(parent, dict) and (table_name == "client" or parent.get("fn") == "judge")
        if is_endpoint and isinstance(endpoint := parent.get(table_name), dict):
            parent[table_name] = {name: it for name, it in endpoint.items() if name not in EndpointConfig.model_fields}


def parse_value(key: str, text: str) -> Any:
    if text == "null":
        return None
    try:
        return json.loads(json.dumps(_parse_toml(f"value = {text}", f"--{key}")["value"]))
    except (tomllib.TOMLDecodeError, TypeError):
        return text


def assign(table: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    if len(parents) >= MAX_DEPTH:
        raise UsageError(f"--{key[:60]}... is nested more than {MAX_DEPTH} levels deep; is it the right key?")
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise UsageError(f"--{key}: {parent!r} is not a table, so it has no keys to override")
    if value is None:
        table.pop(last, None)
    else:
        table[last] = value
