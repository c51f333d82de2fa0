"""Renders templates. Every value is shown as plain text: markup is escaped, and control characters are spelled out."""

import functools
import re
import time
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from aiohttp import web
from markupsafe import Markup

from ...schemas.messages import Message
from .. import conclusions, trace_view
from ..formatting import counted, fixed, natural_order, number
from ..terminal import dollars, printable
from . import board_charts

SHOWN_CHARACTERS = 100_000
AROUND_KEPT_CHARACTERS = 2000
_PICTURE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[\w+/=]+")
# Jinja gives an imported macro none of the page's values, so `_finalize` gets this one here.
_kept: ContextVar[Sequence[str]] = ContextVar("kept", default=())


def _finalize(value: Any, limit: int = SHOWN_CHARACTERS) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return "" if value is None else value
    value = value.replace("\r\n", "\n")
    return printable(_shortened(value, limit // 2) if len(value) > limit and not _PICTURE.fullmatch(value) else value)


def _shortened(text: str, half: int) -> str:
    """Return the two ends of the text, and the surroundings of the first text to keep that it has."""
    spans = [(len(text) - half, len(text))]
    if kept := next((it for it in _kept.get() if it in text), None):
        start = text.index(kept)
        spans.append((start - AROUND_KEPT_CHARACTERS, start + len(kept) + AROUND_KEPT_CHARACTERS))
    shown, reached = text[:half], half
    for start, end in sorted(spans):
        shown += f"\n[{start - reached:,} more characters are in the JSON]\n" if start > reached else ""
        shown, reached = shown + text[max(start, reached) : end], max(reached, end)
    return shown


def _pictures(message: Message) -> list[str]:
    """Return the message's images that are embedded as data URLs. Remote images are never loaded."""
    parts = message.content if isinstance(message.content, list) else []
    return [url for part in parts if _PICTURE.fullmatch(url := str(part.get("image_url", {}).get("url")))]


def _in_natural_order(items: Iterable[Any], attribute: str | None = None) -> list[Any]:
    return sorted(items, key=lambda item: natural_order(getattr(item, attribute) if attribute else item))


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds // 60:.0f} min {int(seconds % 60)} s"


def link(*parts: str) -> str:
    return "/" + "/".join(quote(part, safe="@", errors="replace") for part in parts)


_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals |= {"link": link, "trace_view": trace_view, "conclusions": conclusions, "board_charts": board_charts}
_JINJA.filters |= {
    "thousands": "{:,}".format,
    "score": lambda value, sign="": "" if value is None else number(value, sign),
    "counted": counted,
    "fixed": fixed,
    "natural": _in_natural_order,
    "dollars": lambda usd: "" if usd is None else dollars(usd),
    "duration": _duration,
    "clock": lambda moment: time.strftime("%d %b %H:%M:%S", time.localtime(moment)) if moment else "",
    "pictures": _pictures,
}


def fill(template: str, /, **values: Any) -> str:
    return _JINJA.get_template(template).render(values)


def fill_briefly(template: str, limit: int, with_pictures: bool, /, **values: Any) -> str:
    """Like `fill`, but cut each text to `limit` characters."""
    return _brief_environment(limit, with_pictures).get_template(template).render(values)


@functools.cache
def _brief_environment(limit: int, with_pictures: bool) -> jinja2.Environment:
    environment = _JINJA.overlay(finalize=functools.partial(_finalize, limit=limit), cache_size=50)
    environment.filters = _JINJA.filters | ({} if with_pictures else {"pictures": lambda _: []})
    return environment


def render(template: str, status: int = 200, kept_texts: Sequence[str] = (), **values: Any) -> web.Response:
    """A text that is too long to show whole keeps the first of `kept_texts` that it has."""
    token = _kept.set(kept_texts)
    try:
        page = fill(template, **{"live": False, "notes": []} | values)
    finally:
        _kept.reset(token)
    return web.Response(status=status, text=page, content_type="text/html")
