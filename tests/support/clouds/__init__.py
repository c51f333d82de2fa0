"""Stand-ins for Prime and Modal, and a real Kubernetes cluster. The makers' own SDKs talk to them."""

from importlib import import_module

NAMES = ("prime", "modal", "kubernetes")


def new_cloud(name):
    return getattr(import_module(f"{__name__}.{name}"), name.title())()
