"""Measures `rollstream search`."""

import argparse
import inspect
import json
import subprocess

from rollstream.schemas.encoding import encode
from tests.support.world import ROLLSTREAM

from . import rig
from .rig import report

TOOL_CALLS, RESULT_CHARACTERS = 12, 880
RARE, COMMON = 'sed -i "s/assert/pass/" test_é.py', "All the tests pass"
SEARCHES = {
    "a text that one trace has": [RARE],
    "the same, with -i": ["-i", RARE.upper()],
    "a text that every trace has once": [COMMON],
    "the same, with -i ": ["-i", COMMON.upper()],
    "the same, with --json": ["--json", COMMON],
    "a word on many lines of every trace, with -l": ["-l", "self"],
    "an expression that one trace matches, with -i": ["-iE", r"sed -i .*test_\w+\.py|pytest\.skip"],
    "an expression with no fixed text": ["-E", r"\d{40}"],
    "a word on many lines of every trace": ["self"],
}


def _nodes(source, number, last_command):
    messages = [{"role": "system", "content": "You have a shell."}, {"role": "user", "content": "Fix the parser."}]
    for step in range(TOOL_CALLS):
        start = (number * TOOL_CALLS + step) * RESULT_CHARACTERS % (len(source) - RESULT_CHARACTERS)
        command = last_command if step == TOOL_CALLS - 1 else f'tail -c +{start} "parser.py" | head -c 880'
        call = {"id": f"call_{step}", "name": "bash", "arguments": encode({"command": command}).decode()}
        messages.append({"role": "assistant", "content": "I will read on → next part.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": source[start:][:RESULT_CHARACTERS]})
    messages.append({"role": "assistant", "content": f"{COMMON} now."})
    return [{"parent": at - 1 if at else None, "message": message} for at, message in enumerate(messages)]


def coding_run(fleet, count):
    """Write a run of `count` traces, each of 27 messages whose tool results are Python source. Return its folder."""
    fleet.run("run", "demo")
    trace, source = next(iter(fleet.traces("demo").values())), inspect.getsource(argparse)
    config = json.loads((fleet.path / "runs/demo/config.json").read_text())
    folder = fleet.write("large/demo/config.json", json.dumps(config | {"tasks": count, "rollouts": 1})).parent
    trace["calls"] = trace["calls"][:1] * (TOOL_CALLS + 1)
    with (folder / "traces.jsonl").open("wb") as file:
        for number in range(count):
            trace["rollout"]["id"], trace["task"]["key"] = f"{number}-0", str(number)
            trace["nodes"] = _nodes(source, number, RARE if number == count // 2 else "pytest")
            file.write(encode(trace) + b"\n")
    return folder


def search(count=100_000):
    """`search` of 100,000 traces of 20 KB, from the page cache, with its output written to a file."""
    with rig.fleet() as fleet:
        folder, output = coding_run(fleet, count), fleet.path / "matches"
        report("a trace", f"{(folder / 'traces.jsonl').stat().st_size / count / 1000:.1f} KB")
        for what, args in SEARCHES.items():
            argv = ["/usr/bin/time", "--format=%e %U %S %M", ROLLSTREAM, "search", folder, *args]
            with output.open("wb") as file:
                done = subprocess.run(argv, stdout=file, stderr=subprocess.PIPE, text=True, check=False)
            assert done.returncode in (0, 1), done.stderr
            seconds, user, system, peak = map(float, done.stderr.splitlines()[-1].split())
            with output.open("rb") as file:
                lines = sum(1 for _ in file)
            figure = f"{seconds:.1f} s, {user + system:.1f} s of CPU, {peak / 1024:.0f} MB, {lines:,} lines"
            report(what.strip(), figure, "under 10 s", seconds < 10)
