"""Loads a user's function, from an installed module or from a file whose text is stored with the run."""

import builtins
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import linecache
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..schemas.encoding import encode


class _Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves a user's file and the files that it imports as one package, named by a hash of their text.

    One process serves many runs, and two of them may each have a different "helper.py".
    """

    def __init__(self, name: str, folder: Path, files: Mapping[str, str]) -> None:
        self._name, self._folder, self._files = name, folder, files
        self._top_names = {path.partition("/")[0].removesuffix(".py") for path in files}
        self._builtins = vars(builtins) | {"__import__": self._import}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if package != self._name:
            return None
        stem = inner.replace(".", "/")
        file = next((it for it in (f"{stem}/__init__.py", f"{stem}.py") if it in self._files), None)
        is_package = not stem or (file != f"{stem}.py" and any(it.startswith(f"{stem}/") for it in self._files))
        if not file and not is_package:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, loader_state=file, is_package=is_package)

    def exec_module(self, module: types.ModuleType) -> None:
        if file := module.__spec__ and module.__spec__.loader_state:
            self.run(module, str(self._folder / file), self._files[file])

    def run(self, module: types.ModuleType, path: str, source: str) -> None:
        vars(module).update(__file__=path, __builtins__=self._builtins)
        # Cache the source lines for tracebacks, because the file may not exist on this machine.
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        exec(compile(source, path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> types.ModuleType:
        """Stand in for `__import__` in the user's files, so that `import helper` finds this package's helper."""
        top = name.partition(".")[0]
        if level or top not in self._top_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._name}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self._name}.{top}"]


def _module_from_source(path: str, source: str, imports: Mapping[str, str]) -> types.ModuleType:
    package = f"rollstream_user_{hashlib.sha256(encode([path, source, imports])).hexdigest()[:12]}"
    if loaded := sys.modules.get(name := f"{package}._main"):
        return loaded
    files = _Package(package, Path(path).parent, imports)
    if package not in sys.modules:
        sys.meta_path.insert(0, files)
        importlib.import_module(package)
    # Register the module before it runs, because dataclasses look it up by name.
    module = sys.modules[name] = types.ModuleType(name)
    module.__package__ = package
    try:
        files.run(module, path, source)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_function(name: str, file: tuple[str, str, Mapping[str, str]] | None) -> Any:
    """Return the function that "WHERE:FUNCTION" names, or None if the module has no such function.

    `file` is a source file's path and text, and the text of the files that it imports by their paths from its folder.
    If it is None, WHERE is imported as a module.
    """
    where, _, function = name.rpartition(":")
    return getattr(_module_from_source(*file) if file else importlib.import_module(where), function, None)
