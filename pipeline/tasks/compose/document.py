"""Reads a compose file into one plain form, with no variable, short syntax or other file left to resolve.

The compose program is given this form and never the task's own file, so that what was checked is what runs.
"""

import posixpath
import shlex
from collections.abc import Mapping
from typing import Any

from ....schemas.harbor import MAIN_SERVICE
from ....schemas.tree import Tree, unpack
from .variables import Variables

COMPOSE_FILE = "docker-compose.yaml"
MAX_VALUES = 100_000
LOG_VOLUMES = {f"/.logs/{name}": f"logs-{name}" for name in ("verifier", "agent", "artifacts")}
"""Older tasks mount Harbor's log folders from the host. Each such path stands for a volume of the project."""
_LOG_VARIABLES = {"verifier": "VERIFIER_LOGS", "agent": "AGENT_LOGS", "artifacts": "ARTIFACTS"}

Table = dict[str, Any]


class Document:
    """`folder` is where the file lies on the producer's host. Every path in `table` is absolute."""

    def __init__(self, files: Tree, folder: str, variables: Mapping[str, str]) -> None:
        """Raises ValueError."""
        self.files, self.folder = files, folder
        self.variables = Variables({**variables, **self._harbor_variables()})
        self.outside_env_files: list[str] = []
        try:
            if ".env" in files:
                self.variables.values = self.variables.read_env_file(self._text(".env")) | self.variables.values
            self.table = self._read(_parse(self._text(COMPOSE_FILE)))
        except (TypeError, AttributeError, KeyError, RecursionError):
            raise ValueError(
                f"{COMPOSE_FILE} has a value of the wrong kind; `docker compose config` names it"
            ) from None
        except ValueError as error:
            raise ValueError(f"{COMPOSE_FILE}: {error}") from None

    @property
    def services(self) -> dict[str, Table]:
        return self.table["services"]

    def inner_path(self, path: str) -> str | None:
        """Return the path relative to the file's folder, or None if it is outside."""
        relative = posixpath.relpath(path, self.folder)
        return None if relative.split("/")[0] == ".." else relative

    def _harbor_variables(self) -> dict[str, str]:
        # Tasks for older versions of Harbor read most of these. Those that name the main image also build it, and a
        # built image gets our own name.
        variables = {"CONTEXT_DIR": self.folder, "MAIN_IMAGE_NAME": "", "PREBUILT_IMAGE_NAME": "", "TEST_DIR": "/tests"}
        for name, word in _LOG_VARIABLES.items():
            variables |= {f"HOST_{word}_PATH": f"/.logs/{name}", f"ENV_{word}_PATH": f"/logs/{name}"}
        return variables

    def _text(self, name: str) -> str:
        return unpack({name: self.files[name]})[name][1].decode("utf-8-sig")

    def _path(self, path: str) -> str:
        return path if path.startswith("~") else posixpath.normpath(posixpath.join(self.folder, path))

    def _read(self, parsed: Any) -> Table:
        table = _without_extensions(self.variables.fill(_without_extensions(parsed)))
        services = {MAIN_SERVICE: None} | (table.get("services") or {})
        table["services"] = {
            name: self._service(_without_extensions(service))
            for name, service in services.items()
            if name == MAIN_SERVICE or not (service or {}).get("profiles")  # Harbor turns on no profile.
        }
        for kind in ("networks", "volumes", "configs", "secrets"):
            table[kind] = {name: _without_extensions(it) for name, it in (table.get(kind) or {}).items()}
        for item in (*table["configs"].values(), *table["secrets"].values()):
            if "file" in item:
                item["file"] = self._path(item["file"])
        return table

    def _service(self, service: Table) -> Table:
        environment: dict[str, str] = {}
        for item in _listed(service.pop("env_file", [])):
            path, is_required = (item, True) if isinstance(item, str) else (item["path"], item.get("required", True))
            if (name := self.inner_path(self._path(path))) is None or path.startswith("~"):
                self.outside_env_files.append(path)
            elif name in self.files:
                environment |= self.variables.read_env_file(self._text(name))
            elif is_required:
                raise ValueError(f"the env_file {path} is missing")
        service["environment"] = environment | self._assignments(service.get("environment"))
        service["volumes"] = [self._volume(it) for it in service.get("volumes") or []]
        if isinstance(networks := service.get("networks"), list):
            service["networks"] = dict.fromkeys(networks)
        for key in (key for key in ("command", "entrypoint") if isinstance(service.get(key), str)):
            service[key] = shlex.split(service[key])
        if (build := service.pop("build", None)) is not None:
            build = {"context": build} if isinstance(build, str) else _without_extensions(build)
            context = build.get("context") or "."
            is_url = "://" in context or context.startswith("git@")
            resolved = {"context": "/" if is_url else self._path(context), "args": self._assignments(build.get("args"))}
            service["build"] = build | resolved
        return service

    def _assignments(self, given: Any) -> dict[str, str]:
        """Read a table, or a list of NAME=VALUE. A name with no value takes the variable's, if that is set."""
        if isinstance(given, list):
            given = {name: value if sign else None for name, sign, value in (it.partition("=") for it in given)}
        values = {name: self.variables.values.get(name) if it is None else it for name, it in (given or {}).items()}
        texts = ((name, str(it).lower() if isinstance(it, bool) else it) for name, it in values.items())
        return {name: str(text) for name, text in texts if text is not None}

    def _volume(self, given: Any) -> Table:
        if isinstance(given, str):
            *source, target = given.split(":")[:2]
            kind = "bind" if source and source[0].startswith((".", "/", "~")) else "volume"
            modes = "".join(given.split(":")[2:]).split(",")
            given = {"type": kind, "target": target, "read_only": "ro" in modes} | (
                {"source": source[0]} if source else {}
            )
        volume = _without_extensions(given)
        if not isinstance(volume["target"], str) or not isinstance(volume.get("source", ""), str):
            raise TypeError
        if volume["type"] == "bind":
            volume["source"] = self._path(volume["source"])
            if volume["source"] in LOG_VOLUMES:
                volume.pop("bind", None)
                volume |= {"type": "volume", "source": LOG_VOLUMES[volume["source"]]}
        return volume


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_extensions(table: Table | None) -> Table:
    return {key: value for key, value in (table or {}).items() if not str(key).startswith("x-")}


def _parse(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """PyYAML follows YAML 1.1, in which `no` is false and `22:22` a number. To compose, both are text."""

    def scalar(_: yaml.SafeLoader, node: Any) -> Any:
        if node.value.lower() in ("true", "false"):
            return node.value.lower() == "true"
        is_number = not node.tag.endswith(("bool", "timestamp")) and ":" not in node.value
        return yaml.safe_load(node.value) if is_number else node.value

    for kind in ("bool", "int", "float", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", scalar)
    try:
        parsed = yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML that can be read: {' '.join(str(error).split())[:300]}") from None
    # Aliases can make a short file stand for an endless one.
    waiting = [parsed]
    for _ in range(MAX_VALUES):
        if not waiting:
            return parsed
        value = waiting.pop()
        if not isinstance(value, dict | list | str | int | float | None):
            raise TypeError
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise ValueError(f"it has over {MAX_VALUES:,} values; shorten it")
