"""A master, a replica and three Sentinels of our own, on loopback."""

import contextlib
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import redis

from .redis_server import lasting_ports
from .world import wait_for

NAME = "rollouts"


class Node:
    """A server whose settings are in a file, which Sentinel rewrites as the roles change."""

    def __init__(self, argv, folder, port, settings, password):
        (folder := Path(folder, str(port))).mkdir()
        settings = [f"port {port}", "bind 127.0.0.1", f'dir "{folder}"', 'logfile "log"', *settings]
        settings += [f'requirepass "{password}"'] if password else []
        (folder / "conf").write_text("\n".join(settings) + "\n")
        self.port, self._argv = port, [argv[0], folder / "conf", *argv[1:]]
        options = {"password": password, "decode_responses": True, "protocol": 2, "socket_timeout": 1}
        self.client = redis.Redis.from_url(f"redis://127.0.0.1:{port}", **options)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._argv, stdout=subprocess.DEVNULL)
        wait_for(lambda: self.info(), "Redis")

    def info(self):
        with contextlib.suppress(redis.RedisError):
            return self.client.info()
        return {}

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


class Sentinels:
    """It stands in for a RedisServer, whose `client` and `process` are those of the master of the moment."""

    def __init__(self, program="redis-server", password=None, sentinel_password=None, down_after=0.5):
        self._folder = tempfile.TemporaryDirectory(prefix="sentinel-")
        first, second, *others = lasting_ports(5)
        data = [
            'save ""',
            "appendonly yes",
            "repl-diskless-sync-delay 0",
            *[f'masterauth "{password}"'] * bool(password),
        ]
        self.servers = [
            Node([program], self._folder.name, port, settings, password)
            for port, settings in ((first, data), (second, [*data, f"replicaof 127.0.0.1 {first}"]))
        ]
        wait_for(lambda: self.servers[1].info().get("master_link_status") == "up", "the replica")
        watching = [f"sentinel monitor {NAME} 127.0.0.1 {first} 2", f"sentinel failover-timeout {NAME} 2000"]
        watching += [f"sentinel down-after-milliseconds {NAME} {round(down_after * 1000)}"]
        watching += [f'sentinel auth-pass {NAME} "{password}"'] * bool(password)
        argv = [program, "--sentinel"]
        self.sentinels = [Node(argv, self._folder.name, port, watching, sentinel_password) for port in others]
        hosts = ",".join(f"127.0.0.1:{port}" for port in others)
        self.url = f"redis+sentinel://{f':{quote(password, safe=str())}@' if password else ''}{hosts}/{NAME}"
        self.url += f"?sentinel_password={sentinel_password}" if sentinel_password else ""
        wait_for(self.can_fail_over, "the Sentinels to know each other")

    @property
    def master(self):
        port = int(self.sentinels[-1].client.sentinel_get_master_addr_by_name(NAME, return_responses=True)[1])
        return next(server for server in self.servers if server.port == port)

    @property
    def replica(self):
        master = self.master
        return next(server for server in self.servers if server is not master)

    @property
    def client(self):
        return self.master.client

    @property
    def process(self):
        return self.master.process

    def can_fail_over(self):
        def is_ready(sentinel):
            master, replicas = sentinel.client.sentinel_master(NAME), sentinel.client.sentinel_slaves(NAME)
            has_replica = any(it["flags"] == "slave" and it["role-reported"] == "slave" for it in replicas)
            return master["flags"] == "master" and master["num-other-sentinels"] == 2 and has_replica

        is_synced = self.replica.info().get("master_link_status") == "up"
        return is_synced and all(is_ready(it) for it in self.sentinels if it.process.poll() is None)

    def cut_off_the_replica(self):
        """The master goes on taking writes that the replica never gets. Returns the function that ends this."""
        replica, master = self.replica, self.master
        kept = replica.client.config_get("masterauth")["masterauth"]
        replica.client.config_set("masterauth", "wrong")
        master.client.client_kill_filter(_type="replica")
        return lambda: (replica.client.config_set("masterauth", kept), replica.client.config_rewrite())

    def entries(self, run, stream):
        return [fields for _, fields in self.client.xrange(f"rollstream:{run}:{stream}")]

    def close(self):
        for node in (*self.sentinels, *self.servers):
            node.client.close()
            node.kill()
        self._folder.cleanup()
