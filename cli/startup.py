"""Tunes the process of a command that runs many child processes."""

import asyncio
import gc
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..workers.host.process import raise_file_limit

T = TypeVar("T")


def prepare_for_children() -> None:
    """Tune garbage collection. That affects the whole process, so only commands do it, never the Python API."""
    # By default the garbage collector repeatedly scans all imported modules, and every live session stalls meanwhile.
    gc.freeze()
    gc.set_threshold(5000, 4, 4)


def run_with_children(main: Coroutine[Any, Any, T]) -> T:
    """Call `asyncio.run`, after preparing the process to run many children."""
    raise_file_limit()
    prepare_for_children()
    return asyncio.run(main)
