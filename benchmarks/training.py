"""Measures how busy a fleet keeps a trainer's inference servers, and how soon it obeys a pause."""

import contextlib
import itertools
import random
import time

from rollstream.pipeline import Mixture, Source
from tests.support.feeds import training_config
from tests.support.inference import InferenceServer, conversation
from tests.support.weight_syncs import MODES, sync_weights

from . import rig
from .rig import report, spread

SLOTS = 32
TOKENS_A_STEP = 4
"""With steps of 20 ms, a slot makes 200 tokens a second."""


def long_tailed():
    """Rollouts of 2 to 60 turns, of which the median has 3, with answers of 20 to 400 tokens."""
    rng = random.Random(0)
    for number in itertools.count():
        turns = min(60, int(2 * rng.paretovariate(1.5)))
        yield conversation(*(min(400, max(20, int(rng.lognormvariate(4.6, 0.6)))) for _ in range(turns)), name=number)


def overlap(spans, windows):
    return sum(max(0, min(end, last) - max(start, first)) for start, end in spans for first, last in windows)


def weight_syncs(steps=12):
    """200 live rollouts of long-tailed length on two replicas of 32 slots, with a weight sync after each batch."""
    for mode in MODES:
        with rig.fleet() as fleet, contextlib.ExitStack() as stack:
            options = {"slots": SLOTS, "tokens_a_step": TOKENS_A_STEP, "version": "0"}
            servers = [stack.enter_context(InferenceServer(**options)) for _ in range(2)]
            rig.serving(fleet, "session", "session", "scorer", "sink", concurrency=100)
            source = Source(
                training_config(servers[0], {"replicas": [servers[1].url]}, rollouts=4), tasks=long_tailed()
            )
            mixture = stack.enter_context(Mixture([source], 24, max_staleness=8, redis=fleet.redis.url))
            syncs, pauses, traces = [], [], []
            for step in range(steps + 1):
                traces += [trace for group in mixture.batch(step) for trace in group.traces]
                mixture.ack()
                began = time.monotonic()
                pauses.append(sync_weights(mode, mixture, servers, step + 1, seconds=0.5))
                syncs.append((began, time.monotonic()))
            assert {(trace.reward, trace.rollout.attempt) for trace in traces} == {(1, 1)}
            between = [(earlier[1], later[0]) for earlier, later in itertools.pairwise(syncs)]
            spans = [span for server in servers for span in server.busy]
            busy = overlap(spans, between) / (2 * SLOTS * sum(end - start for start, end in between))
            report(f"{mode}: slots busy outside syncs", f"{busy:.1%}", "95%", busy >= 0.95)
            report("  seconds between syncs", spread([end - start for start, end in between], ".1f"))
            if mode.startswith("run"):
                report("  seconds for pause", spread(pauses, ".2f"))
                resumed = [min(start for start, _ in spans if start > first - 0.4) - first for first, _ in between]
                report("  seconds from unpause to the first token", spread(resumed, ".2f"))
            sampled = [(it.outcome, len(it.completion)) for server in servers for it in server.log]
            lost = sum(count for outcome, count in sampled if outcome != "answered") / sum(it for _, it in sampled)
            report("  tokens of calls that were not finished", f"{lost:.1%}; {mixture.stale} groups were stale")
