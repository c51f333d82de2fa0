"""Hosts as network namespaces, each wired to a hub namespace that has the Redis."""

import os
import subprocess

REDIS_ADDRESS = "10.99.0.1"


def run(*argv):
    subprocess.run(list(map(str, argv)), check=True)


class Network:
    redis_url = f"redis://{REDIS_ADDRESS}:6379"
    redis_options = ("--bind", REDIS_ADDRESS, "--port", "6379", "--protected-mode", "no")

    def __init__(self, hosts):
        self._hosts = range(hosts)

    def _name(self, host):
        return f"rollstream-{os.getpid()}-{host}"

    def enter(self, host):
        return ["ip", "netns", "exec", self._name(host)]

    def _ip(self, host, command):
        run("ip", "-netns", self._name(host), *command.split())

    def __enter__(self):
        for host in ("hub", *self._hosts):
            run("ip", "netns", "add", self._name(host))
            self._ip(host, "link set lo up")
        for command in (
            "link add bridge0 type bridge",
            f"addr add {REDIS_ADDRESS}/24 dev bridge0",
            "link set bridge0 up",
        ):
            self._ip("hub", command)
        for host in self._hosts:
            self._ip("hub", f"link add port{host} type veth peer name eth0 netns {self._name(host)}")
            self._ip("hub", f"link set port{host} master bridge0 up")
            self._ip(host, f"addr add 10.99.0.{host + 10}/24 dev eth0")
            self._ip(host, "link set eth0 up")
        return self

    def __exit__(self, *_):
        for host in ("hub", *self._hosts):
            run("ip", "netns", "delete", self._name(host))

    def cut(self, host):
        """Drop packets silently, in both directions, as a dead switch does."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; ip {side} 10.99.0.{host + 10} drop; }}; "
            for hook, side in (("input", "saddr"), ("output", "daddr"))
        )
        run(*self.enter("hub"), "nft", f"table ip cut{host} {{ {chains}}}")

    def heal(self, host):
        run(*self.enter("hub"), "nft", f"delete table ip cut{host}")
