"""Reads what a Dockerfile's last stage says without a build: its WORKDIR, ENV, local COPY, USER and ENTRYPOINT."""

import contextlib
import copy
import json
import posixpath
import re
import shlex
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Self

from ...schemas.tree import Tree, unpack

Entries = dict[str, tuple[int, bytes]]

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::([-+])([^}$]*))?\})")
_HERE_DOCUMENT = re.compile(r"""(?:^|\s)\d*<<-?["']?([A-Za-z_]\w*)""")
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'""")
_ARCHIVE_OR_URL = re.compile(r"://|^git@|\.(?:tar|t[gbx]z2?|tar\.\w+)$")
# Stands for a dollar sign that is escaped or in single quotes, until the variables have been filled in.
_PLAIN_DOLLAR = "\ue000"
_APPLIED = ("FROM", "ARG", "ENV", "WORKDIR", "COPY", "ADD")
_NOT_APPLIED = (
    *("RUN", "CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER"),
    *("ONBUILD", "SHELL", "STOPSIGNAL", "VOLUME"),
)


def _instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's keyword and the rest of it, without comments, line breaks and here-documents."""
    lines, joined = iter([*re.split(r"\r?\n", dockerfile), "\\", " "]), ""
    for line in lines:
        if line.lstrip().startswith("#") or not line:
            continue
        if line.rstrip().endswith("\\"):
            joined += line.rstrip()[:-1]
            continue
        (verb, rest), joined = (*(joined + line).split(None, 1), "", "")[:2], ""
        unquoted = _QUOTED.sub(lambda it: it[0] if it.string[: it.start()].endswith(("<<", "<<-")) else "", rest)
        for end in _HERE_DOCUMENT.findall(unquoted) if verb.upper() in ("RUN", "COPY", "ADD") else ():
            if not any(it.strip() == end for it in lines):
                yield f"<<{end}", "has no end"
        if verb:
            yield verb.upper(), rest


def _words(text: str) -> list[str]:
    """Raises ValueError."""
    if text.startswith("["):
        return list(map(str, json.loads(text)))

    def mark_plain_dollars(quoted: re.Match[str]) -> str:
        return quoted[0].replace("$" if quoted[0].startswith("'") else "\\$", _PLAIN_DOLLAR)

    words = shlex.split(_QUOTED.sub(mark_plain_dollars, text))
    if not words or any("${" in _VARIABLE.sub("", word) for word in words):
        raise ValueError
    return words


def _command(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if isinstance(words := json.loads(text), list):
            return list(map(str, words))
    return ["/bin/sh", "-c", text]


def _expanded(text: str, values: Mapping[str, str]) -> str:
    def fill(found: re.Match[str]) -> str:
        value = values.get(found[1] or found[2], "")
        return value and found[4] if found[3] == "+" else value or found[4] or ""

    return _VARIABLE.sub(fill, text).replace(_PLAIN_DOLLAR, "$")


def _without_ignored(context: Entries) -> Entries:
    if ".dockerignore" not in context:
        return context
    from pathspec import GitIgnoreSpec

    # Unlike git's, Docker's patterns always start at the top folder.
    lines = map(str.strip, context[".dockerignore"][1].decode("utf-8-sig", errors="replace").splitlines())
    rules = GitIgnoreSpec.from_lines(re.sub(r"^(!?)(?:\.?/)?", r"\1/", it) for it in lines if it and it[0] != "#")
    return {name: entry for name, entry in context.items() if not rules.match_file(name)}


@dataclass
class Dockerfile:
    workdir: str | None = None
    user: str | None = None
    entrypoint: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    variables: list[tuple[str, str]] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    copies: list[tuple[str, str | None, Entries]] = field(default_factory=list)
    """The arguments of the supervisor's `copy` calls.

    Each has the target, a name and the entries. The name is set only for a single file whose target has no trailing
    slash.
    """
    refusals: list[str] = field(default_factory=list)
    """One for each line that should apply and cannot."""

    @classmethod
    def of(cls, build: Tree) -> Self:
        context, image, stages = unpack(build), cls(), dict[str, Self]()
        text, context = context["Dockerfile"][1].decode("utf-8-sig", errors="replace"), _without_ignored(context)
        if re.match(r"(?:#.*\n)*#\s*escape\s*=\s*`", text, re.IGNORECASE):
            return cls(refusals=[_refusal("# escape=`")])
        for verb, rest in _instructions(text):
            if verb == "FROM":
                base, *alias = [word.lower() for word in rest.split() if not word.startswith("--")] or [""]
                image = copy.deepcopy(stages[base]) if base in stages else cls(arguments=image.arguments)
                stages |= dict.fromkeys(alias[1:], image)
            elif verb == "USER":
                image.user = image._filled(rest.strip().strip('"'))
            elif verb == "ENTRYPOINT":
                image.entrypoint = _command(rest)
            elif verb not in _NOT_APPLIED:
                try:
                    image._apply(verb, rest, context)
                except ValueError:
                    image.refusals.append(_refusal(f"{verb} {rest}"))
        return image

    def environment(self, base: dict[str, str]) -> dict[str, str]:
        env = dict(base)
        for name, value in self.variables:
            env[name] = _expanded(value, self.arguments | env)
        return env

    def _apply(self, verb: str, rest: str, context: Entries) -> None:
        """Raises ValueError."""
        flags = dict(re.findall(r"--(\w+)=?(\S*)", leading[0])) if (leading := re.match(r"(?:--\S+\s+)+", rest)) else {}
        if "from" in flags:
            return  # As with RUN, there is no image to take it from, and the host's programs stand in.
        if verb not in _APPLIED or flags.keys() - {"chown", "chmod", "link"}:
            raise ValueError
        words = _words(rest[leading.end() if leading else 0 :])
        pairs = [(word.partition("=")[0], word.partition("=")[2]) for word in words if "=" in word]
        if not words:
            raise ValueError
        if verb == "ARG":
            self.arguments |= {name: self._filled(value) for name, value in pairs}
        elif verb == "ENV":
            self.variables += pairs if "=" in words[0] else [(words[0], " ".join(words[1:]))]
        elif verb == "WORKDIR":
            self.workdir = self._path(" ".join(words))
            self.folders.append(self.workdir)
        else:
            if len(words) < 2 or (verb == "ADD" and any(map(_ARCHIVE_OR_URL.search, words[:-1]))):
                raise ValueError
            if "chmod" in flags:
                wanted = int(flags["chmod"], 8) & 0o777
                context = {name: (stat.S_IFMT(mode) | wanted, data) for name, (mode, data) in context.items()}
            for source in words[:-1]:
                self._copy(context, posixpath.normpath(self._filled(source)).lstrip("/") or ".", words[-1])

    def _filled(self, text: str) -> str:
        return _expanded(text, self.arguments | self.environment({}))

    def _path(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir or "/", self._filled(path)))

    def _copy(self, context: Entries, pattern: str, destination: str) -> None:
        target = self._path(destination)
        if pattern == ".":
            self.copies.append((target, None, context))
            return
        paths = [path for path in context if path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)]
        if not paths and not re.search(r"[*?[]", pattern):
            raise ValueError
        for path in paths:
            if stat.S_ISDIR(context[path][0]):
                inside = {name[len(path) + 1 :]: item for name, item in context.items() if name.startswith(f"{path}/")}
                self.copies.append((target, None, inside))
            else:
                name = posixpath.basename(path)
                self.copies.append((target, None if destination.endswith("/") else name, {name: context[path]}))


def _refusal(line: str) -> str:
    return f"bwrap cannot apply the Dockerfile's line {line.strip()[:80]!r}; use docker or podman"
