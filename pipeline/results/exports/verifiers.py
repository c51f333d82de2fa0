"""Episodes in the format that the verifiers library loads, one per line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode

_KNOWN_RUNTIMES = ("subprocess", "docker", "podman")


def _with_a_known_runtime(trace: dict[str, Any]) -> None:
    """Replace a runtime that verifiers would refuse with `subprocess`, and keep the real one in `info`."""
    seat = trace["agent"]
    box = seat.get("runtime") or seat["config"]["runtime"]
    if {box["type"], seat["config"]["runtime"]["type"]}.issubset(_KNOWN_RUNTIMES):
        return
    trace["info"]["runtime"], seat["config"]["runtime"] = box, {"type": "subprocess"}
    seat["runtime"] = {"type": "subprocess", **{key: box[key] for key in ("id", "borrowed") if key in box}}


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for episode in episodes:
            record = episode.model_dump()
            for trace in record["traces"]:
                _with_a_known_runtime(trace)
            file.write(encode(record) + b"\n")
            count += 1
    return count
