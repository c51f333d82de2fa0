"""Turns one row into a task."""

import hashlib
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from ...configs.errors import list_names
from ...configs.rewards import ScoringConfig
from ...configs.taskset import TasksetConfig, check_workspace_path
from ...schemas.encoding import decode, whole_characters
from ...schemas.task import Task, TaskInfo, WireTaskData, plain_name
from .answers.expected import check_columns
from .cells import parse_cell
from .conversations import read_conversation
from .jinja import printable
from .prompt_images import PICTURES, has_picture_bytes, is_picture, read_images, without_bytes
from .rows.base import Row
from .templates import Expression, MissingColumn, Template, inside_braces


def _text(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        shown = json.dumps(without_bytes(value))[:60]
        raise ValueError(f"{key!r} must be text, not {shown}; build it with a template in taskset.{key}")
    return whole_characters(str(value))


def _followups(key: str, value: Any) -> list[str]:
    # A CSV cell holds either a JSON list of follow-ups or a single follow-up.
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]]""", value):
        value = _json_cell(key, value)
    return [_text(key, item) for item in (value if isinstance(value, list) else [value]) if item != ""]


def _files(key: str, value: Any) -> dict[str, str]:
    files = _json_cell(key, value) if isinstance(value, str) else value
    if isinstance(files, dict):
        # In a Parquet file each row has the paths of all the rows, with null for those that it lacks.
        files = {path: text for path, text in files.items() if text is not None}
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
        remedy = f"to leave that column out, set taskset.{key} = {'{}' if key == 'files' else '[]'}"
        raise ValueError(f"{key!r} must be JSON, with double quotes, not {text[:60]!r}; {remedy}") from None


FIELDS = {
    "id": _text,
    "prompt": _text,
    "system_prompt": _text,
    "followups": _followups,
    "files": _files,
    "image": _text,
}
_SHAPING_FIELDS = {"systemprompt": "system_prompt", "followups": "followups", "followup": "followups"}


class TaskBuilder:
    """Its methods raise ValueError for a bad row."""

    def __init__(self, config: TasksetConfig, scoring: ScoringConfig) -> None:
        self._config, self._scoring = config, scoring
        sources = {key: getattr(config, key) for key in FIELDS}
        self._templates = {key: Template(key, source) for key, source in sources.items() if source is not None}
        self._hidden_files = Template("verify.files", config.verify.files if config.verify else {})
        self._images = Template("prompt_images", config.prompt_images or [], PICTURES)
        self._messages = _messages_of(config.messages) if config.messages else None
        self._choices = Expression("choices", config.choices) if config.choices else None
        # A lone expression keeps its type, so that the answer may be a number, or a list of right answers.
        kind = Expression if inside_braces(config.answer or "") else Template
        self._answer = kind("answer", config.answer) if config.answer else None

    @property
    def wanted_columns(self) -> set[str]:
        """The columns that the config uses."""
        parts = [
            *self._templates.values(),
            self._hidden_files,
            self._images,
            self._messages,
            self._choices,
            self._answer,
        ]
        wanted = {column for part in parts if part for column in part.columns}
        wanted |= set() if "prompt" in self._templates or self._messages else {"prompt"}
        fields = {function.column for function in self._scoring.functions().values()}
        return wanted | {name for name in fields if name and not (name == "answer" and self._answer)}

    @property
    def optional_columns(self) -> set[str]:
        """The columns that are used if a row has them."""
        return FIELDS.keys() - self._templates.keys() - {"prompt"}

    def task_id(self, row: Row) -> str | None:
        """Return the row's own id, or None if it has none."""
        if not self._has_own_id(row):
            return None
        if (task_id := self._field("id", row, seed="")) is None:
            raise ValueError('the id is empty; give every row an id, or set taskset.id = "" to number the rows')
        return task_id

    def _has_own_id(self, row: Row) -> bool:
        return "id" in row if self._config.id is None else self._config.id != ""

    def build(self, row: Row, task_id: str, folder: Path) -> Task:
        """`task_id` is the row's own id, if it has one. `folder` is where the row's relative paths start."""
        self._refuse_near_misses(row)
        own_id = task_id if self._has_own_id(row) else None
        row = row | {"choices": self._make_choices(row, task_id)} if self._choices else row
        row = row | {"answer": self._make_answer(row, task_id)} if self._answer else row
        left_out = ["id", "image"] if self._has_picture_as_image(row) else ["id"]
        messages = self._find_messages(row, task_id)
        left_out += ["prompt"] if messages is not None and "prompt" not in self._templates else []
        fields = {"id": own_id} | {key: self._field(key, row, task_id) for key in FIELDS if key not in left_out}
        given = {key: value for key, value in fields.items() if value is not None}
        sources = [] if messages is None else self._add_conversation(given, messages)
        if not given.get("prompt", "").strip():
            if "prompt" in row or "prompt" in self._templates or messages is not None:
                raise ValueError("the prompt is empty; fill it in or remove the row")
            raise MissingColumn(
                f"there is no 'prompt' column among {list_names(row)}; "
                'name one in the config, as in taskset.prompt = "{{ question }}"'
            )
        stored = without_bytes(row)
        data = WireTaskData.from_row(stored, given)
        check_columns(data, self._scoring)
        hidden = _files("verify.files", self._hidden_files.render(row, task_id))
        images = read_images([*sources, *self._images.render(row, task_id)], folder)
        # Stored runs have hashes in which a picture's path counts as the task's image, and they must still resume.
        is_path = "image" in left_out and isinstance(row["image"], str)
        hashed = WireTaskData.from_row(stored, given | {"image": row["image"]}) if is_path else data
        content = json.dumps([hashed.model_dump(), hidden, *images], sort_keys=True)
        info = TaskInfo(key=task_id, hash=hashlib.sha256(content.encode()).hexdigest(), data=data)
        return Task(info=info, hidden_files=hidden, images=images)

    def _field(self, key: str, row: Row, seed: str) -> Any:
        value = self._templates[key].render(row, seed) if key in self._templates else row.get(key)
        return None if value in (None, "") else FIELDS[key](key, value)

    def _make_choices(self, row: Row, seed: str) -> Any:
        choices = parse_cell(self._choices and self._choices.render(row, seed))
        if not choices or not isinstance(choices, list | dict):
            raise ValueError(f"taskset.choices must give a list or a table of options, not {choices!r:.60}")
        return choices

    def _make_answer(self, row: Row, seed: str) -> Any:
        answer = self._answer and self._answer.render(row, seed)
        try:
            return list(map(printable, answer)) if isinstance(answer, list) else printable(answer)
        except ValueError as error:
            raise ValueError(f"taskset.answer: {error}") from None

    def _refuse_near_misses(self, row: Row) -> None:
        """Raise ValueError for a column such as "Follow-up", which is probably meant as `followups`.

        Ignoring the column would silently run a different task from the one that the user intended.
        """
        for column in row:
            key = _SHAPING_FIELDS.get(plain_name(column))
            if key and key not in row and key not in self._templates:
                raise ValueError(f'rename the column {column!r} to {key!r}, or set taskset.{key} = "" to leave it out')

    def _has_picture_as_image(self, row: Row) -> bool:
        """Return whether the column `image` holds a picture. Raises ValueError if a picture would not be sent."""
        is_image = "image" not in self._templates and is_picture(row.get("image"))
        if self._config.prompt_images is None:
            for column in ["image"] if is_image else (name for name in row if has_picture_bytes(row[name])):
                name = column if column.isidentifier() else f"row[{column!r}]"
                raise ValueError(
                    f"the column {column!r} holds a picture; to send it, set "
                    f'taskset.prompt_images = ["{{{{ {name} }}}}"], and to leave it out, set that to []'
                )
        return is_image

    def _find_messages(self, row: Row, seed: str) -> Any:
        """Return the row's conversation, or None. With no setting, it is in `prompt` or, failing that, `messages`."""
        if self._messages:
            return self._messages.render(row, seed) or []
        if "prompt" in self._templates:
            return None
        if "prompt" not in row:
            return row.get("messages")
        prompt = row["prompt"]
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) else None

    def _add_conversation(self, given: dict[str, Any], messages: Any) -> list[str]:
        """Add a conversation's parts to the task's fields, and return its pictures."""
        conversation = read_conversation(messages, given.get("prompt", "") if "prompt" in self._templates else None)
        system_prompt = conversation.system_prompt
        if system_prompt and given.setdefault("system_prompt", system_prompt) != system_prompt:
            raise ValueError(
                "the conversation has a system message, and the task has another system_prompt; "
                'set taskset.system_prompt = "" to use the message, or taskset.messages = "COLUMN[1:]" to drop it'
            )
        given |= {"prompt": conversation.prompt, "earlier_messages": conversation.earlier}
        return conversation.images


def _messages_of(setting: str) -> Expression:
    """The setting is a column's name, which need not be one word, or else an expression."""
    is_name = re.fullmatch(r"[\w -]+", setting) and not setting.isidentifier()
    return Expression("messages", f"row[{setting!r}]" if is_name else setting)
