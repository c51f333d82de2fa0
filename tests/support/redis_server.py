"""A real server of our own, on a Unix socket."""

import contextlib
import itertools
import random
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import redis

from .world import accepts, wait_for

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def lasting_ports(count):
    """Free ports below those that the kernel gives out, so that a server which restarts finds its own still free."""
    candidates = random.SystemRandom().sample(range(10_000, 32_000), 50 * count)
    return list(itertools.islice(itertools.filterfalse(accepts, candidates), count))


class RedisServer:
    def __init__(self, program, *options, password=None, launcher=()):
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self.socket = str(Path(self._folder.name, "socket"))
        self.url = f"unix://{self.socket}"
        self._argv = [*launcher, program, "--port", "0", "--unixsocket", self.socket, "--save", "", *options]
        self._argv += ["--requirepass", password] if password else []
        self.client = redis.Redis.from_url(self.url, password=password, decode_responses=True, protocol=2)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._argv, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        wait_for(self._answers, "Redis")

    def _answers(self):
        assert self.process.poll() is None, "Redis did not start"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def snapshot(self):
        """Returns what `restart_from` takes. The server must have no append-only file."""
        self.client.save()
        return Path(self._folder.name, "dump.rdb").read_bytes()

    def restart_from(self, snapshot):
        """With None, it comes back empty."""
        self.kill()
        Path(self._folder.name, "dump.rdb").unlink(missing_ok=True)
        if snapshot:
            Path(self._folder.name, "dump.rdb").write_bytes(snapshot)
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def entries(self, run, stream):
        return [fields for _, fields in self.client.xrange(f"rollstream:{run}:{stream}")]

    def close(self):
        self.client.close()
        self.kill()
        self._folder.cleanup()
