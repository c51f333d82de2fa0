"""Finds the shared libraries that Linux programs need. It reads their headers, so it works on any system."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.segments import InterpSegment

LOADED_LATER = ("libgcc_s.so.1", "libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2")
"""glibc opens these when it needs them, so no header names them."""


def loader_of(program: Path) -> str | None:
    """Return the path by which the program refers to the dynamic loader."""
    with program.open("rb") as file:
        segments = ELFFile(file).iter_segments()
        return next((it.get_interp_name() for it in segments if isinstance(it, InterpSegment)), None)


def libraries_of(files: Iterable[Path], folders: Sequence[Path], also: Sequence[str] = ()) -> dict[str, Path]:
    """Return, by name, what the files need and what that needs in turn. One that `folders` lack is left out."""
    found: dict[str, Path] = {}
    waiting = [(list(also), []), *map(_needs, files)]
    while waiting:
        names, own_folders = waiting.pop()
        for name in (name for name in names if name not in found and "/" not in name):
            if path := next((it / name for it in (*own_folders, *folders) if (it / name).is_file()), None):
                found[name] = path.resolve()
                waiting.append(_needs(path))
    return found


def _needs(path: Path) -> tuple[list[str], list[Path]]:
    """Return the names of the file's libraries, and the absolute folders in which it looks first."""
    names, folders = [], []
    with path.open("rb") as file:
        if file.read(4) == b"\x7fELF":
            try:
                for segment in ELFFile(file).iter_segments():
                    for tag in segment.iter_tags() if isinstance(segment, DynamicSegment) else ():
                        names += [it] if (it := getattr(tag, "needed", None)) else []
                        folders += (getattr(tag, "runpath", None) or getattr(tag, "rpath", "")).split(":")
            except ELFError:
                pass
    return names, [Path(folder) for folder in folders if folder.startswith("/")]
