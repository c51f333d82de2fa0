"""CSV for spreadsheets, with a row for each rollout. No text in it can become a formula."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....configs.errors import UsageError
from ....schemas.encoding import encode, whole_characters
from ....schemas.episode import WireEpisode
from ....schemas.trace import WireTrace
from .rows import row_of

# Excel's limits. It counts a cell's characters in UTF-16.
CELL_CHARACTERS, MOST_COLUMNS, MOST_ROWS = 32_767, 16_384, 1_048_576

_FIRST = "run rollout task index status reward"
_LAST = (
    "stop_condition error_type error model harness attempt turns calls input_tokens cached_tokens output_tokens "
    "cost_usd agent_seconds prompt reply"
)
_OF_OTHER_SEATS = ("model", "reward", "input_tokens", "output_tokens", "cost_usd", "reply")
_TOKENS = ("input_tokens", "cached_tokens", "output_tokens")
# A spreadsheet may skip spaces and invisible characters first, and takes the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r\n]|[\s\u200b-\u200f\u202a-\u202e\u2060\ufeff]*+[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Readers end a cell or a file at some control characters, so each is written as its Unicode symbol, such as U+241B.
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}


def cell_of(value: Any) -> str | int | float | None:
    if value is None or type(value) in (int, float):
        return value
    text = whole_characters(value if isinstance(value, str) else encode(value).decode()).translate(_CONTROLS)
    text = f"'{text}" if _FORMULA.match(text) else text
    if len(units := text.encode("utf-16-le")) <= 2 * CELL_CHARACTERS:
        return text
    kept = CELL_CHARACTERS // 2 - 50
    head, tail = (half.decode("utf-16-le", "ignore") for half in (units[: 2 * kept], units[-2 * kept :]))
    return f"{head} [{len(text) - len(head) - len(tail):,} characters are left out] {tail}"


def _seat_row(trace: WireTrace) -> dict[str, Any]:
    is_counted = any(call.usage for call in trace.calls)
    return row_of(trace) | {"cost_usd": trace.cost} | ({} if is_counted else dict.fromkeys(_TOKENS))


def _row(episode: WireEpisode) -> dict[str, Any]:
    primary, *others = episode.traces
    row = _seat_row(primary)
    row |= {f"task.{name}": value for name, value in primary.task.data.row().items() if name not in ("id", "prompt")}
    for seat in map(_seat_row, others):
        row |= {f"seats.{seat['seat']}.{name}": seat[name] for name in _OF_OTHER_SEATS}
    return row


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    """Write the table and return its row count. `episodes` is iterated twice, first to find the columns."""
    named = {name: None for episode in episodes for name in _row(episode) if "." in name}
    scores = [name for name in named if name.startswith(("rewards.", "metrics."))]
    columns, count = list(dict.fromkeys([*_FIRST.split(), *scores, *_LAST.split(), *named])), 0
    if len(columns) > MOST_COLUMNS:
        raise UsageError(f"the run has {len(columns):,} columns, more than a spreadsheet holds; use --format parquet")
    # Excel reads a file as UTF-8 only if it starts with a byte order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell_of, columns))
        for count, row in enumerate(map(_row, episodes), 1):
            if count >= MOST_ROWS:
                raise UsageError("the run has more rollouts than a spreadsheet has rows; use --format parquet")
            writer.writerow(cell_of(row.get(name)) for name in columns)
    return count
