"""Reads the files of user code that travel with a run: reward files, the flow's file, and what they import."""

import ast
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from .errors import UsageError
from .loading import read_text
from .rewards import ScoringConfig
from .run import RunConfig

BESIDE = "/../"
"""In a run's sources, a file that "rewards.py" imports has a name such as "rewards.py/../helper.py"."""
MAX_IMPORTED_FILES = 200


def read_reward_sources(scoring: ScoringConfig, config_dir: Path) -> dict[str, str]:
    """Return the text of each reward file and its imports, keyed by the path as written in the config."""
    sources: dict[str, str] = {}
    for key, function in scoring.functions().items():
        sources |= _with_imports(function.file, config_dir, f"{key}.fn: ") if function.file else {}
    return sources


def read_sources(config: RunConfig, config_dir: Path) -> dict[str, str]:
    """Return what `read_reward_sources` does, and the same for the flow's file."""
    flow = _with_imports(file, config_dir, "env.id: ") if (file := config.env.file) else {}
    return read_reward_sources(config, config_dir) | flow


def imports_of(file: str, sources: Mapping[str, str]) -> dict[str, str]:
    """Return the text of the files that `file` imports, by their paths from its folder."""
    prefix = file + BESIDE
    return {name.removeprefix(prefix): text for name, text in sources.items() if name.startswith(prefix)}


def _with_imports(file: str, config_dir: Path, context: str) -> dict[str, str]:
    path, found = (config_dir / file).resolve(), {}
    text = read_text(config_dir / file, context)
    unread = [name for name in _imported_files(path.name, text, path.parent) if name != path.name]
    while unread:
        if (name := unread.pop()) not in found:
            found[name] = read_text(path.parent / name, context)
            unread += _imported_files(name, found[name], path.parent)
        if len(found) > MAX_IMPORTED_FILES:
            raise UsageError(
                f"{context}{file} imports more than {MAX_IMPORTED_FILES} files from its folder; "
                "install them as a package on each machine instead"
            )
    return {file: text} | {f"{file}{BESIDE}{name}": found[name] for name in sorted(found)}


def _imported_files(importer: str, source: str, folder: Path) -> Iterator[str]:
    """Yield the files under `folder` that the import statements of one file would load."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return  # Loading the file reports this, with its line.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = importer.split("/")[: -node.level] if node.level else []
            package += node.module.split(".") if node.module else []
            modules = [[*package, alias.name] for alias in node.names]
        else:
            continue
        for parts in modules:
            stems = ("/".join(parts[:count]) for count in range(1, len(parts) + 1))
            files = [
                name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py") if (folder / name).is_file()
            ]
            # A file may not take the place of an installed module, just because it has the same name.
            if files and (getattr(node, "level", 0) or parts[0] not in _installed_modules()):
                yield from files


@cache
def _installed_modules() -> set[str]:
    from importlib.metadata import packages_distributions

    return {*sys.stdlib_module_names, *packages_distributions()}
