"""Episodes in the format that the verifiers library loads, one per line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode

_KNOWN_RUNTIMES = ("subprocess", "docker", "podman", "prime", "modal")
_UNKNOWN_RUNTIME_KEYS = ("processes", "shared_memory", "arch", "lifetime", "creates_per_second")
_KNOWN_CLIENT_KEYS = ("type", "base_url", "api_key_var", "headers")


def _with_a_known_runtime(trace: dict[str, Any]) -> None:
    """Remove what verifiers would refuse of the runtime, its type or some keys, and keep the real one in `info`."""
    seat = trace["agent"]
    box = seat.get("runtime") or seat["config"]["runtime"]
    if {box["type"], seat["config"]["runtime"]["type"]}.issubset(_KNOWN_RUNTIMES):
        if box.keys() & _UNKNOWN_RUNTIME_KEYS:
            trace["info"]["runtime"] = dict(box)
            for table in (box, seat["config"]["runtime"]):
                for key in _UNKNOWN_RUNTIME_KEYS:
                    table.pop(key, None)
        return
    trace["info"]["runtime"], seat["config"]["runtime"] = box, {"type": "subprocess"}
    seat["runtime"] = {"type": "subprocess", **{key: box[key] for key in ("id", "borrowed") if key in box}}


def _with_known_client_keys(trace: dict[str, Any]) -> None:
    """Remove the keys of `client` that verifiers would refuse, and keep the whole table in `info`."""
    config = trace["agent"]["config"]
    if (client := config.get("client") or {}).keys() - _KNOWN_CLIENT_KEYS:
        trace["info"]["client"] = client
        config["client"] = {key: value for key, value in client.items() if key in _KNOWN_CLIENT_KEYS}


def _without_max_cost(trace: dict[str, Any]) -> None:
    if "max_cost" in trace["agent"]["config"]:
        trace["info"]["max_cost"] = trace["agent"]["config"].pop("max_cost")


def record_of(episode: WireEpisode) -> dict[str, Any]:
    record = episode.model_dump()
    for trace in record["traces"]:
        _with_a_known_runtime(trace)
        _with_known_client_keys(trace)
        _without_max_cost(trace)
    return record


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for episode in episodes:
            file.write(encode(record_of(episode)) + b"\n")
            count += 1
    return count
