"""Reading a task's compose file, and finding what it asks of the host."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import UsageError
from rollstream.configs.runtime import ContainerConfig
from rollstream.pipeline.tasks import packing
from rollstream.pipeline.tasks.compose import rules
from rollstream.pipeline.tasks.compose.document import Document
from rollstream.workers.failures import Unsupported
from rollstream.workers.runtimes.base import BoxPlan, Compose
from rollstream.workers.runtimes.compose.project import Project
from rollstream.workers.runtimes.limits.chosen import Limits

from ..support.harbor import plan, task


def tree(text, **files):
    return {name: packing.text_entry(it) for name, it in {"docker-compose.yaml": text, **files}.items()}


def read(text, variables=None, **files):
    return Document(tree(text, **files), "/set/task/environment", variables or {})


def with_main(keys):
    return f"services: {{ main: {{ {keys} }} }}"


ASKED = {
    "files": [
        *map(with_main, ("volumes: ['/:/host']", "volumes: ['../tests:/t:ro']", "volumes: ['~/.ssh:/keys']")),
        with_main("volumes: [{ type: bind, source: '${CONTEXT_DIR}/../..', target: /t }]"),
        with_main("volumes: ['${UNSET:-/var/run/docker.sock}:/socket']"),
        with_main("volumes: ['.:/all', './inner:/inner']"),
        with_main("volumes_from: ['container:other']"),
        "volumes: { root: { driver_opts: { type: none, o: bind, device: / } } }",
        "volumes: { theirs: { external: true } }",
        "secrets: { key: { file: /etc/shadow } }",
    ],
    "network": [
        *map(with_main, ("network_mode: host", "network_mode: 'container:other'", "ports: [22:22]")),
        with_main("extra_hosts: ['up:host-gateway']"),
        "networks: { default: { external: true, name: host } }",
        "networks: { default: { driver: macvlan } }",
    ],
    "privileges": [
        *map(with_main, ("privileged: true", "cap_add: [SYS_ADMIN]", "devices: [/dev/sda]", "ipc: host")),
        *map(with_main, ("security_opt: [seccomp=unconfined]", "userns_mode: host")),
        "x-more: &more { privileged: true }\nservices: { main: { <<: *more } }",
        "services: { db: { image: a, pid: host } }",
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in ASKED.items() for text in texts])
def test_what_is_asked_of_the_host_is_refused_unless_that_kind_is_allowed(kind, text):
    [refusal] = rules.refusals(read(text), ASKED.keys() - {kind})
    assert f"add {kind!r} to taskset.allow_host" in refusal
    assert rules.refusals(read(text), [kind]) == []


@pytest.mark.parametrize(
    "text",
    [
        *map(with_main, ("build: ..", "build: https://a.test/b.git", "build: { dockerfile: /etc/passwd }")),
        *map(with_main, ("build: { ssh: [default] }", "env_file: ../../.env", "extends: { file: a, service: b }")),
        *map(with_main, ("use_api_socket: true", "pid: host", "deploy: { replicas: 2 }", "provider: { type: sh }")),
        "include: [/etc/compose.yaml]",
        "secrets: { key: { environment: HOME } }",
    ],
)
def test_what_is_not_known_to_be_harmless_is_refused_whatever_is_allowed(text):
    [refusal] = rules.refusals(read(text), ASKED)
    assert refusal.endswith("is not supported")


def test_the_worker_checks_again_with_its_own_variables():
    files = tree(with_main("volumes: ['${DATA}:/data']"))
    asked = BoxPlan(build=files, compose=Compose("/set/task/environment", {"DATA": "/etc"}, ()))
    with pytest.raises(Unsupported, match="asks for the host's files"):
        Project(None, "name", asked, ContainerConfig(), Limits())


def test_values_come_from_the_task_its_env_files_and_nothing_else(monkeypatch):
    monkeypatch.setenv("SECRET", "the worker's")
    keys = "env_file: [more.env], environment: { SECRET: , OWN: , A: no, B: 22:22, C: true, D: '${DOT}${SECRET}' }"
    files = {".env": "\ufeffDOT=dot # why\r\nOWN=loses\r\n", "more.env": "export E='$OWN'\nF=\"$OWN\\n\"\nA=loses"}
    document = read(with_main(keys), {"OWN": "own"}, **files)
    wanted = {"OWN": "own", "A": "no", "B": "22:22", "C": "true", "D": "dot", "E": "$OWN", "F": "own\n"}
    assert (document.services["main"]["environment"], document.variables.unset) == (wanted, ["SECRET"])


def test_a_set_says_which_variables_and_files_are_not_read(project):
    docker = {"type": "docker", "image": "any"}
    task(project, "one", **{"environment/docker-compose.yaml": with_main("hostname: '${NAME}'")})
    task(project, "two", **{"environment/compose.yaml": ""})
    unset, unread = plan(project, runtime=docker).warnings
    assert (unset[:30], unread[:36]) == ("docker-compose.yaml reads NAME", "environment/compose.yaml is not read")
    task(project, "one", **{"environment/docker-compose.yaml": with_main("hostname: '${NAME:?needed}'")})
    with pytest.raises(UsageError, match="reads NAME from the worker"):
        plan(project, runtime=docker)


def test_a_file_that_aliases_make_endless_is_refused():
    levels = "".join(f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    for text in (f"x-0: &a0 [1]\n{levels}", "services: &self { main: *self }"):
        with pytest.raises(ValueError, match="over 100,000 values"):
            read(text)


KEYS = st.sampled_from(["volumes", "build", "deploy", "environment", "env_file", "type", "source", "target", "context"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text("a$:{}-/.~= '", max_size=6) | st.just("bind"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_any_file_is_read_or_refused_with_a_message(main, volumes):
    with contextlib.suppress(ValueError):
        assert isinstance(rules.refusals(read(json.dumps({"services": {"main": main}, "volumes": volumes})), ()), list)
