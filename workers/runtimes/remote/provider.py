"""What a provider of remote boxes must do. Each has one module, which is imported only when a config names it."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar, NamedTuple, Protocol

from ....configs.errors import UsageError
from ....configs.extras import require_extra
from ....configs.runtime import RemoteConfig
from ....schemas.tree import Tree
from ...failures import BoxError, Failure, NotInstalled
from ..limits.chosen import Limits, Obstacles
from ..supervisor_client import SupervisorClient

_SDKS = {"prime": "prime_sandboxes", "modal": "modal", "kubernetes": "kubernetes_asyncio"}
CAPACITY_SECONDS = 3600
"""How long a quota or a full cluster is waited for, while none of the worker's boxes is running."""


class NoCapacity(BoxError):
    """The provider has no room for another box at present, or asks for fewer requests."""


class Stream(Protocol):
    """The stdin and stdout of a program in a box."""

    async def read(self) -> bytes:
        """Return the next output, or b"" once the program has exited. Raise any exception if the stream drops."""
        ...

    async def write(self, data: bytes) -> None:
        """Send at most a MiB. Writes never overlap."""
        ...

    async def close(self) -> None:
        """Release the stream without waiting for the program."""
        ...


@dataclass(frozen=True)
class BoxSpec:
    config: RemoteConfig
    name: str
    """A unique name, by which the box is found if the answer to its creation is lost."""
    run: str
    image: str
    """What `Provider.image` returned."""
    limits: Limits
    gpus: int
    gpu_type: str | None
    network: bool
    network_changes: bool
    lifetime: int
    start_seconds: float
    """The time limit for pulling the image and starting."""
    owner: str = ""
    """Stands for the worker that must remove the box."""
    kit: str | None = None
    """The digest of the shared kit that the box gets at `kit.MOUNT`."""
    fills_kit: bool = False
    """Whether the box exists only to fill that kit. No agent runs in it."""


class Listed(NamedTuple):
    id: str
    name: str
    run: str
    owner: str


class Gone(NamedTuple):
    reason: str
    limit: str | None = None
    """The box's own limit, "memory" or "disk", for which the provider ended it."""


class Provider(ABC):
    """One account at a provider. Its methods raise the SDK's own errors, which `explain` translates."""

    obstacles: ClassVar[Obstacles]
    creates_per_second: ClassVar[float]
    key_variables: ClassVar[Sequence[str]] = ()
    shows_control_group: ClassVar[bool] = False

    def __init__(self, config: RemoteConfig) -> None:
        self.config = config

    @abstractmethod
    def check_key(self) -> None:
        """Raise NotInstalled if this host has no credentials. It makes no request."""

    @abstractmethod
    async def open(self) -> Sequence[object]:
        """Get ready for requests. Return what tells this account from others, such as the server and the key."""

    async def close(self) -> None: ...

    @abstractmethod
    def explain(self, error: Exception) -> Failure:
        """Return NoCapacity, BoxDenied, Unsupported for a request that can never succeed, or else BoxError."""

    @abstractmethod
    async def image(self, name: str, build: Tree | None, config: RemoteConfig) -> str:
        """Build the image if necessary, and return what `create` needs in order to use it."""

    def can_share_kits(self) -> bool:
        return True

    @abstractmethod
    async def find_kit(self, digest: str) -> bool:
        """Return whether the provider has that kit. If not, make a place for it, which a box will then fill."""

    async def save_kit(self, box: str, digest: str) -> None:
        """Keep the kit that the box has filled."""

    @abstractmethod
    async def create(self, spec: BoxSpec) -> str:
        """Ask for a box that runs `scripts.MAIN`, and return its id."""

    @abstractmethod
    async def wait_until_running(self, box: str, spec: BoxSpec) -> str | None:
        """Return the image's own user, if programs do not run as that user."""

    @abstractmethod
    async def run(self, box: str, argv: Sequence[str]) -> Stream: ...

    @abstractmethod
    async def set_network(self, box: str, connected: bool) -> None: ...

    async def confirm_network(self, supervisor: SupervisorClient, env: Mapping[str, str], connected: bool) -> None:
        """Wait until the box's network is as asked, where the provider does not promise that."""

    @abstractmethod
    async def why_gone(self, box: str) -> Gone | None:
        """Return None if the box is still running."""

    @abstractmethod
    async def remove(self, box: str) -> None:
        """It is not an error if the box is already gone."""

    @abstractmethod
    async def list(self, owner: str | None) -> Sequence[Listed]:
        """Return the boxes that rollstream has created in this account, or only those of one owner."""

    def without_keys(self, text: str) -> str:
        for key in filter(None, map(os.environ.get, self.key_variables)):
            text = text.replace(key, "[redacted]")
        return text


def new_provider(config: RemoteConfig) -> Provider:
    """Raises NotInstalled if the provider's SDK is missing."""
    try:
        for module in (_SDKS[config.type], "elftools"):
            require_extra(module, config.type, f"the {config.type} runtime")
    except UsageError as error:
        raise NotInstalled(str(error)) from None
    return getattr(import_module(f".{config.type}", __package__), config.type.title())(config)


def fingerprint(parts: Sequence[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
