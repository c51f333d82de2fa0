"""The calls that a worker can make on its box's files and user. Each returns bytes or raises OSError."""

import os

TYPE_CHECKING = False  # Importing `typing` would make a box's start 25% slower.
if TYPE_CHECKING:
    from . import files
else:  # The supervisor runs as a script, where relative imports do not work.
    import files

FALLBACK_HOME = "/home/agent"


class Box:
    def __init__(self) -> None:
        self.owner: tuple[int, int, list[int]] | None = None
        """The uid, gid and supplementary groups that programs run as, or None to run them as the supervisor's user."""
        self._reserve: int | None = None

    def reserve(self, size: int) -> bytes:
        """Hold back that much of the disk, in a file that has no name. A size of 0 gives it back."""
        if self._reserve is not None:
            os.close(self._reserve)
        self._reserve = os.open("/tmp", os.O_TMPFILE | os.O_WRONLY, 0o600) if size else None
        if self._reserve is not None:
            os.posix_fallocate(self._reserve, 0, size)
        return b""

    def is_disk_full(self) -> bytes:
        disk = os.statvfs("/")
        return b"full" if disk.f_bavail * disk.f_frsize < 2**19 or (disk.f_files and not disk.f_favail) else b""

    def become(self, user: str) -> bytes:
        """Set the user that later programs run as, given as for `docker run --user`. Return that user's home."""
        import grp
        import pwd

        name, _, group = user.partition(":")
        try:
            entry = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
            uid, gid, groups, home = (
                entry.pw_uid,
                entry.pw_gid,
                os.getgrouplist(entry.pw_name, entry.pw_gid),
                entry.pw_dir,
            )
        except KeyError:
            if not name.isdigit() and name != "root":
                raise OSError(f"the image has no user {name!r}") from None
            uid, gid, groups, home = int(name) if name.isdigit() else 0, 0, [], ""
        try:
            gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid if group else gid
        except KeyError:
            raise OSError(f"the image has no group {group!r}") from None
        if os.getuid() not in (0, uid):
            raise OSError(f"the box does not run as root, so it cannot run programs as {user!r}")
        self.owner = (uid, gid, groups) if (uid or gid) and not os.getuid() else None
        usable = os.path.isdir(home) and home != "/" and os.stat(home).st_uid == uid
        return os.fsencode(home if usable else f"{FALLBACK_HOME}-{uid}")

    def describe(self) -> bytes:
        """Return what the provider gave the supervisor: its user, its folder and its variables, separated by NULs."""
        variables = (f"{name}={value}" for name, value in os.environ.items())
        return os.fsencode("\0".join([str(os.getuid()), os.getcwd(), *variables]))

    def connects(self, addresses: "list[tuple[str, int]]", seconds: float) -> bytes:
        """Return b"yes" if a connection can be opened to each of the addresses."""
        import socket

        try:
            for address in addresses:
                socket.create_connection(address, seconds).close()
        except OSError:
            return b""
        return b"yes"

    def make_dirs(self, folders: "list[str]") -> bytes:
        for folder in folders:
            if not os.path.isdir(folder):
                self.write(folder, {}, False)
                os.chmod(folder, 0o1777 if folder.endswith("/tmp") else 0o755)
        return os.fsencode(os.path.realpath(folders[-1]))

    def copy(self, target: str, name: "str | None", entries: "files.Entries") -> bytes:
        """Copy like a Dockerfile's COPY.

        A single file, given by `name`, goes into `target` if that is a folder, and otherwise becomes `target`.
        """
        if name and not os.path.isdir(target):
            target, new_name = os.path.split(target)
            entries = {new_name: entries[name]}
        return self.write(os.path.realpath(target), entries, False)

    def link(self, links: "dict[str, str]") -> bytes:
        """Create each symlink (path to target) unless the image already has something at that path."""
        for path, target in links.items():
            if not os.path.lexists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(target, path)
        return b""

    def write(self, root: str, entries: "files.Entries", emptied: bool) -> bytes:
        for path in files.write(root.rstrip("/") or "/.", entries, emptied):
            if self.owner:
                os.lchown(path, *self.owner[:2])
        return b""

    def read(self, path: str, limit: int) -> bytes:
        """Return b"+" and the end of the file, or b"" if it does not exist. The prefix marks an empty file as found."""
        return b"+" + files.read(path, limit) if os.path.lexists(path) else b""

    def archive(self, path: str, exclude: "list[str]", max_bytes: int) -> bytes:
        return __import__("trees").archive(path, exclude, max_bytes)

    def collect(self, root: str, globs: "list[str]", max_bytes: int, exclude: "list[str]") -> bytes:
        import json
        from pathlib import Path

        return json.dumps(__import__("artifacts").collect(Path(root), globs, max_bytes, exclude)).encode()
