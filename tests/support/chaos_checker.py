"""Checks a finished run with plain JSON, and none of rollstream's code."""

import json
from collections import Counter


def check(folder, stream_path, expected):
    """`expected` has each rollout's right reward. Returns the problems, and some counts.

    Each entry of the stream names the `server` that it was read from. A failover may lose an entry that was already
    read, so a rollout may come again from the next server. It must never come twice from one.
    """
    stored = [json.loads(line) for line in (folder / "traces.jsonl").read_bytes().splitlines()]
    entries = [json.loads(line) for line in stream_path.read_bytes().splitlines()]
    streamed = [json.loads(entry["trace"]) for entry in entries]
    in_file = Counter(trace["rollout"]["id"] for trace in stored)
    problems = [
        f"{rollout} is in the file {in_file[rollout]} times"
        for rollout in sorted(expected.keys() | in_file.keys())
        if in_file[rollout] != (rollout in expected)
    ]
    in_stream = Counter((entry["rollout"], entry["server"]) for entry in entries)
    problems += [f"{rollout} is in the stream {count} times" for (rollout, _), count in in_stream.items() if count > 1]
    for place, traces in (("file", stored), ("stream", streamed)):
        for trace in traces:
            if trace["reward"] != expected.get(trace["rollout"]["id"]):
                problems.append(f"{trace['rollout']['id']} has the reward {trace['reward']} in the {place}")
    by_rollout, unmatched, others = {trace["rollout"]["id"]: trace for trace in stored}, set(expected), 0
    for entry, trace in zip(entries, streamed, strict=True):
        if by_rollout.get(entry["rollout"]) == trace and json.loads(entry["reward"] or "null") == trace["reward"]:
            unmatched.discard(entry["rollout"])
        else:
            others += 1
    # While two masters take writes, each may give a rollout a result, and the reader may follow the other one.
    streamed_ids, has_failed_over = {rollout for rollout, _ in in_stream}, len({it for _, it in in_stream}) > 1
    lacking = unmatched - streamed_ids if has_failed_over else unmatched
    problems += [f"the stream lacks the file's result of {rollout}" for rollout in sorted(lacking)]
    summary = json.loads((folder / "summary.json").read_text()) if (folder / "summary.json").exists() else {}
    if summary.get("scored") != len(expected):
        problems.append(f"the summary counts {summary.get('scored')} scored rollouts")
    return problems, {
        "attempts": sum(trace["rollout"]["attempt"] for trace in stored),
        "calls replayed": sum(bool(call.get("replayed")) for trace in stored for call in trace.get("calls", [])),
        "results streamed again after a failover": len(entries) - others - len(expected) + len(unmatched),
        "rollouts with only another attempt's result in the stream": len(unmatched),
        "results streamed and then lost in a failover": others,
    }
