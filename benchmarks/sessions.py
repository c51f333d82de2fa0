"""Measures one session worker under load."""

import json
import statistics
import time

import psutil

from . import rig
from .rig import AGENT, STRESS_AGENT, configure, report, serving, spread, sums, until, wait_all_correct

EVENTS = "rollstream:run:events"


def _stress(fleet, url, count, *call, **more):
    configure(fleet, [json.dumps(call)] * count, url, STRESS_AGENT, rewards={"correct": None}, **more)


def _pss_without_agents(worker):
    tree = [root := psutil.Process(worker.pid), *root.children(recursive=True)]
    ours = [process for process in tree if process.cmdline() != AGENT]
    return sum(process.memory_full_info().pss for process in ours) / 1e6, len(tree) - len(ours)


def live(count=1000):
    """Memory used by many live sessions in one worker, each waiting on a model call."""
    with rig.model(delay=count / 10) as url, rig.fleet() as fleet:
        configure(fleet, sums(count), url)
        worker, *_ = serving(fleet, concurrency=count)
        idle, _ = _pss_without_agents(worker)
        fleet.run("submit", "run.toml")
        until(lambda: fleet.count("running") == count and len(fleet.events("turn.started")) == count)
        loaded, agents = _pss_without_agents(worker)
        descriptors = psutil.Process(worker.pid).num_fds() / count
        assert agents == count
        before = rig.own_cpu(fleet.redis.process)
        time.sleep(20)
        report("Redis, while they wait", f"{(rig.own_cpu(fleet.redis.process) - before) / 20:.1%} of a core")
        assert fleet.count("running") == count
        wait_all_correct(fleet, count)
    each = (loaded - idle) / count
    report(f"{count} sessions, no lease lost", f"{loaded:.0f} MB, {idle:.0f} when idle; {descriptors:.1f} files each")
    report("a session, with its wrappers", f"{each:.2f} MB", "at most 0.25", each <= 0.25)


def updates(agents=8, each=100_000):
    """How many updates per second reach the events stream, from agents that send them as fast as they are read."""
    for kind in ("agent_message_chunk", "tool_call_update"):
        with rig.model() as url, rig.fleet() as fleet:
            _stress(fleet, url, agents, "flood", kind, each, limits={"tail_bytes": 2**30})
            serving(fleet)
            fleet.run("submit", "run.toml")
            until(lambda: fleet.count("done"))
            entries = fleet.redis.client.xrange(EVENTS)
        shown = [(int(key.partition("-")[0]), event["data"]) for key, event in entries if event["type"] == "update"]
        arrived = sum(data.count("word ") or 1 for _, data in shown)
        rate = arrived / (shown[-1][0] - shown[0][0]) * 1000
        figure = f"{rate:,.0f}/s; {arrived:,} of {agents * each:,} arrived, as {len(shown):,} entries"
        report(kind, figure, "50,000/s", rate >= 50_000 and arrived == agents * each)


def _delays(fleet, seconds):
    """Measure, for `seconds`, each chunk's delay from the agent's write to the return of XREAD.

    Return the 99th percentile and a summary.
    """
    client, delays, deadline = fleet.redis.client, [], time.monotonic() + seconds
    position = client.xrevrange(EVENTS, count=1)[0][0]
    while time.monotonic() < deadline:
        reply, now = client.xread({EVENTS: position}, block=1000), time.time()
        for position, event in reply[0][1] if reply else ():  # noqa: B007  # the next XREAD uses the last position
            if event["type"] == "update":
                delays += [now - float(sent) for sent in json.loads(event["data"])["content"]["text"].split()]
    cuts = statistics.quantiles(delays, n=100)
    return cuts[98], f"p50 {cuts[49] * 1000:.1f} ms, p99 {cuts[98] * 1000:.1f} ms, of {len(delays):,}"


def latency(sessions=200, per_second=20):
    """Time from an agent's update until XREAD returns it."""
    with rig.model() as url, rig.fleet() as fleet:
        _stress(fleet, url, sessions, "drip", per_second, 600)
        serving(fleet, concurrency=sessions + 500)
        fleet.run("submit", "run.toml")
        until(
            lambda: len({event["rollout"] for _, event in fleet.redis.client.xrevrange(EVENTS, count=600)}) == sessions
        )
        time.sleep(2)
        before = rig.own_cpu(fleet.redis.process)
        p99, figure = _delays(fleet, 15)
        report("Redis, with its reader", f"{(rig.own_cpu(fleet.redis.process) - before) / 15:.1%} of a core")
        report(f"{sessions} sessions, {per_second} chunks/s each", figure, "p99 under 100 ms", p99 < 0.1)
        configure(fleet, sums(2000), url, name="burst")
        fleet.run("submit", "burst.toml")
        report("while 500 more agents at a time start and end", _delays(fleet, 15)[1])


def _added_ms(calls, function, *arguments, **more):
    """Return the median milliseconds that the gateway adds to one rollout's calls, and the last call's size."""
    with rig.model() as url, rig.fleet() as fleet:
        _stress(fleet, url, 1, function, url, *arguments, **more)
        serving(fleet)
        fleet.run("submit", "run.toml")
        [trace] = fleet.finished().values()
    assert len(trace["calls"]) == calls
    said = json.loads(trace["turns"][0]["reply"])
    return said["median"] * 1000, said["last_bytes"]


def gateway(calls=200, rounds=11):
    """Time that the gateway adds before the first byte of a model's response."""
    medians = []
    for history in (100_000, 1_000_000):
        added, sizes = zip(*(_added_ms(calls, "converse", calls, history) for _ in range(rounds)), strict=True)
        medians.append(statistics.median(added))
        what = f"history growing from {history // 1000} to {sizes[0] // 1000} KB"
        met = medians[-1] < 2 if len(medians) == 1 else medians[1] <= 10 * medians[0]
        report(what, f"p50 {spread(added, '.2f')} ms", "under 2 ms" if len(medians) == 1 else "linear in size", met)


def translation(calls=40, rounds=11):
    """Time that the gateway adds before the first byte of a response, when it translates to chat completions."""
    for api in ("messages", "responses"):
        runs = (_added_ms(calls, "translate", api, calls, client={"api": "chat"}) for _ in range(rounds))
        added, sizes = zip(*runs, strict=True)
        what = f"{api}, history growing to {sizes[0] // 1000} KB"
        report(what, f"p50 {spread(added, '.2f')} ms", "under 3 ms", statistics.median(added) < 3)
