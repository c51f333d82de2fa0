"""Names the runs of a sweep. A value's label depends only on the values before it, so adding one renames no run."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

MAX_LABEL, MAX_NAME = 40, 100
# A table is named by these keys alone, so that its name stays when a resume changes its `rpm` or its `limit`.
NAMING_KEYS = ("model", "id", "command", "path", "provider", "base_url", "type", "fn")
_UNNAMING_TABLES = ("client", "runtime", "env", "args", "files", "verify", "mcp_servers")
_COMMON_STEMS = ("test", "train", "dev", "validation", "tasks", "data", "main", "agent", "")


def label_values(key: str, values: Sequence[Any], given: Sequence[str | None]) -> list[str]:
    """Return a different label for each value of an axis. `given` has those that the user chose."""
    labels: list[str] = []
    first_with: dict[str, Any] = {}
    for value, chosen in zip(values, given, strict=True):
        label = chosen or _shorten(_slug(" ".join(_name(key.rpartition(".")[2], value))), MAX_LABEL, value)
        if label.lower() in first_with:
            shared = list(_leaves("", first_with[label.lower()]))
            own = [_say(*leaf) for leaf in _leaves("", value) if leaf not in shared and isinstance(value, dict)]
            label = _shorten(_slug(" ".join([label, *own])), MAX_LABEL, value)
        if label.lower() in first_with:
            label = f"{label}-{digest_of(value)}"
        first_with[label.lower()] = value
        labels.append(label)
    return labels


def run_name(sweep: str, labels: Sequence[str], taken: Sequence[str]) -> str:
    name = _shorten("-".join([sweep, *labels]), MAX_NAME, list(labels))
    # Different labels can join to one name, as "a-b" and "c" do with "a" and "b-c".
    return f"{name[: MAX_NAME - 7]}-{digest_of(list(labels))}" if name.lower() in map(str.lower, taken) else name


def _name(key: str, value: Any) -> list[str]:
    if not isinstance(value, dict):
        return [_say(key, value)]
    return list(_naming_words(value)) or [_say(*leaf) for leaf in _leaves(key, value)] or [f"no {key}"]


def _naming_words(table: dict[str, Any]) -> Iterator[str]:
    table = {key.rpartition(".")[2]: value for key, value in table.items()}
    for key in NAMING_KEYS:
        # A harness with a command is better known by that than as "acp".
        if isinstance(table.get(key), str | list) and not (key == "id" and "command" in table):
            yield _say(key, table[key])
    for key, inner in table.items():
        is_aside = key in _UNNAMING_TABLES and not (isinstance(inner, dict) and "agent" in inner)
        if isinstance(inner, dict) and not is_aside and not (key in ("rewards", "metrics") and "taskset" in table):
            yield from _naming_words(inner)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _leaves(name.rpartition(".")[2], inner)


def _say(key: str, value: Any) -> str:
    if value is None or value in ("", []):
        return f"no {key}"
    if isinstance(value, list):
        files = [word for word in value if isinstance(word, str) and re.fullmatch(r"\S+\.[a-z]{2,3}", word)]
        if key == "command":
            return _say("path", files[0] if files else value[0])
        return " ".join(word for item in value for word in _name(key, item))
    if not isinstance(value, str):
        return f"{key} {json.dumps(value).replace('-', 'minus')}"
    if key == "path":
        path = PurePosixPath(value.replace("{config_dir}", ""))
        stem = re.sub(r"(\.[a-z]\w*)+$", "", path.name)
        return f"{path.parent.name} {stem}" if _slug(stem) in _COMMON_STEMS else stem
    if key == "base_url":
        return value.removeprefix("https://").removeprefix("http://").removesuffix("/v1")
    return value.rpartition(":")[2] if key == "fn" else value


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_]+", re.sub(r"(?<=\d)\.(?=\d)", "_", text)))


def _shorten(text: str, most: int, value: Any) -> str:
    return text if 0 < len(text) <= most else f"{text[: most - 7].rstrip('-')}-{digest_of(value)}".lstrip("-")


def digest_of(value: Any, length: int = 6) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]
