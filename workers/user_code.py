"""Loads a user's function, from an installed module or from a file whose text is stored with the run."""

import hashlib
import importlib
import linecache
import sys
import types
from functools import cache
from typing import Any


@cache
def _module_from_source(path: str, source: str) -> types.ModuleType:
    module = types.ModuleType(f"rollstream_user_{hashlib.sha256(source.encode()).hexdigest()[:12]}")
    module.__file__ = path
    # Register the module, because dataclasses look it up by name. Cache the source lines for tracebacks, because the
    # file may not exist on this machine.
    sys.modules[module.__name__] = module
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def load_function(name: str, file: tuple[str, str] | None) -> Any:
    """Return the function that "WHERE:FUNCTION" names, or None if the module has no such function.

    `file` is the path and the text of a source file to load. If it is None, WHERE is imported as a module.
    """
    where, _, function = name.rpartition(":")
    return getattr(_module_from_source(*file) if file else importlib.import_module(where), function, None)
