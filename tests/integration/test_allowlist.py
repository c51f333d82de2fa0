"""The worker's proxy, as programs in a box use it."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollstream.configs.taskset import TasksetConfig
from rollstream.schemas.harbor import Environment, Network
from rollstream.workers import make_agent
from rollstream.workers.rollout.harbor.task_box import TaskBox

from ..support.world import program

# More than the supervisor would hold for a program that is not reading.
LARGE = 160 * 2**20
TUNNEL = """
import http.client, os, sys, time
tunnel = http.client.HTTPConnection(os.environ["HTTPS_PROXY"].removeprefix("http://"))
tunnel.set_tunnel("127.0.0.2", int(sys.argv[1]))
tunnel.request("GET", "/large")
response = tunnel.getresponse()
time.sleep(1)
print(sum(map(len, iter(lambda: response.read(2**20), b""))))
"""


@pytest.fixture
async def port():
    async def answer(request):
        return web.Response(body=bytes(LARGE) if request.path == "/large" else f"{request.host} {await request.text()}")

    (app := web.Application()).router.add_route("*", "/{any:.*}", answer)
    async with TestServer(app, host="127.0.0.2") as server:
        yield server.port


@pytest.fixture
async def open_box():
    program("bwrap")
    opened = []
    async with make_agent({"harness": {"id": "oracle"}, "runtime": {"type": "bwrap"}}).open_box() as box:

        async def open_box(*allow_host):
            environment = Environment(network=Network(mode="allowlist", hosts=["127.0.0.0/24"]))
            opened.append(TaskBox(box, environment, TasksetConfig(allow_host=list(allow_host))))
            await opened[-1].set_up()
            return opened[-1]

        yield open_box
        await opened[-1].proxy.close()


async def test_plain_requests_and_a_large_slow_download_pass(open_box, port):
    box = await open_box("network")
    posted = await box.run(f"busybox wget -qO- --post-data sent --header 'Host: other.test' http://127.0.0.2:{port}/")
    assert posted.stdout == f"127.0.0.2:{port} sent"
    download = await box.box.run(["python3", "-c", TUNNEL, str(port)], env=box.env)
    assert (download.stdout, download.stderr) == (f"{LARGE}\n", "")


async def test_the_workers_own_host_is_refused_even_if_the_task_lists_it(open_box, port):
    box = await open_box()
    assert "403" in (await box.run(f"busybox wget -qO- http://127.0.0.2:{port}/")).stderr
    assert list(box.proxy.refused) == ["127.0.0.2"]
