"""The keys that Python reads directly. `lua/common.lua` lists them all, and only the script changes them."""

from typing import Literal


def run_key(
    run: str, suffix: Literal["run", "tasks", "hashes", "state", "notes", "unwritten", "events", "traces"]
) -> str:
    return f"rollstream:{run}:{suffix}"


def replies_key(run: str, client: str) -> str:
    return f"rollstream:{run}:replies:{client}"


def journal_key(run: str, rollout: str) -> str:
    return f"rollstream:{run}:journal:{rollout}"


def events_key(run: str) -> str:
    """Return the key of the public events stream, for messages that tell users what to read."""
    return run_key(run, "events")
