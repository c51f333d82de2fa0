"""The keys that Python reads directly. `lua/common.lua` lists them all, and only the script changes them."""

from typing import Literal


def run_key(run: str, suffix: Literal["run", "hashes", "state", "events", "traces"]) -> str:
    return f"rollstream:{run}:{suffix}"
