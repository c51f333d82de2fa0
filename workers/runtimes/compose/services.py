"""Turns a task's checked compose file into the one that a rollout's project runs."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....configs.runtime import ContainerConfig
from ....pipeline.tasks.compose.document import LOG_VOLUMES, Document, Table
from ....pipeline.tasks.compose.variables import escaped
from ....schemas.harbor import MAIN_SERVICE
from ..engine import Engine
from ..limits.chosen import Limits
from ..limits.container import compose_keys
from ..mounts import Mount
from ..proxies import PROXY_VARIABLES

# For each key of the config, the keys by which a service sets the same limit: its own, and those under `deploy`.
_LIMIT_KEYS = {
    "cpu": (["cpus"], "cpus"),
    "memory": (["mem_limit", "memswap_limit"], "memory"),
    "processes": (["pids_limit"], "pids"),
    "shared_memory": (["shm_size"], ""),
    "disk": (["storage_opt"], ""),
}


@dataclass(frozen=True)
class Main:
    image: str
    proxies: Mapping[str, str]
    """The proxy variables that the image sets."""
    supervisor: list[str]
    mounts: list[Mount]


class ProjectFile:
    """`table` is the file. Each step changes it in place."""

    def __init__(self, document: Document, engine: Engine, name: str, files: Path) -> None:
        """`files` is this rollout's own copy of the folder of the compose file."""
        self._document, self._engine, self._name, self._files = document, engine, name, files
        self.table = copy.deepcopy({key: it for key, it in document.table.items() if key not in ("version", "name")})
        self.services: dict[str, Table] = self.table["services"]

    def container(self, service: str) -> str:
        return self._name if service == MAIN_SERVICE else f"{self._name}-{service}"

    def set_images(self, images: Mapping[str, tuple[str, Mapping[str, str]]]) -> None:
        """`images` has each service's image, which the host already has, and the proxy variables that it sets."""
        for name, service in self.services.items():
            for key in ("build", "profiles"):
                service.pop(key, None)
            image, proxies = images[name]
            service |= {"image": image, "pull_policy": "never"}
            # Compose would set each of these from Docker's config.json, password included.
            service["environment"] = {it: proxies.get(it, "") for it in PROXY_VARIABLES} | service["environment"]

    def keep_apart(self, is_internal: bool) -> None:
        """Give every container, network and volume a name and a label that are this rollout's own."""
        table = self.table
        for name, service in self.services.items():
            own_name, service["container_name"] = service.get("container_name"), self.container(name)
            service["labels"] = self._engine.labels
            service["logging"] = {"driver": "json-file", "options": {"max-size": "1m"}}
            service["ulimits"] = self._engine.ulimits() | (service.get("ulimits") or {})
            if not service.get("network_mode"):
                networks: Table = service.get("networks") or {"default": None}
                service["networks"] = networks
                table["networks"] = {"default": {}} | table["networks"] if "default" in networks else table["networks"]
                for network, use in networks.items() if own_name else ():
                    networks[network] = (use or {}) | {"aliases": [*(use or {}).get("aliases", ()), own_name]}
            for volume in service["volumes"]:
                if volume["type"] == "bind":
                    self._place_bind(volume)
                elif volume.get("source") in LOG_VOLUMES.values():
                    table["volumes"][volume["source"]] = {}
        for item in (*table["networks"].values(), *table["volumes"].values()):
            if not item.get("external"):
                item.pop("name", None)
                item["labels"] = self._engine.labels
        for network in (it for it in table["networks"].values() if is_internal and not it.get("external")):
            network["internal"] = True
            if not self._engine.is_podman:  # Otherwise the host has an address on that network too.
                network["driver_opts"] = {"com.docker.network.bridge.inhibit_ipv4": "true"}
        for item in (it for it in (*table["configs"].values(), *table["secrets"].values()) if "file" in it):
            item["file"] = self._host_path(item["file"])

    def set_limits(self, config: ContainerConfig, limits: Limits) -> None:
        """The config's limits hold for each service. The task's are for the main one, unless that has its own."""
        ours = compose_keys(limits)
        for name, service in self.services.items():
            deployed = ((service.get("deploy") or {}).get("resources") or {}).get("limits") or {}
            for key, (own_keys, deploy_key) in _LIMIT_KEYS.items():
                is_default = name == MAIN_SERVICE or key in ("processes", "shared_memory")
                has_own = own_keys[0] in service or deploy_key in deployed
                if getattr(config, key) or (is_default and not has_own):
                    deployed.pop(deploy_key, None)
                    service |= {it: ours[it] for it in own_keys if it in ours}
            # Compose refuses a limit that is given outside `deploy` if `deploy` has limits and lacks it.
            if deployed:
                deployed |= {it: service[own[0]] for own, it in _LIMIT_KEYS.values() if it and own[0] in service}
            elif "limits" in (resources := (service.get("deploy") or {}).get("resources") or {}):
                del resources["limits"]

    def set_main(self, main: Main, env: Mapping[str, str], gpus: int) -> None:
        service = self.services[MAIN_SERVICE]
        # Logging is off because the supervisor's stdout carries the agent's traffic, which must not be stored.
        service |= {"entrypoint": main.supervisor, "command": [], "logging": {"driver": "none"}}
        service |= {"user": "0", "working_dir": "/", "stdin_open": True, "tty": False, "init": False, "restart": "no"}
        (service.get("deploy") or {}).pop("restart_policy", None)
        service["environment"] |= env
        service["volumes"] += [
            {"type": "bind", "source": str(source), "target": str(target), "read_only": True}
            for source, target in main.mounts
        ]
        if gpus and self._engine.is_podman:
            service["devices"] = [*service.get("devices", ()), *(f"nvidia.com/gpu={it}" for it in range(gpus))]
        elif gpus:
            place = service
            for key in ("deploy", "resources", "reservations"):
                place[key] = place = place.get(key) or {}
            place["devices"] = [{"driver": "nvidia", "count": gpus, "capabilities": ["gpu"]}]

    def outward_services(self) -> list[str]:
        """The services that the task's own file lets reach the outside."""
        networks = self._document.table["networks"]
        return [
            name
            for name, service in self._document.services.items()
            if not service.get("network_mode")
            and not all(networks.get(it, {}).get("internal") is True for it in service.get("networks") or ["default"])
        ]

    def as_written(self) -> Any:
        return escaped({key: value for key, value in self.table.items() if value})

    def _place_bind(self, volume: Table) -> None:
        volume["source"] = self._host_path(volume["source"])
        if Path(volume["source"]).is_relative_to(self._files) and not Path(volume["source"]).exists():
            Path(volume["source"]).mkdir(parents=True)

    def _host_path(self, path: str) -> str:
        inner = None if path.startswith("~") else self._document.inner_path(path)
        return str(self._files / inner) if inner else str(Path(path).expanduser())
