"""Collects what an agent reports about one tool call, over that call's ACP updates."""

import io
from dataclasses import dataclass, field
from typing import Any

from ...schemas.encoding import encode
from ...schemas.messages import Diff
from ..redaction import head

TITLE_CHARACTERS = 500
# Agents send a whole file twice to describe a small edit. A longer diff keeps only the lines around the change.
WHOLE_DIFF_CHARACTERS = 2000
CONTEXT_LINES = 3


def block_text(block: Any) -> str | None:
    """Return the text of an ACP content block, or None if it is not a text block."""
    text = block.get("text") if isinstance(block, dict) and block.get("type") == "text" else None
    return text if isinstance(text, str) else None


@dataclass
class ToolReport:
    id: str
    name: str
    turn: int
    arguments: str = "{}"
    output: str = ""
    output_is_structured: bool = False
    """Whether the output is the JSON of `rawOutput`, because the agent sent no text."""
    labels: dict[str, str] = field(default_factory=dict)
    """The latest `title`, `kind` and `status`."""
    diffs: list[Diff] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.labels.get("status") in ("completed", "failed")

    @property
    def size(self) -> int:
        diffs = sum(len(it.path) + len(it.old_text or "") + len(it.new_text or "") + 512 for it in self.diffs)
        return len(self.arguments) + len(self.output) + sum(map(len, self.labels.values())) + diffs

    def add_update(self, update: dict[str, Any]) -> None:
        """Take the fields that the update has. ACP leaves out those that have not changed."""
        for key in ("title", "kind", "status"):
            if isinstance(update.get(key), str) and update[key]:
                self.labels[key] = head(update[key], TITLE_CHARACTERS)
        if update.get("rawInput") is not None:
            self.arguments = encode(update["rawInput"]).decode()
        content = update["content"] if isinstance(update.get("content"), list) else []
        items, raw = [item for item in content if isinstance(item, dict)], update.get("rawOutput")
        self.diffs = [_read_diff(item) for item in items if item.get("type") == "diff"] or self.diffs
        texts = [text for item in items if (text := block_text(item.get("content")))]
        if texts or (raw and isinstance(raw, str)):
            self.output, self.output_is_structured = "\n".join(texts or [str(raw)]), False
        elif raw not in (None, ""):
            self.output, self.output_is_structured = encode(raw).decode(), True


def _read_diff(item: dict[str, Any]) -> Diff:
    old, new = (text if isinstance(text := item.get(key), str) else None for key in ("oldText", "newText"))
    diff = Diff(path=str(item.get("path", "")), old_text=old, new_text=new)
    if old and new and len(old) + len(new) > WHOLE_DIFF_CHARACTERS:
        before, after = (io.StringIO(text).readlines() for text in (old, new))
        start = _common_length(before, after)
        end = max(0, _common_length(before[start:][::-1], after[start:][::-1]) - CONTEXT_LINES)
        start = max(0, start - CONTEXT_LINES)
        if start or end:
            diff.old_text, diff.new_text = ("".join(lines[start : len(lines) - end]) for lines in (before, after))
            diff.line = start + 1
    return diff


def _common_length(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
