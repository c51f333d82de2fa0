"""Jinja as task templates have it: it prints only text and numbers, and gives the same result each time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...configs.errors import list_names
from .cells import parse_cell

SEED = "task id"
"""The variable that seeds `shuffle` and `random`. No template can name it, since it has a space."""
_TEXT_FILTERS = {
    *("capitalize", "center", "escape", "indent", "lower", "replace", "striptags"),
    *("title", "trim", "truncate", "upper", "wordwrap"),
}


def _refuse_to_print(value: Any) -> NoReturn:
    if value is None:
        raise ValueError("the template prints a value that is null; fill it in, or write {{ column or '' }}")
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and ("content" in first or "from" in first):
        remedy = "name the column in taskset.messages instead, or take one text out, as in {{ column[-1].content }}"
        raise ValueError(f"the template prints a list of messages; {remedy}")
    if isinstance(value, bytes) or (isinstance(value, dict) and isinstance(value.get("bytes"), bytes)):
        raise ValueError("the template prints bytes; to send a picture, name its column in taskset.prompt_images")
    if isinstance(value, dict):
        remedy = "take the text out, as in {{ column.key }}, or write {{ column | tojson }}"
        raise ValueError(f"the template prints a table, with the keys {list_names(value)}; {remedy}")
    if callable(value):
        raise ValueError("the template prints a method; call it, or write column['items'] for a key of that name")
    remedy = "write {{ column | join('\\n') }}, {{ column[0] }}, a {% for %} loop, or {{ column | tojson }}"
    raise ValueError(f"the template prints a list; {remedy}")


def printable(value: Any) -> Any:
    """Return the value if it is text or a number. Raises ValueError for what Jinja would print as Python code."""
    return value if isinstance(value, str | int | float | jinja2.Undefined) else _refuse_to_print(value)


class _ListText(str):
    """Text that spells a list, as a CSV cell does. It prints as it is, but a loop or an index gets the list's items."""

    parsed: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.parsed)

    def __len__(self) -> int:
        return len(self.parsed)

    def __getitem__(self, key: Any) -> Any:
        return self.parsed[key] if isinstance(key, int) else str(self)[key]


def for_templates(value: Any) -> Any:
    """Return a column's value as templates get it."""
    if type(value) is not str or not value.startswith("[") or not isinstance(parsed := parse_cell(value), list):
        return value
    text = _ListText(value)
    text.parsed = parsed
    return text


def plain_value(value: Any) -> Any:
    """Return an expression's result in JSON's types."""
    if isinstance(value, list | tuple | Iterator):
        return list(map(plain_value, value))
    if isinstance(value, dict):
        return {key: plain_value(item) for key, item in value.items()}
    # An undefined name raises its error only when it is used, as it is here.
    return str(value) if isinstance(value, str | jinja2.Undefined) else value


@jinja2.pass_context
def _shuffle(context: Context, items: Iterable[Any]) -> list[Any]:
    def rank(pair: tuple[int, Any]) -> bytes:
        return hashlib.sha256(f"{context.get(SEED)} {pair[0]}".encode(errors="surrogatepass")).digest()

    return [item for _, item in sorted(enumerate(items), key=rank)]


class Jinja(ImmutableSandboxedEnvironment):
    def __init__(self, finalize: Callable[[Any], Any] = printable) -> None:
        """Each value passes through `finalize` before it is printed."""
        super().__init__(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=finalize)
        self.filters |= {
            "parse": lambda value: parse_cell(str(value) if isinstance(value, str) else value),
            "shuffle": _shuffle,
            "random": jinja2.pass_context(lambda context, items: _shuffle(context, items)[0]),
            "printable": printable,
            "printable items": lambda items: map(printable, items),
        }

    def _generate(self, source: nodes.Template, *args: Any, **kwargs: Any) -> str:
        """Check the inputs of `~`, `join` and the text filters too, since they make text before `finalize` sees it."""

        def checked(value: nodes.Expr, check: str = "printable") -> nodes.Expr:
            return nodes.Filter(value, check, [], [], None, None, lineno=value.lineno, environment=self)

        for node in list(source.find_all((nodes.Concat, nodes.Filter))):
            if isinstance(node, nodes.Concat):
                node.nodes = list(map(checked, node.nodes))
            elif node.node and node.name in _TEXT_FILTERS:
                node.node = checked(node.node)
            elif node.node and node.name == "join" and len(node.args) < 2 and not node.kwargs:
                node.node = checked(node.node, "printable items")
        return super()._generate(source, *args, **kwargs)
