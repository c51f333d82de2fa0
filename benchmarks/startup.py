"""How soon the bash agent has a session, and how long the demo takes. Usage: python benchmarks/startup.py"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollstream.workers.harnesses.bash import AGENT_FOLDER

ROLLSTREAM = str(Path(sys.executable).with_name("rollstream"))


def open_a_session():
    with subprocess.Popen([sys.executable, "-S", "-E", AGENT_FOLDER], stdin=-1, stdout=-1, text=True) as agent:
        for method in ("initialize", "session/new"):
            print(json.dumps({"id": 1, "method": method, "params": {"cwd": "."}}), file=agent.stdin, flush=True)
            assert "result" in json.loads(agent.stdout.readline())


def run_the_demo(path):
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([ROLLSTREAM, "run", "demo", "--out", out], env={"PATH": path}, check=True, capture_output=True)


def measure(label, repeats, action):
    seconds = []
    for _ in range(repeats):
        started = time.monotonic()
        action()
        seconds.append(time.monotonic() - started)
    print(f"{label}: median {statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s of {repeats}")


def main():
    measure("bash agent, from launch to a session and exit", 30, open_a_session)
    measure("demo on a private Redis", 3, lambda: run_the_demo(os.environ["PATH"]))
    with tempfile.TemporaryDirectory() as tools:
        for name in ("bash", "wc", "awk", "sort", "tail", "uniq", "grep", "ls", "mv"):
            Path(tools, name).symlink_to(shutil.which(name))
        measure("demo on fakeredis", 3, lambda: run_the_demo(tools))


if __name__ == "__main__":
    main()
