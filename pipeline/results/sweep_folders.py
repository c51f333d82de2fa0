"""Finds the folders of a sweep's runs. A sweep has no folder of its own: DIR/NAME stands for its DIR/NAME-LABEL."""

import logging
from collections.abc import Container
from pathlib import Path

from ...configs.errors import UsageError
from ..files.base import Files, Location
from ..files.opening import open_files
from .folder import CONFIG, RunFolder

log = logging.getLogger(__name__)


def sweep_of(folder: RunFolder) -> str:
    """Return the name of the folder's sweep, or "". A folder that was copied or moved aside belongs to none."""
    try:
        spec = folder.find_spec()
    except UsageError as problem:
        log.warning("Left out: %s", problem)
        return ""
    return spec.sweep.name if spec and spec.sweep and spec.name == folder.files.name else ""


def folders_of_sweep(out: Files, sweep: str, besides: Container[str] = ()) -> list[RunFolder]:
    names = sorted(name for name in out.folders_with([CONFIG], 1) if name.startswith(f"{sweep}-"))
    folders = [RunFolder(out / name) for name in names if name not in besides]
    return [folder for folder in folders if sweep_of(folder) == sweep]


def split_location(location: Location) -> tuple[Files, str]:
    """Return DIR and NAME of DIR/NAME."""
    if isinstance(location, Path):
        return open_files(location.parent), location.name
    parent, _, name = location.rstrip("/").rpartition("/")
    return (open_files(location), "") if parent.endswith("/") else (open_files(parent), name)


def find_sweep_folders(location: Location) -> list[RunFolder]:
    """Return the folders of the sweep DIR/NAME, or none if there is no such sweep."""
    out, name = split_location(location)
    return folders_of_sweep(out, name) if name else []
