"""Reads a task's pictures into data URLs, so that they can be sent to workers with the task."""

import base64
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .jinja import Jinja, printable

MAX_BYTES = 16 * 2**20
# The formats that model APIs accept, by their first bytes. The APIs refuse a picture whose stated type is wrong, and a
# file's extension often is wrong.
_STARTS = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF.{4}WEBP"}
# The same formats in bare base64.
_BASE64 = re.compile(r"(?:iVBOR|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{20,}")
_FILE_NAME = re.compile(r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg)\s*\Z", re.IGNORECASE)
# Separates the pictures of a template that prints several. No path or URL can contain it.
_SEPARATOR = "\0"


def _as_source(value: Any) -> Any:
    """Print a column's picture, or its list of pictures, as what `read_images` takes."""
    if isinstance(value, list):
        return _SEPARATOR.join(str(_as_source(item)) for item in value)
    # `datasets` stores a picture as a table of these two keys.
    if isinstance(value, dict) and (inner := value.get("bytes") or value.get("path")):
        return _as_source(inner)
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else printable(value)


PICTURES = Jinja(_as_source)
"""The Jinja environment of `taskset.prompt_images`."""


def _kind(data: bytes) -> str | None:
    return next((kind for kind, start in _STARTS.items() if re.match(start, data)), None)


def has_picture_bytes(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_picture_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes) and bool(_kind(value))


def is_picture(value: Any) -> bool:
    """Return whether the value of a column named `image` is a picture, and not the name of a container image."""
    if isinstance(value, str):
        return value.startswith(("data:", "http://", "https://")) or bool(
            _BASE64.match(value[:100]) or _FILE_NAME.search(value[-100:])
        )
    return isinstance(value, bytes | dict | list) and bool(value)


def unsent_pictures(row: dict[str, Any]) -> list[str]:
    """Return a warning for each column that seems to name a picture, for a run that sends none."""
    firsts = {name: value[0] if isinstance(value, list) and value else value for name, value in row.items()}
    return [
        f"the column {name!r} seems to hold pictures, which the agent does not get; to send them, name it in "
        "taskset.prompt_images, and to leave them out, set that to []"
        for name, value in firsts.items()
        if re.search("image|img|picture|photo|figure", name, re.IGNORECASE)
        and isinstance(value, str)
        and is_picture(value)
    ]


def without_bytes(value: Any) -> Any:
    """Replace bytes, which a trace cannot hold, with their size and digest."""
    if isinstance(value, dict):
        return {key: without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_bytes, value))
    if not isinstance(value, bytes):
        return value
    return f"({len(value)} bytes, SHA-256 {hashlib.sha256(value).hexdigest()})"


def read_images(sources: Iterable[str], folder: Path) -> list[str]:
    """Return a data URL for each path, data URL or base64 text in `sources`, skipping empty ones. Raises ValueError."""
    urls, room = [], MAX_BYTES
    for source in filter(None, (part.strip() for text in sources for part in text.split(_SEPARATOR))):
        is_inline = source.startswith("data:") or _BASE64.fullmatch(source)
        data = base64.b64decode(source.rpartition(";base64,")[2]) if is_inline else _read(folder / source, room + 1)
        if (room := room - len(data)) < 0:
            raise ValueError("taskset.prompt_images: a task's pictures are over the limit of 16 MiB; shrink them")
        if not (kind := _kind(data)):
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
