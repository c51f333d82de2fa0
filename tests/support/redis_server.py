"""A real server of our own, on a Unix socket."""

import contextlib
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import redis

from .world import wait_for

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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
