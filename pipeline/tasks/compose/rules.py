"""Finds what a compose file asks of the host. A key that is not known here is refused, since it might ask anything."""

from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from ....schemas.harbor import MAIN_SERVICE
from .document import COMPOSE_FILE, Document, Table

_TOP_KEYS = {"version", "name", "services", "networks", "volumes", "configs", "secrets"}
_HARMLESS_KEYS = {
    *("image", "build", "platform", "pull_policy", "command", "entrypoint", "environment", "working_dir", "user"),
    *(
        "group_add",
        "depends_on",
        "healthcheck",
        "restart",
        "init",
        "tty",
        "stdin_open",
        "labels",
        "logging",
        "profiles",
    ),
    *("stop_signal", "stop_grace_period", "container_name", "hostname", "domainname", "expose", "networks", "links"),
    *("dns", "dns_search", "dns_opt", "volumes", "tmpfs", "configs", "secrets", "read_only", "cap_drop", "sysctls"),
    *("shm_size", "mem_limit", "memswap_limit", "mem_reservation", "cpus", "cpu_shares", "pids_limit", "ulimits"),
}
_PRIVILEGED_KEYS = {
    *("privileged", "cap_add", "devices", "device_cgroup_rules", "gpus", "runtime", "userns_mode", "uts", "cgroup"),
    *("cgroup_parent", "oom_kill_disable", "oom_score_adj"),
}
_BUILD_KEYS = {"context", "dockerfile", "dockerfile_inline", "args", "target"}

Request = tuple[str | None, str]
"""The word of `taskset.allow_host` that allows it, or None if none does, and what is asked for."""


def refusals(document: Document, allow_host: Collection[str]) -> list[str]:
    """Raises ValueError if the file is not valid."""
    try:
        requests = list(dict.fromkeys(_requests(document)))
    except (TypeError, AttributeError, KeyError):
        raise ValueError(f"{COMPOSE_FILE} has a value of the wrong kind; `docker compose config` names it") from None
    return [
        f"{COMPOSE_FILE} asks for the host's {kind} ({what}); if you trust the task, add {kind!r} to taskset.allow_host"
        if kind
        else f"in {COMPOSE_FILE}, {what} is not supported"
        for kind, what in requests
        if kind not in allow_host
    ]


def _requests(document: Document) -> Iterator[Request]:
    table = document.table
    yield from ((None, f"the key {key}") for key in table if key not in _TOP_KEYS)
    yield from ((None, "an env_file outside the file's folder") for _ in document.outside_env_files)
    for name, service in document.services.items():
        if name != MAIN_SERVICE and not (service.get("image") or service.get("build") or "extends" in service):
            raise ValueError(f"{COMPOSE_FILE}: the service {name} needs an image or a build")
        yield from _of_service(service, is_main=name == MAIN_SERVICE)
        yield from _of_build(service["build"], document) if "build" in service else ()
    yield from _of_mounts(document)
    for network in table["networks"].values():
        keys = network.keys() - {"name", "internal", "labels", "attachable"}
        keys -= {"driver"} if network.get("driver") == "bridge" else set()
        yield from (("network", f"a network with {key}") for key in sorted(keys) if network[key])
    for volume in table["volumes"].values():
        keys = volume.keys() - {"name", "labels"} - ({"driver"} if volume.get("driver") == "local" else set())
        yield from (("files", f"a volume with {key}") for key in sorted(keys) if volume[key])
    for item in (*table["configs"].values(), *table["secrets"].values()):
        yield from ((None, f"a config or secret with {key}") for key in item if key not in ("file", "content", "name"))


def _of_service(service: Table, is_main: bool) -> Iterator[Request]:
    for key, value in service.items():
        if key in _HARMLESS_KEYS or not value:
            continue
        is_of_the_project = str(value).startswith("service:")
        if key in _PRIVILEGED_KEYS:
            yield "privileges", key
        elif key == "security_opt":
            yield from (("privileges", key) for it in value if not it.startswith("no-new-privileges"))
        elif key == "ipc":
            yield from () if is_of_the_project or value in ("private", "shareable") else [("privileges", key)]
        elif key == "pid":
            # The supervisor must be the first process of the main service, and ends all others that it can see.
            yield None if is_main or is_of_the_project else "privileges", key
        elif key == "network_mode":
            yield from () if is_of_the_project or value == "none" else [("network", f"network_mode: {value}")]
        elif key == "ports":
            yield "network", "published ports"
        elif key == "extra_hosts":
            yield from [("network", "host-gateway")] if "host-gateway" in str(value) else ()
        elif key == "volumes_from":
            yield from (("files", key) for it in value if it.startswith("container:"))
        elif key == "deploy":
            yield from _of_deploy(value)
        else:
            yield None, f"a service's {key}"


def _of_deploy(deploy: Table) -> Iterator[Request]:
    for key, value in deploy.items():
        if key == "resources":
            yield from (("privileges", "devices") for part in value.values() if part and part.get("devices"))
        elif key != "restart_policy" and (key, value) != ("replicas", 1):
            yield None, f"deploy.{key}"


def _of_build(build: Table, document: Document) -> Iterator[Request]:
    yield from ((None, f"build.{key}") for key in build if key not in _BUILD_KEYS)
    dockerfile = PurePosixPath(build["context"], build.get("dockerfile") or "Dockerfile")
    if any(it.startswith("~") or not document.inner_path(it) for it in (build["context"], str(dockerfile))):
        yield None, "a build from outside the file's folder"


def _of_mounts(document: Document) -> Iterator[Request]:
    volumes = [volume for service in document.services.values() for volume in service["volumes"]]
    yield from (
        (None, f"a mount of type {it['type']}") for it in volumes if it["type"] not in ("bind", "volume", "tmpfs")
    )
    binds = [it for it in volumes if it["type"] == "bind"]
    writable = {PurePosixPath(it["source"]) for it in binds if it.get("read_only") is not True}
    files = [it["file"] for kind in ("configs", "secrets") for it in document.table[kind].values() if "file" in it]
    for source in (*(it["source"] for it in binds), *files):
        if source.startswith("~") or not document.inner_path(source):
            yield "files", "a mount from outside the file's folder"
        elif writable.intersection(PurePosixPath(source).parents):
            # One service could replace that path with a link to any file of the host, before another mounts it.
            yield "files", "a mount from within a writable mount"
