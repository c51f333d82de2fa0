"""Turns rows into tasks."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...configs.errors import UsageError
from ...configs.rewards import ScoringConfig
from ...configs.taskset import TasksetConfig, check_workspace_path
from ...schemas.encoding import decode, encode, whole_characters
from ...schemas.task import Task, TaskInfo, WireTaskData
from .answers import check_columns
from .prompt_images import read_images
from .rows import MAX_ROW_CHARACTERS, BadRow, Row, read_rows
from .task_index import TaskIndex


def group_of(task_id: str) -> str:
    """Return the id of a task's group: the task's own id or, if that is unsafe in a key, a sanitized form of it."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", task_id):
        return task_id
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', task_id)[:40]}_{hashlib.sha256(task_id.encode()).hexdigest()[:12]}"


def _refuse_null(value: Any) -> Any:
    if value is None:
        raise ValueError("the template prints a value that is null; fill it in, or write {{ column or '' }}")
    return value


_JINJA = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_refuse_null
)


class _Template:
    """The templates of one config key: a single template, a list or a table. They render to the same shape."""

    def __init__(self, key: str, source: str | list[str] | dict[str, str]) -> None:
        self._key = f"taskset.{key}"
        try:
            self._compiled = self._map(source, _JINJA.from_string)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{self._key}: line {error.lineno} of the template: {error.message}. "
                "A column whose name is not one word is written {{ row['Its name'] }}"
            ) from None

    def render(self, row: Row) -> Any:
        try:
            return self._map(self._compiled, lambda template: template.render({"row": row, **row}))
        except jinja2.UndefinedError as error:
            raise ValueError(f"{self._key}: {error.message}; the row's columns are: {', '.join(row)}") from None
        except Exception as error:
            raise ValueError(f"{self._key}: {error}") from None

    @staticmethod
    def _map(shape: Any, change: Any) -> Any:
        if isinstance(shape, dict):
            return {change(path): change(text) for path, text in shape.items()}
        return [change(item) for item in shape] if isinstance(shape, list) else change(shape)


def _text(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(
            f"{key!r} must be text, not {json.dumps(value)[:60]}; build it with a template in taskset.{key}"
        )
    return whole_characters(str(value))


def _followups(key: str, value: Any) -> list[str]:
    # A CSV cell holds either a JSON list of follow-ups or a single follow-up.
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]]""", value):
        value = _json_cell(key, value)
    return [_text(key, item) for item in (value if isinstance(value, list) else [value]) if item != ""]


def _files(key: str, value: Any) -> dict[str, str]:
    files = _json_cell(key, value) if isinstance(value, str) else value
    if not isinstance(files, dict) or not all(isinstance(text, str) for text in files.values()):
        raise ValueError(f'{key!r} must map paths to text, like {{"a.txt": "..."}}; or set taskset.files = {{}}')
    paths = {PurePosixPath(check_workspace_path(path)) for path in files}
    if clashes := paths & {parent for path in paths for parent in path.parents}:
        raise ValueError(f"{key!r} has {str(min(clashes))!r} both as a file and as a folder")
    return files


def _json_cell(key: str, text: str) -> Any:
    try:
        return decode(text)
    except ValueError:
        raise ValueError(f"{key!r} must be JSON, with double quotes, not {text[:60]!r}") from None


_FIELDS = {
    "id": _text,
    "prompt": _text,
    "system_prompt": _text,
    "followups": _followups,
    "files": _files,
    "image": _text,
}
_SHAPING_FIELDS = {"systemprompt": "system_prompt", "followups": "followups", "followup": "followups"}


class TaskSet:
    """The tasks in a task file.

    Each iteration reads the file again, one row at a time. A bad row raises UsageError with its line number.
    """

    def __init__(self, config: TasksetConfig, scoring: ScoringConfig) -> None:
        self._config = config
        self._scoring = scoring
        sources = {key: getattr(config, key) for key in _FIELDS}
        self._templates = {key: _Template(key, source) for key, source in sources.items() if source is not None}
        self._hidden_files = _Template("verify.files", config.verify.files if config.verify else {})
        self._images = _Template("prompt_images", config.prompt_images or [])

    def __iter__(self) -> Iterator[Task]:
        path = Path(self._config.path)
        lines_by_id = TaskIndex[int]()
        try:
            for position, (line, row) in enumerate(itertools.islice(read_rows(path), self._config.limit)):
                try:
                    task = self._build(row, position)
                except ValueError as error:
                    raise BadRow(line, str(error)) from None
                if (key := task.info.key) in lines_by_id:
                    raise BadRow(
                        line, f"the id {key!r} is also on line {lines_by_id[key]}; make ids unique, or set taskset.id"
                    )
                lines_by_id[key] = line
                yield task
        except BadRow as error:
            raise UsageError(f"{path}, {error}") from None
        if not lines_by_id:
            raise UsageError(f"{path} has no tasks")

    def _refuse_near_misses(self, row: Row) -> None:
        """Raise ValueError for a column such as "System prompt", which is probably meant as `system_prompt`.

        Ignoring the column would silently run a different task from the one that the user intended.
        """
        for column in row:
            key = _SHAPING_FIELDS.get(re.sub(r"[ _-]", "", column).lower())
            if key and key not in row and key not in self._templates:
                raise ValueError(f'rename the column {column!r} to {key!r}, or set taskset.{key} = "" to leave it out')

    def from_memory(self, task: str | Mapping[str, Any]) -> Task:
        """Build a task from a prompt or a row. If it has no id, a hash of its content is used. Raises ValueError."""
        try:
            text = encode({"prompt": task} if isinstance(task, str) else dict(task))
        except TypeError as error:
            raise ValueError(f"give a prompt, or a row of values that JSON can hold ({error})") from None
        if len(text) > MAX_ROW_CHARACTERS:
            raise ValueError("the row is over the limit of 8 MiB")
        return self._build(decode(text), hashlib.sha256(text).hexdigest()[:16])

    def _build(self, row: Row, position: int | str) -> Task:
        self._refuse_near_misses(row)
        given: dict[str, Any] = {}
        for key, convert in _FIELDS.items():
            value = self._templates[key].render(row) if key in self._templates else row.get(key)
            if value not in (None, ""):
                given[key] = convert(key, value)
        if not given.get("prompt", "").strip():
            if "prompt" in row or "prompt" in self._templates:
                raise ValueError("the prompt is empty; fill it in or remove the row")
            raise ValueError(
                f"there is no 'prompt' column among {', '.join(row)[:200]}; "
                'name one in the config, as in taskset.prompt = "{{ question }}"'
            )
        if "id" not in given and ("id" in row or "id" in self._templates):
            raise ValueError("the id is empty; give every row an id, or none")
        data = WireTaskData.from_row(row, given)
        check_columns(data, self._scoring)
        hidden = _files("verify.files", self._hidden_files.render(row))
        images = read_images(self._images.render(row), Path(self._config.path).parent)
        content = json.dumps([data.model_dump(), hidden, *images], sort_keys=True)
        info = TaskInfo(
            key=given.get("id", str(position)), hash=hashlib.sha256(content.encode()).hexdigest(), data=data
        )
        return Task(info=info, hidden_files=hidden, images=images)
