"""Reads a task's pictures into data URLs, so that they can be sent to workers with the task."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path

MAX_BYTES = 16 * 2**20
# The formats that model APIs accept, by their first bytes. The APIs refuse a picture whose stated type is wrong, and a
# file's extension often is wrong.
_STARTS = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF.{4}WEBP"}


def read_images(sources: Iterable[str], folder: Path) -> list[str]:
    """Return a data URL for each path or data URL in `sources`, skipping empty ones. Raises ValueError."""
    urls, room = [], MAX_BYTES
    for source in filter(None, map(str.strip, sources)):
        is_url = source.startswith("data:")
        data = base64.b64decode(source.partition(";base64,")[2]) if is_url else _read(folder / source, room + 1)
        if (room := room - len(data)) < 0:
            raise ValueError("taskset.prompt_images: a task's pictures are over the limit of 16 MiB; shrink them")
        if not (kind := next((kind for kind, start in _STARTS.items() if re.match(start, data)), None)):
            raise ValueError(f"taskset.prompt_images: {source[:80]!r} is not a PNG, JPEG, GIF or WebP picture")
        urls.append(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    return urls


def _read(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise ValueError(
            f"taskset.prompt_images: cannot read {str(path)[:300]} ({error.strerror}); "
            "give a path relative to the task file's folder, or a data URL"
        ) from None
