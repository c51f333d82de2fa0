"""Writes in a folder that an agent has had its hands on, replacing whatever is in the way and following no link."""

import os
import stat

Entries = dict[str, tuple[int, bytes]]
"""By relative path: a mode, which tells files, folders and links apart, and a file's content or a link's target."""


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
            # Agents leave read-only folders, and folders nested deeper than Python recurses. They go with the box.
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
    """Returns the paths that it made. With `emptied`, the root keeps nothing else."""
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
    """The end of a regular file. Raises OSError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError("not a regular file")
        file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
        return file.read(limit)
