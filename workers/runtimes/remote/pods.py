"""The Kubernetes objects of a box: its pod, and the network policies that select it."""

import math
from typing import Any

from ....configs.runtime import KubernetesConfig
from ..kit.contents import MOUNT
from .provider import BoxSpec
from .scripts import MAIN

CONTAINER = "box"
OWNER, NETWORK, RUN = "rollstream/owner", "rollstream/network", "rollstream/run"
DEFAULT_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
"""A pod that asks for nothing would be put on any node, however full."""
POLICIES = {
    "rollstream-boxes-no-ingress": {
        "podSelector": {"matchExpressions": [{"key": OWNER, "operator": "Exists"}]},
        "policyTypes": ["Ingress"],
    },
    "rollstream-boxes-no-egress": {"podSelector": {"matchLabels": {NETWORK: "none"}}, "policyTypes": ["Egress"]},
}


def network_label(connected: bool) -> dict[str, str]:
    return {NETWORK: "public" if connected else "none"}


def pod_of(spec: BoxSpec) -> dict[str, Any]:
    config = spec.config
    assert isinstance(config, KubernetesConfig)
    kit = {"persistentVolumeClaim": {"claimName": config.kit_claim}} if spec.kit else {"emptyDir": {}}
    kit_mount = {"subPath": spec.kit, "readOnly": not spec.fills_kit} if spec.kit else {}
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": _size(spec.limits.shared_memory or 1)}}
    common = {"image": spec.image, "resources": _resources(spec)}
    container = common | {
        "name": CONTAINER,
        # Kubernetes would read "$(" as one of its own variables.
        "command": [word.replace("$", "$$") for word in MAIN],
        # The supervisor runs as root, so that it can start programs as any user.
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "kit", "mountPath": MOUNT} | kit_mount, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    container = _merged(container, config.container or {})
    # The API does not say which user an image names, so a container that runs as that user reports it.
    report_user = ["/bin/sh", "-c", "id -u > /dev/termination-log; :"]
    security = {key: value for key, value in container["securityContext"].items() if key != "runAsUser"}
    own_user = {"name": "user", "command": report_user, "securityContext": security}
    own_user |= {key: container[key] for key in ("image", "imagePullPolicy", "resources") if key in container}
    selector = {"kubernetes.io/os": "linux", "kubernetes.io/arch": config.arch or "amd64"}
    pod = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": spec.lifetime,
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "nodeSelector": selector | ({"nvidia.com/gpu.product": spec.gpu_type} if spec.gpu_type else {}),
        "initContainers": [own_user] if container["securityContext"]["runAsUser"] == 0 else [],
        "containers": [container],
        "volumes": [{"name": "kit"} | kit, {"name": "shm"} | shared_memory],
    }
    labels = {OWNER: spec.owner} | network_label(spec.network)
    # A run's name may be too long for a label.
    metadata = {"name": spec.name, "labels": labels, "annotations": {RUN: spec.run}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": _merged(pod, config.pod or {})}


def _size(gibibytes: float) -> str:
    return f"{math.ceil(gibibytes * 1024)}Mi"


def _resources(spec: BoxSpec) -> dict[str, Any]:
    limits = spec.limits
    asked = {
        "cpu": limits.cpu and f"{math.ceil(limits.cpu * 1000)}m",
        "memory": limits.memory and _size(limits.memory),
        "ephemeral-storage": limits.disk and _size(limits.disk),
        "nvidia.com/gpu": spec.gpus and str(spec.gpus),
    }
    asked = {name: amount for name, amount in asked.items() if amount}
    return {"requests": DEFAULT_REQUESTS | asked, "limits": asked}


def _merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged, and lists joined."""
    merged = dict(ours)
    for key, value in theirs.items():
        if isinstance(value, dict) and isinstance(ours.get(key), dict):
            value = _merged(ours[key], value)
        elif isinstance(value, list) and isinstance(ours.get(key), list):
            value = ours[key] + value
        merged[key] = value
    return merged
