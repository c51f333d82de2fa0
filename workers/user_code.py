"""Loads a user's function, from an installed module or from a file that travelled with the run."""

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
    # Dataclasses look their module up by name, and tracebacks look for lines that may not be on this machine.
    sys.modules[module.__name__] = module
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def load_function(name: str, file: tuple[str, str] | None) -> Any:
    """Of "WHERE:FUNCTION", given a file's path and text. None if there is no such function."""
    where, _, function = name.rpartition(":")
    return getattr(_module_from_source(*file) if file else importlib.import_module(where), function, None)
