"""Measures how cost grows with the amount of work, and throughput with the number of workers."""

import urllib.request

import psutil

from . import rig
from .rig import configure, own_cpu, report, serving, sums, wait_all_correct


def _fleet_cost(url, count, **shape):
    """Run `count` rollouts and return the CPU seconds of the three workers and Redis.

    The agents and the workers' start-up are not counted.
    """
    with rig.fleet() as fleet:
        configure(fleet, sums(count, **shape), url)
        names, parts = ("session", "scorer", "sink", "Redis"), [*serving(fleet), fleet.redis.process]
        before = list(map(own_cpu, parts))
        fleet.run("submit", "run.toml")
        wait_all_correct(fleet, count)
        spent = [own_cpu(part) - earlier for part, earlier in zip(parts, before, strict=True)]
        each = ", ".join(f"{name} {cpu / count * 1000:.2f}" for name, cpu in zip(names, spent, strict=True))
        memory = ", ".join(f"{psutil.Process(part.pid).memory_info().rss / 1e6:.0f}" for part in parts)
        net, size = fleet.redis.client.info("stats"), (fleet.path / "runs/run/traces.jsonl").stat().st_size
        traffic = (net["total_net_input_bytes"] + net["total_net_output_bytes"]) / count / 1000
    what = f"{count} rollouts, {shape.get('turns', 1)} turns, {size / count / 1000:.1f} KB traces"
    report(what, f"ms a rollout: {each}; {traffic:.1f} KB to and from Redis; MB at the end: {memory}")
    return sum(spent)


def growth():
    """How CPU cost grows with ten times the rollouts, the turns or the size of a trace."""
    pairs = {
        "rollouts": [{"count": 300}, {"count": 3000}],
        "turns": [{"count": 50, "turns": 10}, {"count": 50, "turns": 100}],
        "trace size": [{"count": 100, "padding": 200_000}, {"count": 100, "padding": 2_000_000}],
    }
    with rig.model() as url:
        _fleet_cost(url, 500, padding=6000)
        for name, shapes in pairs.items():
            small, large = (_fleet_cost(url, **shape) for shape in shapes)
            report(f"10 x the {name}", f"{large / small:.1f} x the CPU", "at most 12", large <= 12 * small)


def _traffic(url):
    with urllib.request.urlopen(f"{url}/traffic") as response:
        return int(response.read())


def _session_cost(url, agent, count, **shape):
    """Run `count` rollouts, and return the session worker's CPU seconds and the bytes of the model calls, for one."""
    with rig.fleet() as fleet:
        configure(fleet, sums(count, **shape), url, agent)
        worker, *_ = serving(fleet, concurrency=2)
        cpu, traffic = own_cpu(worker), _traffic(url)
        fleet.run("submit", "run.toml")
        wait_all_correct(fleet, count)
        return (own_cpu(worker) - cpu) / count, (_traffic(url) - traffic) / count


def turns(calls=3000):
    """How the session worker's CPU cost grows from 50 to 500 turns, beside the bytes that pass through its gateway."""
    cases = {
        "short turns": (rig.AGENT, False),
        "short turns, with reasoning that the agent drops": (rig.AGENT, True),
        "10 KB a turn": (rig.STREAMING_AGENT, False),
        "10 KB a turn, with reasoning that the agent drops": (rig.STREAMING_AGENT, True),
    }
    with rig.model() as url:
        # A rollout's own start and end are taken out too, since they would make the growth look smaller.
        first_cpu, _ = _session_cost(url, rig.AGENT, 200)
        for name, (agent, thinks) in cases.items():
            costs = []
            for length in (50, 500):
                count = max(1, calls // length // (1 if agent is rig.AGENT else 3))
                cpu, traffic = _session_cost(url, agent, count, turns=length, thinks=thinks)
                costs.append((cpu := (cpu - first_cpu) * length / (length - 1), traffic))
                report(f"{name}, {length} turns", f"{cpu / length * 1000:.2f} ms a turn; {traffic / 1e6:.1f} MB in all")
            cpu, traffic = (large / small for small, large in zip(*costs, strict=True))
            figure = f"{cpu:.1f} x the CPU, for {traffic:.0f} x the bytes"
            report("10 x the turns", figure, "no faster than the bytes", cpu <= traffic)


def workers(delay=4, lanes=8, waves=5):
    """Throughput of 1, 2 and 4 session workers, with a slow model."""
    rates = []
    for count in (1, 2, 4):
        with rig.model(delay) as url, rig.fleet() as fleet:
            configure(fleet, sums(rollouts := count * lanes * waves), url)
            serving(fleet, *["session"] * count, "scorer", "sink", concurrency=lanes)
            fleet.run("submit", "run.toml")
            timings = [trace["timing"] for trace in wait_all_correct(fleet, rollouts)]
        rates.append(rollouts / (max(it["scoring"]["end"] for it in timings) - min(it["start"] for it in timings)))
        share = rates[-1] / count / rates[0]
        met = share >= 0.9 if count > 1 else None
        report(f"{count} of {lanes} sessions", f"{rates[-1]:.2f} rollouts/s, {share:.0%} of linear", "90%", met)
