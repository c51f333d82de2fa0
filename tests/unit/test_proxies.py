"""The proxy variables of a box."""

import pytest

from rollstream.workers.runtimes.proxies import with_direct_gateway


def both(hosts):
    return {"no_proxy": hosts, "NO_PROXY": hosts}


@pytest.mark.parametrize(
    ("env", "inherited", "added"),
    [
        ({"NO_PROXY": "a"}, {"HTTP_PROXY": ""}, {}),
        ({"all_proxy": "p"}, {}, both("127.0.0.1")),
        ({"HTTPS_PROXY": "p", "no_proxy": "*"}, {}, both("*")),
        ({"HTTPS_PROXY": "p", "no_proxy": "a, 127.0.0.1"}, {}, both("a,127.0.0.1")),
        ({}, {"http_proxy": "p", "NO_PROXY": "a"}, both("a,127.0.0.1")),
        ({"HTTPS_PROXY": "p"}, {"https_proxy": ""}, both("127.0.0.1") | {"https_proxy": "p"}),
    ],
)
def test_a_program_with_a_proxy_keeps_it_for_all_but_the_gateway(env, inherited, added):
    assert with_direct_gateway(env, inherited) == env | added
