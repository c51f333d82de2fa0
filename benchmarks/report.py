"""Time and peak memory of `rollstream report` on 100,000 traces. Usage: python benchmarks/report.py"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRACES = 100_000
PADDING = 16_000
ROLLSTREAM = str(Path(sys.executable).with_name("rollstream"))


def inflate(demo, folder):
    """The demo's own traces, repeated as distinct tasks (the costliest case) and padded to about 20 KB."""
    traces = [json.loads(line) for line in (demo / "traces.jsonl").read_text().splitlines()]
    config = json.loads((demo / "config.json").read_text())
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"tasks": TRACES, "rollouts": 1}))
    with (folder / "traces.jsonl").open("w") as file:
        for number in range(TRACES):
            trace = traces[number % len(traces)]
            trace["rollout"]["id"], trace["task"]["key"] = f"{number}-0", str(number)
            trace["nodes"][0]["message"]["content"] = "word " * (PADDING // 5)
            file.write(json.dumps(trace) + "\n")


def measure(label, *args):
    started = time.monotonic()
    process = subprocess.Popen([ROLLSTREAM, "report", *args], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{label}: {time.monotonic() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MB")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([ROLLSTREAM, "run", "demo", "--out", scratch], check=True, capture_output=True)
        big = Path(scratch, "big")
        inflate(Path(scratch, "demo"), big)
        print(f"{TRACES} traces, {(big / 'traces.jsonl').stat().st_size / 1e9:.1f} GB")
        measure("report", big)
        measure("report --by", big, "--by", "skill")
        measure("report of two", big, big)


if __name__ == "__main__":
    main()
