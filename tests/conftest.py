import contextlib
import functools
import gc
import os
import shutil
import signal
import socket
import sys
import tempfile

import psutil
import pytest
from hypothesis import settings

from rollstream.configs import AgentConfig
from rollstream.configs.paths import cache_folder
from rollstream.configs.run import GatewayConfig
from rollstream.pipeline.redis.store import Store
from rollstream.workers.gateway.server import Gateway
from rollstream.workers.presets.base import default_preset
from rollstream.workers.redaction import Redactor
from rollstream.workers.runtimes.engine import find_engine
from rollstream.workers.runtimes.images import images_of
from rollstream.workers.session.events import EventBuffer

from .support import clouds
from .support.engines import OwnEngine
from .support.fork_server import ForkServer
from .support.images import base_image
from .support.inference import InferenceServer
from .support.model import KEY, Model
from .support.project import Fleet, Project, merge
from .support.redis_server import DURABLE, RedisServer, free_port
from .support.s3_server import S3Server
from .support.service import Service
from .support.workers import Workers
from .support.world import STOCK_SERVER, accepts, boxes_in, processes_of, program, require, wait_for

# The tests start hundreds of processes, and each would compile our source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Every pytest process collects every test file. So a test imports a slow library, such as an SDK, inside its function.
# Collecting garbage as often as Python does by default slows the tests, with so many modules loaded.
gc.set_threshold(20_000, 20, 20)
# A script's background job ignores Ctrl-C, and so would the programs to which the tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start the installed program for every command")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all the tests on an engine or a cloud, so that each is set up only once."""
    for item in items:
        if "image" in item.fixturenames or "[podman" in item.name:
            item.add_marker(pytest.mark.xdist_group("podman"))
        elif "s3" in item.fixturenames or "[s3" in item.name:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("s3"))
        elif "cloud" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["own_cloud"]))
        elif "engine" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("docker"))


@pytest.fixture(scope="session")
def scratch():
    """The TMPDIR of all that the tests start. It is short, since socket paths go under it."""
    folder = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="rs-", dir="/tmp")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def fork_servers(scratch):
    """Holds this process's one server, once a test has needed it."""
    servers = []
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def fork_server(request, fork_servers):
    def get():
        if not fork_servers:
            fork_servers.append(ForkServer())
        return fork_servers[0]

    is_quick = not any(request.node.get_closest_marker(mark) for mark in ("slow", "data", "agents", "trainers"))
    return get if is_quick and not request.config.getoption("--no-fork") else None


@pytest.fixture(scope="session")
def s3_servers():
    """Holds this process's one server, once a test has needed it."""
    servers = []
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def s3(s3_servers, monkeypatch):
    """An S3 server, which this process and its children use. `s3.out` is a URL that no other test has."""
    s3_servers += [] if s3_servers else [S3Server()]
    [server] = s3_servers
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.out, server.relay.mode, server.relay.requests = server.new_folder(), "open", 0
    return server


@pytest.fixture(autouse=True)
def no_leaks(scratch, fork_servers, s3_servers):
    def leaks():
        found = []
        for process in {*processes_of(scratch), *psutil.Process().children(recursive=True)}:
            with contextlib.suppress(psutil.Error):
                our_reaper = process.ppid() == os.getpid() and "reaper.py" in " ".join(process.cmdline())
                is_server = any(process.pid == server.process.pid for server in (*fork_servers, *s3_servers))
                if not our_reaper and not is_server and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    yield
    try:
        wait_for(lambda: not leaks() and not boxes_in(scratch), seconds=15)
    except AssertionError:
        left = [process.cmdline() for process in leaks()], boxes_in(scratch)
        for process in leaks():
            process.kill()
        for box in boxes_in(scratch):
            shutil.rmtree(box)
        pytest.fail(f"leaked processes and boxes: {left}")


@pytest.fixture
def model():
    with contextlib.closing(Model()) as model:
        yield model


@pytest.fixture
def inference():
    """Starts InferenceServers."""
    with contextlib.ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(InferenceServer(*args, **options))


@pytest.fixture
def preset_seat():
    """Gives the seat of a preset's real program."""

    def seat(name, harness=None, **more):
        if name not in os.environ.get("AGENTS", "").split():
            pytest.skip(f"{name} is not in AGENTS")
        assert [interface for _, interface in socket.if_nameindex()] == ["lo"], "run these by make test-agents"
        preset = default_preset(name)
        require(preset.installation if preset.packages else preset.own_copy, f"{name} to be installed")
        harness = {"id": name, "command": None, "metadata": None, **(harness or {})}
        return merge({"harness": harness, "timeout": {"setup": 300, "rollout": 180}}, more)

    return seat


@pytest.fixture
async def open_route(model, monkeypatch):
    """Gives a route to the model, and the gateway's origin."""
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    async with Gateway() as gateway:

        async def open_route(retries=4, **seat):
            agent = AgentConfig(
                **{"model": "seat-model", "client": {"base_url": model.url, "api_key_var": "MY_KEY"}} | seat
            )
            events, config = EventBuffer(Redactor(), lambda: None), GatewayConfig(retries=retries)
            return await gateway.open_route(agent, config, events, "rollout-id"), await gateway.loopback()

        open_route.gateway = gateway
        yield open_route


@pytest.fixture(scope="session")
def image(scratch):
    """An image for podman that has busybox and a user, and nothing else: no C library, Python or Node."""
    with base_image() as name:
        yield name


@pytest.fixture(scope="session")
def own_engines():
    """Gives the engine of a name, started when a test first needs it."""
    with contextlib.ExitStack() as started:
        yield functools.cache(lambda name: started.enter_context(OwnEngine(name)))


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in ("podman", "docker")])
def engine(request, own_engines, monkeypatch):
    """An engine of the tests' own, which this process and its children use. `engine.runtime` is a runtime's config."""

    def forget_engines():
        find_engine.cache_clear()
        images_of.cache_clear()

    engine = own_engines(request.param)
    for name, value in engine.env.items():
        monkeypatch.setenv(name, value)
    forget_engines()
    yield engine
    forget_engines()
    try:
        wait_for(lambda: not engine.leftovers(), seconds=15)
    except AssertionError:
        left = engine.leftovers()
        for kind in (["rm", "--force"], ["network", "rm"], ["volume", "rm"]):
            for name in left:
                engine.run(*kind, name)
        pytest.fail(f"left on {engine.name}: {left}")


@pytest.fixture(scope="session", params=[pytest.param(name, marks=pytest.mark.slow) for name in clouds.NAMES])
def own_cloud(request):
    with clouds.new_cloud(request.param) as cloud:
        yield cloud


@pytest.fixture
def cloud(own_cloud, monkeypatch):
    """A provider of remote boxes, which this process and its children use. `cloud.runtime` is a runtime's config."""
    (cloud := own_cloud).check()
    monkeypatch.setenv("ROLLSTREAM_CACHE", str(cache_folder()))
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)
    yield cloud
    try:
        wait_for(lambda: not cloud.boxes(), f"every box at {cloud.name} to be removed", seconds=15)
    finally:
        cloud.reset()


@pytest.fixture(params=["bwrap", pytest.param("podman", marks=pytest.mark.slow)])
def isolated(request):
    """The config of a runtime whose boxes have a root of their own."""
    program(request.param)
    return {"type": request.param} | ({"image": request.getfixturevalue("image")} if request.param == "podman" else {})


@pytest.fixture
def stock_url(project):
    """The example's MCP server, over HTTP."""
    port = free_port()
    project.start(STOCK_SERVER, port, program=sys.executable)
    wait_for(lambda: accepts(port), "the MCP server")
    return f"http://127.0.0.1:{port}/mcp"


@pytest.fixture
def engine_first(request):
    """A project copies the environment, so an engine, a cloud or a store must have set its variables by then."""
    for name in {"engine", "cloud", "s3"} & set(request.fixturenames):
        request.getfixturevalue(name)


@pytest.fixture
def project(tmp_path, fork_server, engine_first):
    with contextlib.closing(Project(tmp_path, fork_server)) as project:
        yield project


@pytest.fixture
def start_redis():
    with contextlib.ExitStack() as servers:
        yield lambda *options, name="redis-server", **more: servers.enter_context(
            contextlib.closing(RedisServer(program(name), *options, **more))
        )


@pytest.fixture
def fleet(tmp_path, start_redis, fork_server, engine_first):
    with contextlib.closing(Fleet(tmp_path, start_redis(*DURABLE), fork_server)) as fleet:
        yield fleet
        for command in fleet.commands:
            assert "Traceback" not in command.output or getattr(command, "may_crash", False), command.output


@pytest.fixture
def short_leases(fleet):
    """For tests that wait for a lease to run out."""
    fleet.lease = 3


@pytest.fixture
def service(monkeypatch):
    with Service() as service:
        monkeypatch.setenv("SERVICE_KEY", service.provider.key)
        yield service


@pytest.fixture
async def workers(start_redis, project, service, monkeypatch):
    monkeypatch.setenv("REDIS_URL", url := start_redis().url)
    async with Store.from_url(url) as store, Workers(store, project, service).running() as workers:
        yield workers
