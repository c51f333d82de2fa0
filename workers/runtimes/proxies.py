"""Keeps an agent's calls to the gateway away from any HTTP proxy in its environment."""

from collections.abc import Iterable, Mapping

GATEWAY_HOST = "127.0.0.1"
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy")
PROXY_VARIABLES = tuple(spelling for name in (*_PROXIES, "no_proxy") for spelling in (name, name.upper()))


def proxies_in(assignments: Iterable[str]) -> dict[str, str]:
    """Return the proxy variables among texts of the form NAME=VALUE."""
    pairs = (assignment.partition("=") for assignment in assignments)
    return {name: value for name, _, value in pairs if name in PROXY_VARIABLES}


def with_direct_gateway(env: Mapping[str, str], inherited: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return a program's variables, with the gateway's host added to NO_PROXY and no_proxy if the program has a proxy.

    `inherited` has the variables that the program gets from its box, unless `env` sets them.
    """
    env, seen = dict(env), {**(inherited or {}), **env}
    for name in _PROXIES:
        for spelling, other in ((name, name.upper()), (name.upper(), name)):
            # To some clients, a spelling that we blanked in the container would turn off the proxy in the other one.
            if spelling not in env and seen.get(spelling) == "" and seen.get(other):
                env[spelling] = seen[other]
    if any(seen.get(name) or seen.get(name.upper()) for name in _PROXIES):
        for spelling, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
            listed = seen.get(spelling) or seen.get(other) or ""
            hosts = [host.strip() for host in listed.split(",") if host.strip()]
            env[spelling] = ",".join(hosts if hosts == ["*"] or GATEWAY_HOST in hosts else [*hosts, GATEWAY_HOST])
    return env
