"""What a worker can have done in its box, apart from starting processes. Each call returns bytes, or raises OSError."""

import os

TYPE_CHECKING = False  # Importing `typing` would add a quarter to a box's start.
if TYPE_CHECKING:
    from . import files
else:  # Run as a folder, it has no package.
    import files

FALLBACK_HOME = "/home/agent"


class Box:
    def __init__(self) -> None:
        self.owner: tuple[int, int, list[int]] | None = None
        """The user, group and further groups that programs run as, if not as we do."""

    def become(self, user: str) -> bytes:
        """Take the user as `docker run --user` does, and return its home."""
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
        self.owner = (uid, gid, groups) if uid or gid else None
        usable = os.path.isdir(home) and home != "/" and os.stat(home).st_uid == uid
        return os.fsencode(home if usable else f"{FALLBACK_HOME}-{uid}")

    def make_dirs(self, folders: "list[str]") -> bytes:
        for folder in folders:
            if not os.path.isdir(folder):
                self.write(folder, {}, False)
                os.chmod(folder, 0o1777 if folder.endswith("/tmp") else 0o755)
        return os.fsencode(os.path.realpath(folders[-1]))

    def copy(self, target: str, name: "str | None", entries: "files.Entries") -> bytes:
        """As COPY does: a file, which has a `name`, goes into the target if that is a folder."""
        if name and not os.path.isdir(target):
            target, new_name = os.path.split(target)
            entries = {new_name: entries[name]}
        return self.write(os.path.realpath(target), entries, False)

    def link(self, links: "dict[str, str]") -> bytes:
        """Those that the image lacks."""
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
        return b"+" + files.read(path, limit) if os.path.lexists(path) else b""

    def collect(self, root: str, globs: "list[str]", max_bytes: int, exclude: "list[str]") -> bytes:
        import json
        from pathlib import Path

        return json.dumps(__import__("artifacts").collect(Path(root), globs, max_bytes, exclude)).encode()
