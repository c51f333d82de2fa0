"""Pods in a Kubernetes cluster."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes_asyncio import client
from kubernetes_asyncio import config as kubeconfig
from kubernetes_asyncio.stream import WsApiClient

from ....configs.runtime import KubernetesConfig, RemoteConfig
from ....schemas.encoding import decode, dig
from ....schemas.tree import Tree
from ...failures import BoxDenied, BoxError, Failure, NotInstalled, Unsupported
from ..supervisor_client import SupervisorClient
from . import pods
from .provider import CAPACITY_SECONDS, BoxSpec, Gone, Listed, NoCapacity, Provider, Stream
from .quota import WARN_EVERY_SECONDS

log = logging.getLogger(__name__)

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
RELOAD_SECONDS = 300
"""The SDK does not renew a token that a kubeconfig's command gave it, so the file is read again this often."""
REQUEST_SECONDS = 60
POLICY_SECONDS = 10
PROBE_SECONDS = 0.5
_STDIN, _STDOUT, _STATUS = b"\0", b"\1", b"\3"
_WILL_NOT_START = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError", "CreateContainerError")
_PERMISSIONS = "deploy/kubernetes/boxes.yaml has the permissions that a worker needs."
_RAW: dict[str, Any] = {"_preload_content": False}
_STRICT = _RAW | {"field_validation": "Strict"}
"""A field that the server does not know, as from `runtime.pod`, is then refused."""


class _Stream:
    """The first byte of each message says what it carries."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def read(self) -> bytes:
        async for message in self._socket:
            if message.type != aiohttp.WSMsgType.BINARY:
                break
            if message.data[1:] and message.data[:1] in (_STDOUT, _STATUS):
                return message.data[1:] if message.data[:1] == _STDOUT else b""
        raise ConnectionResetError("the stream to the pod ended")

    async def write(self, data: bytes) -> None:
        await self._socket.send_bytes(_STDIN + data)

    async def close(self) -> None:
        await asyncio.wait_for(self._socket.close(), 1)


def _kubeconfig() -> str | None:
    paths = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    return paths if any(Path(path).is_file() for path in paths.split(os.pathsep)) else None


async def _json(request: Awaitable[Any]) -> Any:
    """Read an answer as plain JSON, which costs far less than the SDK's models."""
    async with asyncio.timeout(REQUEST_SECONDS):
        answer = await request
        body = await answer.read()
    if answer.status >= 300:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            body = decode(body)["message"].encode()
        raise client.ApiException(answer.status, body.decode(errors="replace")[:2000])
    return decode(body)


class Kubernetes(Provider):
    obstacles = {"processes": "Kubernetes sets it for a whole node, as the kubelet's podPidsLimit; set that"}
    creates_per_second = 10
    shows_control_group = True
    _next_warning = 0.0
    config: KubernetesConfig  # pyright: ignore[reportIncompatibleVariableOverride]

    def check_key(self) -> None:
        if not _kubeconfig() and (self.config.context or not OWN_NAMESPACE.exists()):
            raise NotInstalled("the kubernetes runtime needs a cluster; set KUBECONFIG, or run the worker in a pod")

    async def open(self) -> Sequence[object]:
        self._settings, self._has_policies = client.Configuration(), False
        # Each box holds a connection open.
        self._settings.connection_pool_maxsize = 0
        default_namespace = await self._load()
        self._namespace = (
            self.config.namespace or os.environ.get("ROLLSTREAM_KUBERNETES_NAMESPACE") or default_namespace
        )
        self._rest, self._sockets = client.ApiClient(self._settings), WsApiClient(self._settings)
        return self._settings.host, self._namespace

    async def _load(self) -> str:
        """Read the credentials, and return the namespace that goes with them."""
        self._loaded_at = time.monotonic()
        if not (paths := _kubeconfig()):
            kubeconfig.load_incluster_config(client_configuration=self._settings)
            return OWN_NAMESPACE.read_text().strip()
        loader = await kubeconfig.load_kube_config(paths, self.config.context, self._settings, persist_config=False)
        chosen: Any = loader.current_context
        return chosen["context"].get("namespace", "default")

    async def _pods(self, transport: client.ApiClient | None = None) -> Any:
        if time.monotonic() > self._loaded_at + RELOAD_SECONDS:
            await self._load()
        return client.CoreV1Api(transport or self._rest)

    async def close(self) -> None:
        await self._rest.close()
        await self._sockets.close()

    def explain(self, error: Exception) -> Failure:
        if isinstance(error, kubeconfig.ConfigException):
            return NotInstalled(f"{error}; correct the kubeconfig, or runtime.context")
        if isinstance(error, aiohttp.WSServerHandshakeError):
            text = f"HTTP {error.status} for the stream to the pod"
            return BoxDenied(f"{text}. {_PERMISSIONS}") if error.status in (401, 403) else BoxError(text)
        if not isinstance(error, client.ApiException):
            return BoxError(str(error) or repr(error))
        status, text = error.status, f"HTTP {error.status}: {error.reason}"
        if status == 429 or (
            status in (403, 409) and re.search(r"exceeded quota|resourcequotas|unknown for quota", text)
        ):
            return NoCapacity(text)
        if status in (401, 403):
            return BoxDenied(f"{text}. {_PERMISSIONS}")
        return Unsupported(text) if status in (400, 404, 422) else BoxError(text)

    async def image(self, name: str, build: Tree | None, config: RemoteConfig) -> str:
        if build:
            raise Unsupported("Kubernetes builds no Dockerfile; push the image, and give its name")
        return name

    def can_share_kits(self) -> bool:
        return bool(self.config.kit_claim)

    async def find_kit(self, digest: str) -> bool:
        """Only a pod can look into the claim."""
        return False

    async def create(self, spec: BoxSpec) -> str:
        if not self._has_policies:
            await self._add_policies()
        await _json((await self._pods()).create_namespaced_pod(self._namespace, pods.pod_of(spec), **_STRICT))
        return spec.name

    async def _add_policies(self) -> None:
        api: Any = client.NetworkingV1Api(self._rest)
        for name, policy in pods.POLICIES.items():
            with _unless(404):
                await _json(api.read_namespaced_network_policy(name, self._namespace, **_RAW))
                continue
            with _unless(409):
                body = {"metadata": {"name": name}, "spec": policy}
                await _json(api.create_namespaced_network_policy(self._namespace, body, **_STRICT))
        self._has_policies = True

    async def _read(self, box: str) -> Any:
        with _unless(404):
            return await _json((await self._pods()).read_namespaced_pod(box, self._namespace, **_RAW))

    async def wait_until_running(self, box: str, spec: BoxSpec) -> str | None:
        began = placed = time.monotonic()
        while True:
            await asyncio.sleep(min(0.2 + (time.monotonic() - began) / 20, 5))
            try:
                pod = await self._read(box)
            except (aiohttp.ClientError, TimeoutError):
                if time.monotonic() > placed + spec.start_seconds:
                    raise
                continue
            if gone := _why_ended(pod):
                raise BoxError(f"the pod {box} did not start: {gone.reason}")
            status = pod["status"]
            states = [
                it["state"] for it in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
            ]
            if status["phase"] == "Running":
                return (dig(states[0], "terminated", "message") or "").strip() or None
            for waiting in filter(None, (state.get("waiting") for state in states)):
                if waiting.get("reason") in (*_WILL_NOT_START, "ImagePullBackOff"):
                    raise BoxError(f"the pod {box} did not start: {waiting['reason']}: {waiting.get('message')}")
            if not pod["spec"].get("nodeName"):
                placed = time.monotonic()
                said = "; ".join(it.get("message", "") for it in status.get("conditions", ()))
                if placed > began + CAPACITY_SECONDS:
                    raise BoxDenied(f"No node has taken the pod {box} for an hour: {said}")
                if said and placed >= self._next_warning:
                    self._next_warning = placed + WARN_EVERY_SECONDS
                    log.warning("Rollouts wait for room at kubernetes: %s", said)
            elif time.monotonic() > placed + spec.start_seconds:
                raise BoxError(f"the pod {box} did not start in {spec.start_seconds:g} s; see `kubectl get events`")

    async def run(self, box: str, argv: Sequence[str]) -> Stream:
        api, streams = await self._pods(self._sockets), {"stdin": True, "stdout": True, "stderr": False, "tty": False}
        opening = await api.connect_get_namespaced_pod_exec(
            box, self._namespace, container=pods.CONTAINER, command=list(argv), **streams, **_RAW
        )
        return _Stream(await opening)

    async def set_network(self, box: str, connected: bool) -> None:
        change = {"metadata": {"labels": pods.network_label(connected)}}
        await _json((await self._pods()).patch_namespaced_pod(box, self._namespace, change, **_RAW))

    async def confirm_network(self, supervisor: SupervisorClient, env: Mapping[str, str], connected: bool) -> None:
        """A policy takes time to apply, and a cluster's network plugin may ignore it. So the box tries to connect.

        It counts as cut off once either the cluster's DNS or its API is out of reach, because some plugins let a pod
        reach whatever runs on its own node.
        """
        resolver = await supervisor.call("read", "/etc/resolv.conf", 2**16)
        servers = re.findall(r"nameserver\s+(?!127\.|::1\s)(\S+)", resolver.decode(errors="replace"))
        addresses = [(host, 53) for host in servers[:1]]
        if api := env.get("KUBERNETES_SERVICE_HOST"):
            addresses.append((api, int(env.get("KUBERNETES_SERVICE_PORT", 443))))
        deadline = time.monotonic() + POLICY_SECONDS
        while bool(await supervisor.call("connects", addresses, PROBE_SECONDS)) != connected:
            if time.monotonic() < deadline:
                await asyncio.sleep(0.2)
            elif connected:
                return  # A policy of the cluster's own may keep a box from those addresses.
            else:
                raise Unsupported(
                    "the box must have no network, and this cluster does not enforce NetworkPolicy; install a network "
                    "plugin that does, or set runtime.network = true"
                )

    async def why_gone(self, box: str) -> Gone | None:
        return _why_ended(await self._read(box))

    async def remove(self, box: str) -> None:
        with _unless(404):
            await _json((await self._pods()).delete_namespaced_pod(box, self._namespace, **_RAW))

    async def list(self, owner: str | None) -> Sequence[Listed]:
        selector = f"{pods.OWNER}={owner}" if owner else pods.OWNER
        found = await _json((await self._pods()).list_namespaced_pod(self._namespace, label_selector=selector, **_RAW))
        return [
            Listed(it["name"], it["name"], dig(it, "annotations", pods.RUN) or "", it["labels"][pods.OWNER])
            for it in (pod["metadata"] for pod in found["items"])
        ]


@contextlib.contextmanager
def _unless(status: int) -> Iterator[None]:
    """Leave the block quietly if the server answers with that status."""
    try:
        yield
    except client.ApiException as error:
        if error.status != status:
            raise


def _why_ended(pod: Any) -> Gone | None:
    if not pod or pod["metadata"].get("deletionTimestamp"):
        return Gone("its pod was deleted")
    status = pod["status"]
    ended = [dig(it, "state", "terminated") for it in status.get("containerStatuses", ())]
    if status["phase"] not in ("Succeeded", "Failed") and not any(ended):
        return None
    ended += [dig(it, "state", "terminated") for it in status.get("initContainerStatuses", ()) if not any(ended)]
    words = [it.get(key) for it in (status, *filter(None, ended)) for key in ("reason", "message")]
    reason = ", ".join(filter(None, words)) or status["phase"]
    is_disk = "Evicted" in reason and re.search("exceeds the total limit|exceeded its local ephemeral", reason)
    return Gone(reason, "memory" if "OOMKilled" in reason else "disk" if is_disk else None)
