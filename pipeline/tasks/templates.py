"""Compiles the Jinja templates and expressions of `[taskset]`, and evaluates them over rows."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...configs.errors import UsageError, list_names
from .rows.base import Row

_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\{\{|\}\}).)*)\}\}", re.DOTALL)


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


# Filters such as `trim` and `join`, and the operator `~`, turn a value into text before `printable` sees it.
class _List(list[Any]):
    def __str__(self) -> str:
        _refuse_to_print(self)


class _Table(dict[str, Any]):
    def __str__(self) -> str:
        _refuse_to_print(self)


def _guarded(value: Any) -> Any:
    if isinstance(value, list):
        return _List(map(_guarded, value))
    return _Table({key: _guarded(item) for key, item in value.items()}) if isinstance(value, dict) else value


def environment(finalize: Callable[[Any], Any]) -> jinja2.Environment:
    """Return a Jinja environment that passes each value through `finalize` before printing it."""
    jinja = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=finalize
    )
    jinja.filters["string"] = lambda value: repr(value) if isinstance(value, list | dict) else str(value)
    return jinja


_TEXT = environment(printable)


class _Compiled:
    def __init__(self, key: str) -> None:
        self.key = f"taskset.{key}"
        self.columns: set[str] = set()
        """The columns that it names."""
        self._variables: set[str] = set()

    def _note_columns(self, source: str) -> None:
        tree = _TEXT.parse(source)
        variables = meta.find_undeclared_variables(tree)
        self.columns |= variables - {"row"}
        # Jinja leaves out the names of its own functions, such as `range` and `namespace`, but a column may have one.
        self._variables |= variables | {node.name for node in tree.find_all(nodes.Name) if node.name in _TEXT.globals}
        for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
            if isinstance(node.node, nodes.Name) and node.node.name == "row":
                name = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
                self.columns |= {name} if isinstance(name, str) and not hasattr(dict, name) else set()

    def _context(self, row: Row) -> Row:
        context = {name: _guarded(row[name]) for name in self._variables if name in row}
        return {"row": _guarded(row), **context} if "row" in self._variables else context

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{self.key}: line {error.lineno} of the template: {error.message}. "
                "A column whose name is not one word is written row['Its name']"
            ) from None
        except (RecursionError, SyntaxError):
            raise UsageError(f"{self.key}: the template is nested too deeply; simplify it") from None

    def _explain(self, error: Exception, row: Row) -> ValueError:
        if isinstance(error, jinja2.UndefinedError):
            return MissingColumn(f"{self.key}: {error.message}; the row's columns are: {list_names(row)}")
        return ValueError(f"{self.key}: {error}")


class MissingColumn(ValueError):
    """A row lacks a column that the config uses."""


class Template(_Compiled):
    """The templates of one config key: a single template, a list or a table. They render to the same shape."""

    def __init__(self, key: str, source: str | list[str] | dict[str, str], jinja: jinja2.Environment = _TEXT) -> None:
        super().__init__(key)
        with self._compiling():
            self._compiled = _map(source, lambda text: _compile(jinja, text))
            _map(source, self._note_columns)

    def render(self, row: Row) -> Any:
        """Raises ValueError."""
        try:
            context = self._context(row)
            return _map(self._compiled, lambda template: template.render(context))
        except Exception as error:
            raise self._explain(error, row) from None


def _compile(jinja: jinja2.Environment, source: str) -> jinja2.Template:
    template = jinja.from_string(source)
    # Each rendering copies the globals, which takes most of its time if they are left as Jinja's ChainMap.
    template.globals = dict(template.globals)
    return template


class Expression(_Compiled):
    """A Jinja expression, which gives a value of any type."""

    def __init__(self, key: str, source: str) -> None:
        super().__init__(key)
        source = inside_braces(source) or source
        with self._compiling():
            self._compiled = _TEXT.compile_expression(source, undefined_to_none=False)
            self._note_columns(f"{{{{ {source} }}}}")

    def render(self, row: Row) -> Any:
        """Raises ValueError."""
        try:
            value = self._compiled(self._context(row))
            # An undefined name raises its error only when it is used.
            return str(value) if isinstance(value, jinja2.Undefined) else _unguarded(value)
        except Exception as error:
            raise self._explain(error, row) from None


def _unguarded(value: Any) -> Any:
    if isinstance(value, list | tuple | Iterator):
        return list(map(_unguarded, value))
    return {key: _unguarded(item) for key, item in value.items()} if isinstance(value, dict) else value


def inside_braces(template: str) -> str | None:
    """Return the expression in a template that is nothing but `{{ expression }}`, or else None."""
    return whole[1].strip("-") if (whole := _ONE_EXPRESSION.fullmatch(template)) else None


def _map(shape: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(shape, dict):
        return {change(path): change(text) for path, text in shape.items()}
    return [change(item) for item in shape] if isinstance(shape, list) else change(shape)
