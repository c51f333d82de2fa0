"""Modal's sandboxes."""

import asyncio
import contextlib
import math
import re
import tempfile
from collections.abc import Sequence

import modal
from modal import exception as errors
from modal.config import config as settings
from modal.container_process import ContainerProcess
from modal.stream_type import StreamType

from ....configs.runtime import ModalConfig, RemoteConfig
from ....schemas.tree import Tree, unpack
from ...failures import BoxDenied, BoxError, Failure, NotInstalled, Unsupported
from ...host.cleanup import cleanup
from ...supervisor import files
from ..kit.contents import MOUNT
from .provider import CAPACITY_SECONDS, BoxSpec, Gone, Listed, NoCapacity, Provider, Stream
from .scripts import MAIN

APP = "rollstream"
_CREDENTIALS = ("token_id", "oauth_refresh_token", "access_token", "oidc_token_file")


class _Stream:
    def __init__(self, process: "ContainerProcess[bytes]") -> None:
        self._stdin, self._stdout = process.stdin, aiter(process.stdout)

    async def read(self) -> bytes:
        while (data := await anext(self._stdout, None)) == b"":
            pass
        return data or b""

    async def write(self, data: bytes) -> None:
        self._stdin.write(data)
        await self._stdin.drain.aio()

    async def close(self) -> None:
        """The program ends when a newer stream replaces it, or with its box."""


def _policy(connected: bool) -> modal.OutboundPolicy:
    everything = modal.OutboundRoute.any()
    return modal.OutboundPolicy(routes=[everything if connected else everything.block()])


class Modal(Provider):
    obstacles = dict.fromkeys(("disk", "processes", "shared_memory"), "Modal has no such setting; use another runtime")
    creates_per_second = 20
    key_variables = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET", "MODAL_ACCESS_TOKEN")

    def __init__(self, config: RemoteConfig) -> None:
        super().__init__(config)
        self._boxes: dict[str, modal.Sandbox] = {}
        self._images: dict[str, modal.Image] = {}
        """The boxes' images by id, and the kits by digest."""

    def check_key(self) -> None:
        if not any(map(settings.get, _CREDENTIALS)):
            remedy = "set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or run `modal token new`"
            raise NotInstalled(f"the modal runtime needs a token; {remedy}")

    async def open(self) -> Sequence[object]:
        self._app = await modal.App.lookup.aio(APP, create_if_missing=True)
        return [self._app.app_id]

    def explain(self, error: Exception) -> Failure:
        text = str(error) or repr(error)
        if isinstance(error, errors.AuthError | errors.PermissionDeniedError):
            return BoxDenied(f"{text}. Check MODAL_TOKEN_ID and MODAL_TOKEN_SECRET.")
        if isinstance(error, errors.ResourceExhaustedError | errors.InvalidError):
            if re.search(r"billing|spend|credit|payment|budget", text, re.IGNORECASE):
                return BoxDenied(text)
            if not isinstance(error, errors.ConflictError):
                return Unsupported(text) if isinstance(error, errors.InvalidError) else NoCapacity(text)
        return BoxError(text)

    async def image(self, name: str, build: Tree | None, config: RemoteConfig) -> str:
        with tempfile.TemporaryDirectory(prefix="build-", dir=cleanup().scratch) as folder:
            if build:
                await asyncio.to_thread(files.write, folder, unpack(build))
                image = modal.Image.from_dockerfile(f"{folder}/Dockerfile", context_dir=folder)
            else:
                image = modal.Image.from_registry(name)
            image = await image.entrypoint([]).build.aio(self._app)
        self._images[image.object_id] = image
        return image.object_id

    async def find_kit(self, digest: str) -> bool:
        with contextlib.suppress(errors.NotFoundError):
            self._images[digest] = await modal.Image.from_name(f"{APP}-kit:{digest}").build.aio(self._app)
            return True
        return False

    async def save_kit(self, box: str, digest: str) -> None:
        image = await self._boxes[box].snapshot_directory.aio(MOUNT, timeout=300, ttl=None)
        await image.publish.aio(f"{APP}-kit:{digest}")
        self._images[digest] = image

    async def create(self, spec: BoxSpec) -> str:
        config, cpu = spec.config, spec.limits.cpu
        assert isinstance(config, ModalConfig)
        if spec.gpus and not spec.gpu_type:
            raise Unsupported('modal needs the type of the GPU; set runtime.gpu, as in "H100:1"')
        memory = math.ceil((spec.limits.memory or 0) * 1024)
        box = await modal.Sandbox.create.aio(
            *MAIN,
            app=self._app,
            image=self._images.get(spec.image) or modal.Image.from_id(spec.image),
            tags={"name": spec.name, "owner": spec.owner, "run": spec.run or "-"},
            timeout=spec.lifetime,
            region=config.region,
            # A single number would be only a request, above which the box could grow.
            cpu=(cpu, cpu) if cpu else None,
            memory=(memory, memory) if memory else None,
            gpu=f"{spec.gpu_type}:{spec.gpus}" if spec.gpus else None,
            # A box that is created with its network blocked can never be given one.
            block_network=not spec.network and not spec.network_changes,
            outbound_policy=_policy(spec.network) if spec.network_changes else None,
        )
        self._boxes[box.object_id] = box
        return box.object_id

    async def wait_until_running(self, box: str, spec: BoxSpec) -> str | None:
        """Any request to the box waits until Modal has found a machine for it."""
        async with asyncio.timeout(CAPACITY_SECONDS):
            if spec.kit and not spec.fills_kit:
                await self._boxes[box].mount_image.aio(MOUNT, self._images[spec.kit])
            else:
                await self._boxes[box].exec.aio("/bin/sh", "-c", ":")

    async def run(self, box: str, argv: Sequence[str]) -> Stream:
        return _Stream(await self._boxes[box].exec.aio(*argv, text=False, stderr=StreamType.DEVNULL))

    async def set_network(self, box: str, connected: bool) -> None:
        await self._boxes[box].set_outbound_policy.aio(_policy(connected))

    async def why_gone(self, box: str) -> Gone | None:
        try:
            status = await self._boxes[box].status.aio()
        except errors.NotFoundError:
            return Gone("Modal no longer has it")
        if status.state not in (modal.types.SandboxState.TERMINATING, modal.types.SandboxState.TERMINATED):
            return None
        is_memory = status.termination_reason == modal.types.SandboxTerminationReason.MEMORY_LIMIT
        return Gone(f"Modal ended it: {status.termination_reason_name}", "memory" if is_memory else None)

    async def remove(self, box: str) -> None:
        with contextlib.suppress(errors.NotFoundError):
            found = self._boxes.get(box) or modal.Sandbox.from_id(box)
            await found.terminate.aio()
        if found := self._boxes.pop(box, None):
            await found.detach.aio()

    async def list(self, owner: str | None) -> Sequence[Listed]:
        listing = modal.Sandbox.list.aio(app_id=self._app.app_id, tags={"owner": owner} if owner else None)
        boxes = [box async for box in listing]
        tagged = zip(boxes, await asyncio.gather(*(box.get_tags.aio() for box in boxes)), strict=True)
        return [Listed(box.object_id, it["name"], it["run"], it["owner"]) for box, it in tagged if "owner" in it]
