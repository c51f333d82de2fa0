"""Plays the agent's side of a recorded exchange. Usage: replayer.py TRANSCRIPT. Long pauses are shortened."""

import json
import sys
import time
from pathlib import Path

LONGEST_PAUSE = 0.1


def playable(path):
    """The records up to the first turn that was cancelled or made to fail. A rollout sends no prompt after one."""
    records = []
    for record in map(json.loads, Path(path).read_text().splitlines()):
        if any(mark in prompt_of(record) for mark in ("[[stall]]", "[[fail]]", "sleep 97")):
            break
        records.append(record)
    return records


def prompt_of(record):
    message = record["msg"]
    return message["params"]["prompt"][0]["text"] if message.get("method") == "session/prompt" else ""


def requests():
    for asked in map(json.loads, sys.stdin):
        yield asked
        if "method" in asked and "id" in asked:
            print(json.dumps({"id": asked["id"], "error": {"code": -32601, "message": "not recorded"}}), flush=True)


def main():
    ids, previous = {}, 0
    for record in playable(sys.argv[1]):
        message = record["msg"]
        if record["dir"] == "out":
            asked = next((asked for asked in requests() if asked.get("method") == message.get("method")), None)
            if not asked:
                return
            ids[message.get("id")] = asked.get("id")
        else:
            time.sleep(min((record["t"] - previous) / 1000, LONGEST_PAUSE))
            print(json.dumps(message if "method" in message else message | {"id": ids[message["id"]]}), flush=True)
        previous = record["t"]
    list(requests())


if __name__ == "__main__":
    main()
