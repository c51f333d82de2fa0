"""A trainer's weight syncs on InferenceServers, in each of the ways that trainers make them."""

import time

MODES = ("run waits", "run aborts", "server aborts", "server holds")
"""In the last two, the run is never told of the sync."""


def sync_weights(mode, run, servers, version, seconds):
    """Load the new weights, which takes `seconds`. Return how long the run's `pause` took."""
    began = time.monotonic()
    if mode.startswith("run"):
        run.pause(abort=mode == "run aborts")
    paused = time.monotonic() - began
    for server in servers:
        # After a pause that waited, any call that the server still had would be aborted, and show in its log.
        server.pause("keep" if mode in ("server holds", "run aborts") else "abort")
    time.sleep(seconds)
    for server in servers:
        server.resume(version)
    if mode.startswith("run"):
        run.unpause(version)
    return paused
