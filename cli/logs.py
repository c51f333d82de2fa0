"""Log lines, as text or JSON, with the ids of the run and the rollout."""

import json
import logging
from datetime import UTC, datetime

from .terminal import say


class _Handler(logging.Handler):
    def __init__(self, style: str, stage: str | None) -> None:
        super().__init__()
        self._style = style
        self._stage = stage

    def emit(self, record: logging.LogRecord) -> None:
        ids = {key: value for key in ("run", "rollout") if (value := getattr(record, key, None))}
        message, level = self.format(record), record.levelname.lower()
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if self._style == "json":
            line = json.dumps({"time": time, "level": level, "stage": self._stage, **ids, "message": message})
        else:
            origin = [time, level, self._stage] if self._stage else [f"{level}:"]
            line = " ".join([*origin, *(f"{key}={value}" for key, value in ids.items()), message])
            # Indent continuation lines, so that an agent's stderr in a message cannot be mistaken for a log line.
            line = line.replace("\n", "\n    ")
        say(line)


def set_up_logging(level: str = "warning", style: str = "text", stage: str | None = None) -> None:
    logging.basicConfig(handlers=[_Handler(style, stage)], format="%(message)s", level=logging.WARNING, force=True)
    logging.getLogger("rollstream").setLevel(level.upper())
