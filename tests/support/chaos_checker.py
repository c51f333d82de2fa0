"""Checks a finished run with plain JSON, and none of rollstream's code."""

import json
from collections import Counter


def check(folder, stream_path, expected):
    """`expected` has each rollout's right reward. Returns the problems, and how many attempts the results took."""
    problems = []
    stored = [json.loads(line) for line in (folder / "traces.jsonl").read_bytes().splitlines()]
    entries = [json.loads(line) for line in stream_path.read_bytes().splitlines()]
    streamed = [json.loads(entry["trace"]) for entry in entries]
    for place, traces in (("file", stored), ("stream", streamed)):
        counts = Counter(trace["rollout"]["id"] for trace in traces)
        for rollout in sorted(expected.keys() | counts.keys()):
            if counts[rollout] != (rollout in expected):
                problems.append(f"{rollout} is in the {place} {counts[rollout]} times")
        for trace in traces:
            if trace["reward"] != expected.get(trace["rollout"]["id"]):
                problems.append(f"{trace['rollout']['id']} has the reward {trace['reward']} in the {place}")
    by_rollout = {trace["rollout"]["id"]: trace for trace in stored}
    for entry, trace in zip(entries, streamed, strict=True):
        if by_rollout.get(entry["rollout"]) != trace or json.loads(entry["reward"] or "null") != trace["reward"]:
            problems.append(f"{entry['rollout']} differs between the file and the stream")
    summary = json.loads((folder / "summary.json").read_text()) if (folder / "summary.json").exists() else {}
    if summary.get("scored") != len(expected):
        problems.append(f"the summary counts {summary.get('scored')} scored rollouts")
    return problems, sum(trace["rollout"]["attempt"] for trace in stored)
