"""Compiles the Jinja templates and expressions of `[taskset]`, and evaluates them over rows."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
from jinja2 import meta, nodes

from ...configs.errors import UsageError, list_names
from .jinja import SEED, Jinja, for_templates, plain_value
from .rows.base import Row

_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\{\{|\}\}).)*)\}\}", re.DOTALL)
_TEXT = Jinja()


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

    def _context(self, row: Row, seed: str) -> Row:
        whole = {"row": {name: for_templates(it) for name, it in row.items()}} if "row" in self._variables else {}
        return whole | {name: for_templates(row[name]) for name in self._variables if name in row} | {SEED: seed}

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        except jinja2.TemplateSyntaxError as error:
            is_syntax = not isinstance(error, jinja2.TemplateAssertionError)
            hint = ". A column whose name is not one word is written row['Its name']" if is_syntax else ""
            raise UsageError(f"{self.key}: line {error.lineno} of the template: {error.message}{hint}") from None
        except (RecursionError, SyntaxError):
            raise UsageError(f"{self.key}: the template is nested too deeply; simplify it") from None

    def _explain(self, error: Exception, row: Row) -> ValueError:
        problem = f"{self.key}: {error}"
        if not isinstance(error, jinja2.UndefinedError):
            return ValueError(problem)
        if "'str object' has no" in problem:
            return ValueError(f"{problem}; if that text spells a table, write (column | parse).key")
        kind = MissingColumn if problem.endswith("is undefined") else ValueError
        return kind(f"{problem}; the row's columns are: {list_names(row)}")


class MissingColumn(ValueError):
    """A row lacks a column that the config uses."""


class Template(_Compiled):
    """The templates of one config key: a single template, a list or a table. They render to the same shape."""

    def __init__(self, key: str, source: str | list[str] | dict[str, str], jinja: jinja2.Environment = _TEXT) -> None:
        super().__init__(key)
        with self._compiling():
            self._compiled = _map(source, lambda text: _compile(jinja, text))
            _map(source, self._note_columns)

    def render(self, row: Row, seed: str) -> Any:
        """Raises ValueError."""
        try:
            context = self._context(row, seed)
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

    def render(self, row: Row, seed: str) -> Any:
        """Raises ValueError."""
        try:
            return plain_value(self._compiled(self._context(row, seed)))
        except Exception as error:
            raise self._explain(error, row) from None


def inside_braces(template: str) -> str | None:
    """Return the expression in a template that is nothing but `{{ expression }}`, or else None."""
    return whole[1].strip("-") if (whole := _ONE_EXPRESSION.fullmatch(template)) else None


def _map(shape: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(shape, dict):
        return {change(path): change(text) for path, text in shape.items()}
    return [change(item) for item in shape] if isinstance(shape, list) else change(shape)
