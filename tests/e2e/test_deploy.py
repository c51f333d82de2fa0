"""The files of `deploy/`, on a real engine and a real API server."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
import yaml

from rollstream.cli.main import cli
from rollstream.workers.runtimes.remote.pods import POLICIES

from ..support.clouds import only
from ..support.images import base_archive
from ..support.world import ROOT, program, wait_for

MANIFESTS = [
    it for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml")) for it in yaml.safe_load_all(path.read_text())
]
BASE_IMAGE = "localhost/rollstream-test-python"


def test_each_pod_runs_a_real_command_and_drains_within_its_grace_period():
    pods = [it["spec"]["template"]["spec"] for it in MANIFESTS if it["kind"] in ("Deployment", "StatefulSet")]
    stages = []
    for pod, args in ((one, it["args"]) for one in pods for it in one["containers"] if it["image"] == "rollstream"):
        command, *rest = args[1:] if args[0] == "worker" else args
        options = (
            (cli.commands["worker"] if args[0] == "worker" else cli).commands[command].make_context("-", rest).params
        )
        assert options.get("drain", 0) + 10 < pod["terminationGracePeriodSeconds"]
        stages.append(command)
    assert stages == ["session", "scorer", "sink", "dashboard"]
    assert (
        POLICIES.items()
        <= {it["metadata"]["name"]: it["spec"] for it in MANIFESTS if it["kind"] == "NetworkPolicy"}.items()
    )


@only("kubernetes")
def test_the_api_server_accepts_the_manifests_and_a_worker_may_do_no_more_than_it_needs(cloud):
    """The cluster applied them when it started, with warnings as errors, such as those of the pod security levels."""
    assert len(re.findall(r"(?m) created$", cloud.applied)) == len(MANIFESTS) - 1
    as_a_worker = ["auth", "can-i", "--as=system:serviceaccount:rollstream:session"]
    assert cloud.kubectl(*as_a_worker, "create", "pods") == "yes\n"
    for action in ("get secrets", "create pods --namespace=rollstream", "delete networkpolicies", "list nodes"):
        with pytest.raises(AssertionError):
            cloud.kubectl(*as_a_worker, *action.split())


def python_image(wheels):
    """Busybox, this Python with pip, Redis, and wheels in place of an index."""
    library, prefix = Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix)
    python = Path(sys.executable).resolve()
    archive = io.BytesIO(base_archive(**{name: program(name) for name in ("redis-server", "redis-cli")}))
    linked = subprocess.run(["ldd", python, *library.glob("lib-dynload/*.so")], capture_output=True, text=True).stdout
    unused = {"test", "site-packages", "idlelib", "tkinter"}

    def used(member):
        name = Path(member.name).name
        return None if name in unused or name.startswith(("config-", "EXTERNALLY")) or ".opt-" in name else member

    with tarfile.open(fileobj=archive, mode="a", dereference=True) as tar:
        # Wheels may count on these libraries.
        wanted = [
            it
            for name in ("gcc_s", "stdc++", "rt", "dl", "pthread", "util")
            for it in Path("/lib").glob(f"*/lib{name}.so.?")
        ]
        for path in {*re.findall(r"(/\S+) \(", linked), *map(str, wanted)} - {f"/{it}" for it in tar.getnames()}:
            tar.add(path)
        tar.add(python, prefix / "bin/python3")
        tar.add(library, filter=used)
        tar.add(Path(pytest.__file__).parents[1] / "pip", library / "site-packages/pip")
        tar.add(wheels, "wheels")
        tar.add(wheels, "usr/local", recursive=False)
    return archive.getvalue(), [
        f"PATH={prefix}/bin:/bin",
        "PIP_NO_INDEX=1",
        "PIP_FIND_LINKS=/wheels",
    ]


@pytest.mark.parametrize("engine", [pytest.param("docker", marks=pytest.mark.slow)], indirect=True)
def test_the_compose_file_runs_the_demo_and_keeps_a_run_through_a_restart(engine, project):
    source = project.path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".venv*", ".git", "tests", "runs", "build"))
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest=wheels", "-c", ROOT / "constraints.txt"]
    subprocess.run([*download, source, "setuptools"], cwd=project.path, check=True, capture_output=True)
    archive, variables = python_image(project.path / "wheels")
    engine("import", *(f"--change=ENV {it}" for it in variables), "-", BASE_IMAGE, input=archive)
    env = dict.fromkeys(("PYTHON_IMAGE", "NODE_IMAGE", "REDIS_IMAGE"), BASE_IMAGE) | engine.env
    env |= {"EXTRAS": "", "DOCKER_BUILDKIT": "0", "PWD": str(project.path), "HOME": str(project.path)}

    def compose(*args):
        argv = [engine.compose, "--file", source / "deploy/compose.yaml", *args]
        done = subprocess.run(argv, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:] + compose("logs", "--tail=20")
        return done.stdout

    def page():
        fetch = [*engine.enter, program("busybox"), "wget", "-Y", "off", "-qO-", "http://127.0.0.1:8700/"]
        return subprocess.run(fetch, capture_output=True, text=True, check=False).stdout

    client = ["run", "--rm", f"--user={os.getuid()}", "client"]
    try:
        compose("up", "--wait")
        assert "20 scored, 0 errors" in compose(*client, "submit", "demo", "--wait")
        wait_for(lambda: "demo" in page(), "the dashboard")
        compose("down")
        compose("up", "--wait", "redis")
        assert json.loads(compose(*client, "status", "demo", "--json"))["scored"] == 20
        assert "20 scored" in compose(*client, "report", "/data/runs/demo")
    finally:
        compose("down", "--volumes", "--timeout", "1")
