"""Stand-ins for Prime and Modal, and a real Kubernetes cluster. The makers' own SDKs talk to them."""

from importlib import import_module

import pytest

NAMES = ("prime", "modal", "kubernetes")


def new_cloud(name):
    return getattr(import_module(f"{__name__}.{name}"), name.title())()


def only(*names):
    """Marks a test of the fixture `cloud` that runs on only these."""
    return pytest.mark.parametrize(
        "own_cloud", [pytest.param(it, marks=pytest.mark.slow) for it in names], indirect=True
    )
