"""Chooses the installed Python packages that go with an agent. A whole environment could be gigabytes."""

import ast
import contextlib
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from . import downloads
from .contents import Files, files_under


def imported_by(files: Iterable[Path]) -> list[metadata.Distribution]:
    """Return the packages of this Python that the files have an `import` for, and all that those require."""
    modules = {name for path in files if path.suffix == ".py" for name in _imports(path)} - sys.stdlib_module_names
    providers = metadata.packages_distributions() if modules else {}
    waiting = [(name, "") for module in modules for name in providers.get(module, ())]
    seen, found = set(), dict[str, metadata.Distribution]()
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        with contextlib.suppress(metadata.PackageNotFoundError):
            package = metadata.distribution(wanted[0])
            found[package.name] = package
            for it in map(Requirement, package.requires or ()):
                if not it.marker or it.marker.evaluate({"extra": wanted[1]}):
                    waiting += [(it.name, extra) for extra in ("", *it.extras)]
    return list(found.values())


def _imports(path: Path) -> Iterable[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def files_of(packages: Sequence[metadata.Distribution], site: str, version: str, foreign_arch: str | None) -> Files:
    """List the packages' files under `site`. With `foreign_arch`, a compiled one is replaced by its Linux build."""
    files: Files = {}
    compiled = []
    for package in packages:
        if foreign_arch and "-none-any" not in (package.read_text("WHEEL") or "-none-any"):
            compiled.append(f"{package.name}=={package.version}")
            continue
        paths = {f"{site}/{it}": Path(it.locate()) for it in package.files or () if it.parts[0] != ".."}
        files |= {name: path for name, path in paths.items() if path.is_file()}
    if foreign_arch and compiled:
        files |= files_under(downloads.wheels_folder(compiled, version, foreign_arch), site)
    return files
