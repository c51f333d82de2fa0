"""Reaching Redis, and going on when it is away."""

import contextlib
import subprocess
import time

import pytest

from ..support.project import Fleet
from ..support.redis_server import DURABLE, free_port
from ..support.world import program, wait_for

OK = "say('ok')"
PASSWORD = "hush-hush/@"
ENCODED = "hush-hush%2F%40"


@pytest.mark.usefixtures("short_leases")
@pytest.mark.parametrize(("outage", "seconds"), [("stall", 15), ("restart", 5)])
@pytest.mark.slow
def test_an_outage_longer_than_the_lease_as_the_agent_finishes_costs_no_second_launch(fleet, outage, seconds):
    fleet.config([fleet.gated()])
    workers = fleet.workers("session", "session", "scorer", "sink")
    waiting = fleet.start("submit", "run.toml", "--wait")
    wait_for(lambda: fleet.launches and all("is serving" in worker.output for worker in workers))
    fleet.redis.freeze() if outage == "stall" else fleet.redis.kill()
    fleet.open_gate()
    time.sleep(seconds)  # The outage itself.
    fleet.redis.thaw() if outage == "stall" else fleet.redis.start()
    assert waiting.finish() == 0
    assert (fleet.launches, len(fleet.redis.entries("run", "traces")), fleet.traces()["0-0"]["reward"]) == (1, 1, 1)
    assert [event["seq"] for event in fleet.events()] == list("123456")
    assert all("Waiting for it" in worker.output and worker.poll() is None for worker in workers)


def test_a_worker_waits_for_a_redis_that_is_not_up_and_can_be_stopped_meanwhile(fleet):
    fleet.redis.kill()
    assert "Cannot reach Redis" in fleet.run("status", code=2).stderr
    patient, stopped = fleet.workers("sink", "session")
    stopped.wait_to_say("Waiting for it")
    stopped.terminate()
    assert stopped.finish() == 0
    fleet.redis.start()
    patient.wait_to_say("is serving")


@pytest.mark.slow
def test_a_full_redis_starts_nothing_new_and_still_delivers_finished_work(fleet):
    fleet.config([fleet.gated()] * 3)
    session = fleet.worker("session", "--concurrency", 1)
    fleet.workers("scorer", "sink")
    fleet.run("submit", "run.toml")
    wait_for(lambda: fleet.launches)
    fleet.redis.client.config_set("maxmemory", 1)
    fleet.open_gate()
    session.wait_to_say("is full; raise its maxmemory")
    wait_for(fleet.traces)
    fleet.config([OK], name="second")
    producer = fleet.start("submit", "second.toml", "--wait")
    producer.wait_to_say("is full")
    assert (fleet.launches, fleet.status()["scored"]) == (1, 1)
    fleet.redis.client.config_set("maxmemory", 0)
    assert (len(fleet.finished()), fleet.launches, producer.finish()) == (3, 3, 0)


@pytest.mark.slow
def test_a_task_set_larger_than_redis_goes_through_as_room_frees(fleet):
    fleet.redis.client.config_set("maxmemory", "40mb")
    row = {"prompt": OK, "answer": "ok", "ballast": "x" * 10**6}
    fleet.config([row] * 45, limits={"lag_bytes": 2**21, "tail_bytes": 1000})
    producer = fleet.start("submit", "run.toml", "--wait")
    producer.wait_to_say("is full")
    fleet.worker("session", "--concurrency", 2)
    fleet.workers("scorer", "sink")
    assert producer.finish() == 0


@pytest.mark.slow
def test_tls_with_a_password_that_is_never_printed(project, start_redis):
    key, certificate, port = project.path / "key.pem", project.path / "cert.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ["--bind", "127.0.0.1", "--tls-port", str(port), "--tls-auth-clients", "no"]
    server = start_redis(*tls, "--tls-cert-file", certificate, "--tls-key-file", key, password=PASSWORD)
    url = f"rediss://:{ENCODED}@127.0.0.1:{port}/1"
    project.config(["say('ok'); meta(dict(os.environ))"])
    sink = project.start("worker", "sink", "--redis", f"{url}?ssl_ca_certs={certificate}")
    outputs = {
        "1 scored": project.run("run", "run.toml", "--redis", f"{url}?ssl_ca_certs={certificate}&protocol=3"),
        "No runs": project.run("status", "--redis", f"{server.url}?password={ENCODED}"),
        "has no run": project.run("tail", "x", "--redis", f"unix://:{ENCODED}@{server.socket}", code=2),
        "certificate verify failed": project.run("status", "--redis", url, code=2),
        "check the URL's user and password": project.run(
            "worker", "scorer", "--redis", f"{server.url}?password=hush-no", code=2
        ),
        "percent-encode the password": project.run(
            "status", "--redis", f"redis://:{PASSWORD}@127.0.0.1:{port}", code=2
        ),
    }
    for expected, result in outputs.items():
        assert expected in result.output
        assert "hush" not in result.output
    sink.wait_to_say(f"is serving rediss://127.0.0.1:{port}/1")
    assert "hush" not in sink.output + str(project.traces())


def test_cluster_is_refused_by_name_and_eviction_draws_a_warning(project, start_redis):
    cluster = start_redis("--cluster-enabled", "yes", "--bind", "127.0.0.1", "--cluster-port", str(free_port()))
    for command in (["submit", "demo"], ["worker", "sink"]):
        assert "is a Redis Cluster" in project.run(*command, "--redis", cluster.url, code=2).stderr
    evicting = start_redis("--maxmemory-policy", "allkeys-lru")
    assert "allkeys-lru); set it to noeviction" in project.run("submit", "demo", "--redis", evicting.url).stderr


def test_a_user_who_may_not_run_info_is_warned_and_the_run_completes(project, start_redis):
    server = start_redis("--user", "default", "on", "nopass", "~*", "&*", "+@all", "-@dangerous")
    result = project.run("run", "demo", "--redis", server.url, "--taskset.limit", "1")
    assert "does not let this user run INFO" in result.stderr
    assert "2 scored, 0 errors" in result.stdout


@pytest.mark.slow
def test_a_fleet_on_valkey_outlives_a_restart(tmp_path, start_redis):
    with contextlib.closing(Fleet(tmp_path, start_redis(*DURABLE, name="valkey-server"))) as fleet:
        fleet.config([OK, fleet.gated()])
        fleet.workers()
        fleet.run("submit", "run.toml")
        wait_for(lambda: fleet.launches and fleet.count("scored"))
        fleet.redis.kill()
        fleet.open_gate()
        fleet.redis.start()
        assert ([trace["reward"] for trace in fleet.finished().values()], fleet.launches) == ([1, 1], 1)
