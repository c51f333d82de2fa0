"""Plays the agent's side of a recorded exchange. Usage: replayer.py TRANSCRIPT. Long pauses are shortened."""

import json
import sys
import time
from pathlib import Path

LONGEST_PAUSE = 0.3


def main():
    ids, previous = {}, 0
    for record in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
        message = record["msg"]
        if record["dir"] == "out":
            if not (line := sys.stdin.readline()):
                return
            asked = json.loads(line)
            assert asked.get("method") == message.get("method"), (asked, message)
            ids[message.get("id")] = asked.get("id")
        else:
            time.sleep(min((record["t"] - previous) / 1000, LONGEST_PAUSE))
            print(json.dumps(message if "method" in message else message | {"id": ids[message["id"]]}), flush=True)
        previous = record["t"]


if __name__ == "__main__":
    main()
