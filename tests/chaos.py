"""Puts a run through a fleet while it kills, freezes and restarts every kind of process and Redis, then checks it.

Agents and a judge call a provider that goes down, limits them and cuts answers off. The reported spend must be within
1% of the provider's own count. Under --partition the workers cannot reach it, so that run makes no model calls.

    make chaos ARGS="--seed 2"
    make chaos ARGS="--partition"         each worker in its own network namespace, cut off in turn (root, ip, nft)
    make chaos ARGS="--without-fencing"   must fail: it shows that the checker can

The seed fixes the tasks and the order of the faults, not the moments at which they land.
"""

import argparse
import contextlib
import json
import os
import random
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import redis

from .support import chaos_checker
from .support.network import Network
from .support.project import Fleet
from .support.provider import Cut, ErrorInside, Reply
from .support.redis_server import DURABLE, RedisServer
from .support.service import ASKER, LIMITED, OVERLOADED, PRICE, Service, asking
from .support.world import ROLLSTREAM, boxes_in, processes_of, wait_for

LEASE = 2
STAGES = ["session"] * 3 + ["scorer"] * 2 + ["sink"] * 2
STREAM, FEED = "rollstream:run:traces", "checker"

# The agent leaves a process in a session of its own. Part of its reply is unique to the attempt.
AGENT = """read -r pause reply; setsid sleep 600 >/dev/null 2>&1 & sleep "$pause"; echo "$HOME $reply" """
# Its reply is wrong unless the model has answered.
ASKING = f"""; echo {shlex.quote(asking("it", calls=2))} | {shlex.join(ASKER)} | grep -qx ok || echo unanswered"""
PROVIDER_FAULTS = {
    "outage": (lambda _: OVERLOADED, 1.0),
    "limit": (lambda _: LIMITED, 0.7),
    "errors": (lambda _: ErrorInside("server"), 0.2),
    "cut": (lambda answer: Cut(Reply(answer), 1), 0.2),
}
"""What each fault makes of an answer, and the share of the calls that get it."""
REWARD = "def correct(trace):\n    return trace.last_reply.split()[-1] == str(trace.task.data.answer)\n"
WITHOUT_FENCING = """
from rollstream.cli.main import main
from rollstream.pipeline.redis import store

for old, new in (
    ("if not publish(a) then return 'fenced' end", "publish(a)"),
    ("verdicts[i] = 'lost'", "verdicts[i] = 'held'"),
    ("rq.count(note(run, rollout, 'worker'), not a.error)", ""),
):
    assert old in store.SCRIPT
    store.SCRIPT = store.SCRIPT.replace(old, new)
main()
"""


class Chaos:
    def __init__(self, options, fleet, network, service):
        self.options, self.fleet, self.network, self.service = options, fleet, network, service
        self.provider_fault = None, 0
        service.fault = self.answer
        self.random = random.Random(options.seed)
        self.faults = Counter()
        self.unexpected_exits = []
        self.stream = {}
        self.workers = []
        self.undo = []
        """When to end a fault, what it holds, and how to end it."""

    def answer(self, text):
        spoil, share = self.provider_fault
        return spoil(self.service.answer(text)) if random.random() < share else None

    def write_tasks(self):
        """Returns each rollout's right reward."""
        tasks, expected = [], {}
        for number in range(self.options.rollouts // 4):
            right = self.random.random() < 0.7
            tasks.append({"prompt": f"{self.random.uniform(0, 0.6):.2f} {number + (not right)}\n", "answer": number})
            expected |= {f"{number}-{index}": float(right) for index in range(4)}
        self.fleet.write("reward.py", REWARD)
        agent = {"harness": {"id": "command", "command": ["sh", "-c", AGENT]}, "retries": {"max_retries": 20}}
        # Small bounds, so that trimming and backpressure are at work throughout.
        limits = {"lag_bytes": 500_000, "tail_bytes": 100_000}
        rewards = {"correct": {"fn": "reward.py:correct"}}
        settings = {"rollouts": 4, "feeds": [FEED], "limits": limits, "rewards": rewards}
        if not self.network:
            harness = {"id": "command", "command": ["sh", "-c", AGENT + ASKING]}
            agent |= self.service.seat(price=PRICE) | {"harness": harness}
            settings["metrics"] = {"judged": self.service.judge(price=PRICE, retries=8)["correct"]}
        self.fleet.config(tasks, agent=agent, **settings)
        return expected

    def start_worker(self, slot):
        argv = [sys.executable, "-P", "-c", WITHOUT_FENCING] if self.options.without_fencing else [ROLLSTREAM]
        argv += ["worker", STAGES[slot], "--lease", LEASE, "--drain", 1, "--log-level", "warning"]
        argv += ["--concurrency", 6] if STAGES[slot] == "session" else []
        if self.network:
            argv = [*self.network.enter(slot), *argv, "--redis", self.network.redis_url]
        return self.fleet.start(*argv[1:], program=argv[0])

    def kill_the_producer_midway(self):
        producer = self.fleet.start("submit", "run.toml")
        while not self.fleet.count("submitted"):
            assert producer.poll() in (None, 0), producer.output
        producer.kill()
        self.faults["producer", "kill"] += 1
        self.fleet.run("submit", "run.toml")

    def plan_faults(self):
        kinds = [(stage, action) for stage in dict.fromkeys(STAGES) for action in ("kill", "freeze", "restart")]
        kinds += [("redis", action) for action in ("kill", "freeze", "restart")]
        kinds += [(stage, "partition") for stage in STAGES[1:]] if self.network else []
        kinds += [] if self.network else [("provider", action) for action in PROVIDER_FAULTS]
        plan = []
        while len(plan) < self.options.faults:
            plan += self.random.sample(kinds, len(kinds))
        return [(*kind, self.random.random(), self.random.random()) for kind in plan[: self.options.faults]]

    def inject(self, kind, action, which, how_long):
        """Returns False if every process of that kind is already under another fault."""
        slots = [kind] if kind not in STAGES else [slot for slot, stage in enumerate(STAGES) if stage == kind]
        free = [slot for slot in slots if slot not in [held for _, held, _ in self.undo]]
        if not free:
            return False
        slot = free[int(which * len(free))]
        process = self.workers[slot] if kind in STAGES else self.fleet.redis.process
        seconds = how_long * LEASE
        if kind == "provider":
            self.provider_fault = PROVIDER_FAULTS[action]
            seconds, undo = (0.5 + 3 * how_long) * LEASE, lambda: setattr(self, "provider_fault", (None, 0))
        elif action == "freeze":
            process.send_signal(signal.SIGSTOP)
            seconds, undo = (0.5 + 2 * how_long) * LEASE, lambda: process.send_signal(signal.SIGCONT)
        elif action == "partition":
            self.network.cut(slot)
            seconds, undo = (1 + 2 * how_long) * LEASE, lambda: self.network.heal(slot)
        else:
            process.send_signal(signal.SIGKILL if action == "kill" else signal.SIGTERM)

            def undo():
                process.wait(60)
                if kind == "redis":
                    self.fleet.redis.start()
                else:
                    self.workers[slot] = self.start_worker(slot)

        self.undo.append((time.monotonic() + seconds, slot, undo))
        self.faults[kind, action] += 1
        return True

    def tick(self):
        """End the faults that are due, and read the feed. Returns whether the run is done."""
        for item in sorted(self.undo, key=lambda item: item[1] != "redis"):
            if item[0] <= time.monotonic():
                item[2]()
                self.undo.remove(item)
        held = [slot for _, slot, _ in self.undo]
        for slot, worker in enumerate(self.workers):
            if slot not in held and worker.poll() is not None:
                self.unexpected_exits.append(f"a {STAGES[slot]} worker exited by itself: {worker.output[-500:]}")
                self.workers[slot] = self.start_worker(slot)
        if "redis" in held:
            return False
        client, done = self.fleet.redis.client, False
        with contextlib.suppress(redis.ConnectionError):
            done = bool(self.fleet.count("done"))
            for position in ("0", ">"):
                for _, entries in client.xreadgroup(FEED, FEED, {STREAM: position}):
                    self.stream |= entries
                    if entries:
                        client.xack(STREAM, FEED, *dict(entries))
        return done

    def run(self):
        expected, plan = self.write_tasks(), self.plan_faults()
        self.kill_the_producer_midway()
        self.workers = [self.start_worker(slot) for slot in range(len(STAGES))]
        progress, progressed_at, injected = 0, time.monotonic(), 0
        while not self.tick() and time.monotonic() - progressed_at < 60:
            # Faults are paced by results, so that all of them land while there is work under way.
            due = injected < len(plan) and len(self.stream) > 0.8 * len(expected) * injected / len(plan)
            if due and self.inject(*plan[injected]):
                injected += 1
            if len(self.stream) > progress:
                progress, progressed_at = len(self.stream), time.monotonic()
            time.sleep(0.05)
        wait_for(lambda: (self.tick(), not self.undo)[1])
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            worker.wait(60)
        short = [f"only {injected} of {len(plan)} faults landed; use more rollouts"] * (injected < len(plan))
        return expected, self.unexpected_exits + short


def leftovers(scratch):
    def left():
        return processes_of(scratch) + boxes_in(scratch) + list(scratch.iterdir())

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not left(), seconds=10)
    return [f"left behind: {thing}" for thing in left()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rollouts", type=int, default=5000)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument(
        "--spend-within", type=float, default=1, help="percent; in a short run, the calls lost to one kill can pass 1"
    )
    parser.add_argument("--server", default="redis-server")
    parser.add_argument("--partition", action="store_true")
    parser.add_argument("--without-fencing", action="store_true")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    (scratch := folder / "tmp").mkdir()
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(len(STAGES))) if options.partition else None
        placement = {"launcher": network.enter("hub")} if network else {}
        server = RedisServer(options.server, *DURABLE, *(network.redis_options if network else ()), **placement)
        stack.callback(server.close)
        fleet = stack.enter_context(contextlib.closing(Fleet(folder, server)))
        fleet.env["TMPDIR"] = str(scratch)
        service = stack.enter_context(Service(seconds=0.02))
        fleet.env |= service.env
        chaos = Chaos(options, fleet, network, service)
        expected, problems = chaos.run()
        cost = json.loads(fleet.run("report", "runs/run", "--json").stdout)["cost"]
    (folder / "stream.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in chaos.stream.values()))
    found, attempts = chaos_checker.check(folder / "runs/run", folder / "stream.jsonl", expected)
    problems += found + leftovers(scratch)
    fenced = sum(command.output.count(": fenced") for command in fleet.commands)

    print(f"Seed {options.seed}: {len(expected)} rollouts in {time.monotonic() - started:.0f} s, {attempts} attempts")
    print(
        f"{chaos.faults.total()} faults:",
        ", ".join(f"{' '.join(kind)} {n}" for kind, n in sorted(chaos.faults.items())),
    )
    print(f"{fenced} attempts ended fenced")
    if not network:
        billed = service.billed_usd()
        off = (cost["usd"] or 0) / billed - 1
        print(
            f"The provider billed ${billed:.4f} for {len(service.provider.billed)} calls. Reported: {cost}, {off:+.2%}"
        )
        problems += ["the reported spend is too far off"] * (100 * abs(off) > options.spend_within)
    if problems:
        sys.exit("\n".join([f"FAILED with {len(problems)} problems; the files are in {folder}", *problems[:10]]))
    print("Each rollout is in the file and in the stream exactly once, with the right reward. Nothing is left behind.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
