"""Reads the parts of a Dockerfile that apply without a build: the last stage's WORKDIR, ENV and local COPY."""

import contextlib
import json
import posixpath
import re
import shlex
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Self

from ...schemas.task import Tree, unpack
from ..supervisor.files import Entries

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")


def _instructions(dockerfile: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each instruction's keyword and arguments. Skip those that have `--from` or cannot be parsed."""
    lines = [line for line in dockerfile.splitlines() if not line.lstrip().startswith("#")]
    # The lines of a here-document are a file's text, not instructions.
    text = re.sub(r"(?ms)^[^\n]*<<-?[\"']?(\w+)[^\n]*\n.*?^\s*\1$", "", "\n".join(lines))
    for line in re.sub(r"\\[ \t]*\n", " ", text).splitlines():
        verb, rest = (*line.split(None, 1), "", "")[:2]
        with contextlib.suppress(ValueError):
            flags = re.match(r"(?:--\S+\s+)*", rest)
            assert flags
            rest = rest[flags.end() :]
            words = json.loads(rest) if rest.startswith("[") else shlex.split(rest)
            if "--from" not in flags[0] and words:
                yield verb.upper(), list(map(str, words))


def _expanded(text: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: values.get(found[1] or found[2]) or found[3] or "", text)


@dataclass
class Dockerfile:
    workdir: str | None = None
    folders: list[str] = field(default_factory=list)
    variables: list[tuple[str, str]] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    copies: list[tuple[str, str | None, Entries]] = field(default_factory=list)
    """The arguments of the supervisor's `copy` calls.

    Each has the target, a name and the entries. The name is set only for a single file whose target has no trailing
    slash.
    """

    @classmethod
    def of(cls, build: Tree) -> Self:
        context, image = unpack(build), cls()
        for verb, words in _instructions(context["Dockerfile"][1].decode("utf-8-sig", errors="replace")):
            pairs = [(word.partition("=")[0], word.partition("=")[2]) for word in words if "=" in word]
            if verb == "FROM":
                image = cls(arguments=image.arguments)
            elif verb == "ARG":
                image.arguments |= pairs
            elif verb == "ENV":
                image.variables += pairs if "=" in words[0] else [(words[0], " ".join(words[1:]))]
            elif verb == "WORKDIR":
                image.workdir = image._path(words[0])
                image.folders.append(image.workdir)
            elif verb in ("COPY", "ADD"):
                for source in words[:-1]:
                    image._copy(context, posixpath.normpath(source).lstrip("/") or ".", words[-1])
        return image

    def environment(self, base: dict[str, str]) -> dict[str, str]:
        env = dict(base)
        for name, value in self.variables:
            env[name] = _expanded(value, self.arguments | env)
        return env

    def _path(self, path: str) -> str:
        return posixpath.normpath(
            posixpath.join(self.workdir or "/", _expanded(path, self.arguments | self.environment({})))
        )

    def _copy(self, context: Entries, pattern: str, destination: str) -> None:
        target = self._path(destination)
        if pattern == ".":
            self.copies.append((target, None, context))
        for path, entry in context.items():
            if path.count("/") != pattern.count("/") or not fnmatchcase(path, pattern):
                continue
            if stat.S_ISDIR(entry[0]):
                inside = {name[len(path) + 1 :]: item for name, item in context.items() if name.startswith(f"{path}/")}
                self.copies.append((target, None, inside))
            else:
                name = posixpath.basename(path)
                self.copies.append((target, None if destination.endswith("/") else name, {name: entry}))
