"""Reads and writes files in folders that an agent may have changed.

A write replaces whatever is in its way and never follows a symlink.
"""

import os
import stat

Entries = dict[str, tuple[int, bytes]]
"""Maps a relative path to a mode and data.

The mode says whether the entry is a file, a folder or a symlink. The data is a file's content or a symlink's target.
"""
LEFT_OUT = 0
"""The mode of an entry that was not read, because it did not fit a limit."""


def text_entries(files: "dict[str, str]") -> Entries:
    return {
        name: (stat.S_IFREG | (0o755 if text.startswith("#!") else 0o644), text.encode())
        for name, text in files.items()
    }


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _clear(path: str) -> None:
    if _is_real_folder(path):
        import shutil

        try:
            shutil.rmtree(path)
        except (OSError, RecursionError):
            # Agents can leave read-only folders, and folders nested deeper than Python's recursion limit. Move such a
            # folder aside; it is removed with the box.
            os.rename(path, f"{os.path.dirname(path)}/.replaced-{os.urandom(8).hex()}")
    elif os.path.lexists(path):
        os.unlink(path)


def _make_real_folder(path: str, made: "list[str]") -> None:
    if not _is_real_folder(path):
        _clear(path)
        os.makedirs(path)
        made.append(path)
    elif not os.access(path, os.W_OK | os.X_OK):
        os.chmod(path, 0o700)


def write(root: str, entries: Entries, emptied: bool = False) -> "list[str]":
    """Write the entries under `root` and return the paths created. With `emptied`, clear `root` first."""
    made: list[str] = []
    _make_real_folder(root, made)
    for name in os.listdir(root) if emptied else ():
        _clear(f"{root}/{name}")
    for name, (mode, data) in entries.items():
        path, parts = root, [part for part in name.split("/") if part not in ("", ".")]
        for part in parts if stat.S_ISDIR(mode) else parts[:-1]:
            _make_real_folder(path := f"{path}/{part}", made)
        if stat.S_ISDIR(mode):
            os.chmod(path, stat.S_IMODE(mode))
            continue
        _clear(path := f"{path}/{parts[-1]}")
        made.append(path)
        if stat.S_ISLNK(mode):
            os.symlink(data, path)
            continue
        with open(path, "xb") as file:
            file.write(data)
            os.fchmod(file.fileno(), stat.S_IMODE(mode))
    return made


def read(path: str, limit: int) -> bytes:
    """Return the last `limit` bytes of a regular file. Raises OSError for anything else."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError("not a regular file")
        file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
        return file.read(limit)
