"""Puts a run through a fleet while it kills, freezes and restarts every kind of process, and then checks the run.

Redis is a master and a replica under Sentinel, whose failovers lose writes. Results go to an S3 server that goes away.
Agents, with the journal, and a judge call a provider that goes down, limits them and cuts answers off. The reported
spend must be within 1% of the provider's own count.

    make chaos ARGS="--seed 2"
    make chaos ARGS="--durable"           one Redis that loses nothing, and a local folder
    make chaos ARGS="--partition"         that, with no model, and each worker cut off in turn (needs root, ip and nft)
    make chaos ARGS="--durable --without-fencing"     must fail: it shows that the checker can

The seed fixes the tasks and the order in which faults are tried, not the moments at which they land.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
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
from .support.s3_server import S3Server
from .support.sentinel import NAME, Sentinels
from .support.service import LIMITED, OVERLOADED, PRICE, VERDICT, Service
from .support.world import ROLLSTREAM, boxes_in, processes_of, wait_for

LEASE = 2
STAGES = ["session"] * 3 + ["scorer"] * 2 + ["sink"] * 2
STREAM, FEED = "rollstream:run:traces", "checker"

# The agent leaves a process in a session of its own. Part of its reply is unique to the attempt.
AGENT = """read -r pause reply; setsid sleep 600 >/dev/null 2>&1 & %s sleep "$pause"; echo "$HOME $reply" """
# The model repeats what it is asked. The reply is wrong unless each answer names this task and this attempt's box.
# It stops at a failed call, since the gateway takes a later success to mean that the agent has recovered.
# bash makes the calls itself, because starting Python would cost more than all the rest of a rollout.
ASKING = r"""address=${OPENAI_BASE_URL#http://}; address=${address%/v1}
for call in 1 2; do
    body="{\"messages\": [{\"role\": \"user\", \"content\": \"$PWD $reply $call\"}]}"
    exec 3<> "/dev/tcp/${address/://}"
    printf 'POST /v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s' \
        "$OPENAI_API_KEY" ${#body} "$body" >&3
    read -r -N 100000 answer <&3
    [[ $answer == *"\"ok $PWD $reply $call\""* ]] || { reply=unanswered; break; }
done;"""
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
from rollstream.pipeline.redis import scripts

for old, new in (
    ("if not publish(a) then return 'fenced' end", "publish(a)"),
    ("verdicts[i] = 'lost'", "verdicts[i] = 'held'"),
    ("rq.count(note(run, rollout, 'worker'), not a.error)", ""),
):
    assert old in scripts.SOURCE
    scripts.SOURCE = scripts.SOURCE.replace(old, new)
main()
"""


class Chaos:
    def __init__(self, options, fleet, network, service, store):
        self.options, self.fleet, self.network, self.service, self.store = options, fleet, network, service, store
        self.out = store.new_folder() if store else "runs"
        self.stage_options = {
            "session": ["--concurrency", options.concurrency],
            "scorer": ["--processes", 2],
            "sink": ["--out", self.out],
        }
        self.spoiling = None, 0
        service.fault = self.answer
        service.answer = lambda text: VERDICT if "Criteria:" in text else f"ok {text}"
        self.random = random.Random(options.seed)
        self.faults = Counter()
        self.unexpected_exits = []
        self.stream, self.servers = {}, set()
        self.workers = []
        self.under_way = {}
        """For each thing that has a fault, when the fault goes on, and the generator of its remaining steps."""

    def answer(self, text):
        spoil, share = self.spoiling
        return spoil(self.service.answer(text)) if random.random() < share else None

    def write_tasks(self):
        """Returns each rollout's right reward."""
        tasks, expected = [], {}
        for number in range(self.options.rollouts // 4):
            right = self.random.random() < 0.7
            tasks.append({"prompt": f"{self.random.uniform(0, 0.6):.2f} {number + (not right)}\n", "answer": number})
            expected |= {f"{number}-{index}": float(right) for index in range(4)}
        self.fleet.write("reward.py", REWARD)
        agent = {"harness": {"id": "command", "command": ["sh", "-c", AGENT % ""]}, "retries": {"max_retries": 20}}
        # Small bounds, so that trimming and backpressure are at work throughout.
        limits = {"lag_bytes": 1_000_000, "tail_bytes": 100_000}
        rewards = {"correct": {"fn": "reward.py:correct"}}
        settings = {"rollouts": 4, "feeds": [FEED], "limits": limits, "rewards": rewards}
        if not self.network:
            harness = {"id": "command", "command": ["bash", "-c", AGENT % ASKING]}
            agent |= self.service.seat(price=PRICE) | {"harness": harness}
            settings["gateway"] = {"journal": True}
            settings["metrics"] = {"judged": self.service.judge(price=PRICE, retries=8)["correct"]}
        self.fleet.config(tasks, agent=agent, **settings)
        return expected

    def start_worker(self, slot):
        argv = [sys.executable, "-P", "-c", WITHOUT_FENCING] if self.options.without_fencing else [ROLLSTREAM]
        argv += ["worker", STAGES[slot], "--lease", LEASE, "--drain", 1, "--log-level", "warning"]
        argv += self.stage_options[STAGES[slot]]
        if self.network:
            argv = [*self.network.enter(slot), *argv, "--redis", self.network.redis_url]
        return self.fleet.start(*argv[1:], program=argv[0])

    def kill_the_producer_midway(self):
        producer = self.fleet.start("submit", "run.toml")
        while not self.fleet.count("submitted"):
            assert producer.poll() in (None, 0), producer.output
        producer.kill()
        self.faults["producer", "kill"] += 1
        return self.fleet.start("submit", "run.toml", "--wait")

    def kinds_of_fault(self):
        """Yields every kind again and again, in a new order each time."""
        kinds = [(stage, action) for stage in dict.fromkeys(STAGES) for action in ("kill", "freeze", "restart")]
        kinds += [("redis", action) for action in ("kill", "freeze", "restart")]
        kinds += [(stage, "partition") for stage in STAGES[1:]] if self.network else []
        kinds += [] if self.network else [("provider", action) for action in PROVIDER_FAULTS]
        if self.store:
            kinds += [("redis", "lose writes"), ("redis", "fail over"), ("sentinel", "kill")]
            kinds += [("store", action) for action in ("refusing", "deaf", "freeze")]
        for round_number in itertools.count(1):
            # The store takes some 20 s to come back from a kill.
            extra = [("store", "kill")] if self.store and round_number % 8 == 0 else []
            yield from self.random.sample(kinds + extra, len(kinds + extra))

    def inject(self, kind, action):
        """Does nothing if everything of that kind is already under another fault."""
        slots = [kind] if kind not in STAGES else [slot for slot, stage in enumerate(STAGES) if stage == kind]
        which, how_long = self.random.random(), self.random.random()
        if free := [slot for slot in slots if slot not in self.under_way]:
            slot = free[int(which * len(free))]
            fault = self.worker_fault if kind in STAGES else getattr(self, f"{kind}_fault")
            self.under_way[slot] = 0, fault(action, how_long, *([slot] if kind in STAGES else []))
            self.faults[kind, action] += 1

    # Each fault is a generator of its steps, which yields the seconds to wait before the next.

    def process_fault(self, process, action, how_long, restart):
        if action == "freeze":
            process.send_signal(signal.SIGSTOP)
            yield (0.5 + 2 * how_long) * LEASE
            process.send_signal(signal.SIGCONT)
        else:
            process.send_signal(signal.SIGTERM if action == "restart" else signal.SIGKILL)
            yield how_long * LEASE
            yield from until(lambda: process.poll() is not None, "a process to end")
            restart()

    def worker_fault(self, action, how_long, slot):
        if action == "partition":
            self.network.cut(slot)
            yield (1 + 2 * how_long) * LEASE
            self.network.heal(slot)
        else:

            def restart():
                self.workers[slot] = self.start_worker(slot)

            yield from self.process_fault(self.workers[slot], action, how_long, restart)

    def provider_fault(self, action, how_long):
        self.spoiling = PROVIDER_FAULTS[action]
        yield (0.5 + 3 * how_long) * LEASE
        self.spoiling = None, 0

    def redis_fault(self, action, how_long):
        servers = self.fleet.redis
        if not self.store:
            yield from self.process_fault(servers.process, action, how_long, servers.start)
            return
        master = servers.master
        if action == "fail over":
            with contextlib.suppress(redis.ResponseError):  # The Sentinels may have just begun one themselves.
                servers.sentinels[-1].client.sentinel_failover(NAME)
            yield LEASE
        elif action == "lose writes":
            mend = servers.cut_off_the_replica()
            yield 1 + 3 * how_long
            master.kill()
            with contextlib.suppress(AssertionError):  # A Sentinel that is short of CPU stays inactive for a while.
                yield from until(lambda: servers.master is not master, "the failover", 8)
            mend()
            master.start()
        else:
            yield from self.process_fault(master.process, action, how_long, master.start)
        yield from until(servers.can_fail_over, "the replica to catch up")

    def sentinel_fault(self, action, how_long):
        sentinel = self.fleet.redis.sentinels[0]
        yield from self.process_fault(sentinel.process, action, how_long, sentinel.start)

    def store_fault(self, action, how_long):
        if action in ("freeze", "kill"):
            yield from self.process_fault(self.store.process, action, how_long, self.store.start)
            yield from until(self.store.takes_writes, "the store")
        else:
            self.store.relay.mode = action
            yield (0.5 + 2 * how_long) * LEASE
            self.store.relay.mode = "open"

    def tick(self):
        """Take the faults' steps that are due, and read the feed."""
        for slot, (due, steps) in list(self.under_way.items()):
            if due <= time.monotonic():
                if (seconds := next(steps, None)) is None:
                    del self.under_way[slot]
                else:
                    self.under_way[slot] = time.monotonic() + seconds, steps
        for slot, worker in enumerate(self.workers):
            if slot not in self.under_way and worker.poll() is not None:
                self.unexpected_exits.append(f"a {STAGES[slot]} worker exited by itself: {worker.output[-500:]}")
                self.workers[slot] = self.start_worker(slot)
        self.service.provider.requests.clear()
        if self.store or "redis" not in self.under_way:
            with contextlib.suppress(redis.RedisError):
                self.read_feed(self.fleet.redis.client)

    def read_feed(self, client):
        with client.pipeline() as both:
            both.info("replication").xreadgroup(FEED, FEED, {STREAM: ">"}).xreadgroup(FEED, FEED, {STREAM: "0"})
            replication, _, [[_, entries]] = both.execute()
        self.servers.add(server := replication["master_replid"] if self.store else "")
        for entry_id, fields in entries:
            self.stream.setdefault(entry_id, fields | {"server": server})
        if entries:
            client.xack(STREAM, FEED, *dict(entries))

    def run(self):
        expected, kinds, wanted = self.write_tasks(), self.kinds_of_fault(), self.options.faults
        producer = self.kill_the_producer_midway()
        producer.wait_to_say("reusing")
        self.workers = [self.start_worker(slot) for slot in range(len(STAGES))]
        progress, progressed_at = 0, time.monotonic()
        while producer.poll() is None and time.monotonic() - progressed_at < 120:
            self.tick()
            # Faults are paced by results, so that all of them land while there is work under way.
            landed = self.faults.total() - 1
            if landed < wanted and 0.8 * landed / wanted < len(self.stream) / len(expected) < 1:
                self.inject(*next(kinds))
            if len(self.stream) > progress:
                if len(self.stream) // 5000 > progress // 5000:
                    print(f"{len(self.stream)} results, {landed} faults", flush=True)
                progress, progressed_at = len(self.stream), time.monotonic()
            time.sleep(0.05)
        wait_for(lambda: (self.tick(), not self.under_way)[1], "the faults to end", 200)
        self.tick()
        status = self.fleet.status()
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            worker.wait(60)
        problems = [f"only {landed} of {wanted} faults landed; use more rollouts"] * (landed < wanted)
        if producer.poll() != 0 or (status["scored"], status["done"]) != (len(expected), True):
            problems.append(f"`submit --wait` ended with {producer.poll()}, and the status is {status}")
        return expected, self.unexpected_exits + problems


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(redis.RedisError):
            if condition():
                return
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        yield 0.25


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
    parser.add_argument("--concurrency", type=int, default=16, help="of each of the three session workers")
    parser.add_argument("--durable", action="store_true")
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
        store = None if network or options.durable else stack.enter_context(contextlib.closing(S3Server()))
        if store:
            server = Sentinels(options.server, down_after=1)
        else:
            server = RedisServer(options.server, *DURABLE, *(network.redis_options if network else ()), **placement)
        stack.callback(server.close)
        fleet = stack.enter_context(contextlib.closing(Fleet(folder, server)))
        fleet.env["TMPDIR"] = str(scratch)
        service = stack.enter_context(Service(seconds=0.02))
        fleet.env = {name: value for name, value in fleet.env.items() if not name.startswith("AWS_")}
        fleet.env |= service.env | (store.env if store else {})
        chaos = Chaos(options, fleet, network, service, store)
        expected, problems = chaos.run()
        cost = json.loads(fleet.run("report", f"{chaos.out}/run", "--json").stdout)["cost"]
        for name in store.names(chaos.out) if store else ():
            (path := folder / "runs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.read(chaos.out, name))
    (folder / "stream.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in chaos.stream.values()))
    found, counts = chaos_checker.check(folder / "runs/run", folder / "stream.jsonl", expected)
    problems += found + leftovers(scratch)
    fenced = sum(command.output.count(": fenced") for command in fleet.commands)

    print(f"Seed {options.seed}: {len(expected)} rollouts in {time.monotonic() - started:.0f} s")
    print(
        f"{chaos.faults.total()} faults:",
        ", ".join(f"{' '.join(kind)} {n}" for kind, n in sorted(chaos.faults.items())),
    )
    counts["attempts ended fenced"] = fenced
    if store:
        said = "".join(command.output for command in fleet.commands)
        counts["changes of Redis's master"] = len(chaos.servers) - 1
        counts["stored results given back to Redis"] = sum(map(int, re.findall(r"had lost (\d+) stored", said)))
        counts["requests to the store"] = store.relay.requests
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    if not network:
        billed = service.billed_usd()
        off = (cost["usd"] or 0) / billed - 1
        print(
            f"The provider billed ${billed:.4f} for {len(service.provider.billed)} calls. Reported: {cost}, {off:+.2%}"
        )
        problems += ["the reported spend is too far off"] * (100 * abs(off) > options.spend_within)
    if problems:
        sys.exit("\n".join([f"FAILED with {len(problems)} problems; the files are in {folder}", *problems[:10]]))
    print("Each rollout is stored exactly once, with the right reward, and is in the stream. Nothing is left behind.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
