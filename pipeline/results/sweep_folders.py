"""Finds the folders of a sweep's runs. A sweep has no folder of its own: DIR/NAME stands for its DIR/NAME-LABEL."""

from collections.abc import Container
from pathlib import Path

from ..files.base import Files, Location
from ..files.opening import open_files
from .folder import CONFIG, RunFolder


def folders_of_sweep(out: Files, sweep: str, besides: Container[str] = ()) -> list[RunFolder]:
    # A name with a dot is of a folder that was moved aside.
    names = sorted(name for name in out.folders_with([CONFIG], 1) if name.startswith(f"{sweep}-") and "." not in name)
    folders = [RunFolder(out / name) for name in names if name not in besides]
    return [folder for folder in folders if (place := folder.read_spec().sweep) and place.name == sweep]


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
