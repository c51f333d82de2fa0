"""Finds the harnesses and runtimes that other packages register as entry points."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

from .errors import suggest

Kind = Literal["harness", "runtime"]
GROUPS: dict[Kind, str] = {"harness": "rollstream.harnesses", "runtime": "rollstream.runtimes"}


class MissingPlugin(ValueError):
    """No installed package provides the harness or runtime."""


@cache
def _installed(kind: Kind) -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=GROUPS[kind])}


def load_plugin(kind: Kind, name: str, built_in: Iterable[str]) -> Any:
    """The class registered under the name. Its `config_type` is its config model."""
    installed = _installed(kind)
    if name not in installed:
        raise MissingPlugin(
            f"the {kind} plugin {name!r} is not installed: install the package that registers it "
            f"under {GROUPS[kind]!r}, or {suggest(name, [*built_in, *installed])}"
        )
    try:
        return installed[name].load()
    except Exception as error:
        raise MissingPlugin(f"the {kind} plugin {name!r} failed to load ({error!r}); reinstall it") from error
