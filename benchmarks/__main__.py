"""Usage, in the checkout: make bench [ARGS="NAME[:KEY=NUMBER...] ..."], as in ARGS="live overhead:rollouts=500"."""

import sys

from . import boxes, capacity, commands, fleet, growth, peers, remote, search, sessions, stages, training

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(peers.single, peers.overhead, peers.streamed, peers.pi),
        *(sessions.live, sessions.updates, sessions.latency, sessions.gateway, sessions.translation),
        *(stages.throughput, stages.object_store, stages.submit, stages.submit_parquet),
        *(growth.growth, growth.turns, growth.workers),
        *(commands.commands, commands.reports, search.search),
        *(fleet.sharing, fleet.recovery, boxes.boxes),
        *(capacity.streaming_fleet, capacity.waiting_fleet, capacity.idle),
        *(remote.remote_delay, remote.remote_sessions),
        training.weight_syncs,
    )
}

for name, *settings in (word.split(":") for word in sys.argv[1:] or BENCHMARKS):
    if name not in BENCHMARKS:
        sys.exit(f"{__doc__}\nThe names are: {', '.join(BENCHMARKS)}")
    print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name](**{key: int(value) for key, value in (setting.split("=") for setting in settings)})
