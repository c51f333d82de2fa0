"""Prime Intellect's sandboxes, which are virtual machines."""

import asyncio
import io
import math
import re
import shlex
import tarfile
from collections.abc import Sequence

import httpx
import prime_sandboxes as sdk
from prime_sandboxes.process import AsyncSandboxProcess

from ....configs.runtime import PrimeConfig, RemoteConfig
from ....schemas.tree import Tree, unpack
from ...failures import BoxDenied, BoxError, Failure, NotInstalled, Unsupported
from ..archives import add_entry
from ..kit.contents import MOUNT
from .provider import BoxSpec, Gone, Listed, NoCapacity, Provider, Stream
from .scripts import MAIN

LABEL = "rollstream"
DEFAULT_MEMORY = 2
"""The SDK's own default, 1 GiB, is too little for most agents."""
POLL_SECONDS = 1.0
NETWORK_SECONDS = 60


class _Stream:
    def __init__(self, process: AsyncSandboxProcess) -> None:
        self._process = process

    async def read(self) -> bytes:
        return await anext(self._process.stdout, b"")

    async def write(self, data: bytes) -> None:
        await self._process.write_stdin(data)

    async def close(self) -> None:
        await self._process.detach()


def _status_of(error: Exception) -> int | None:
    """The SDK gives the HTTP status only in its message."""
    found = re.match(r"HTTP (\d{3})", str(error))
    return int(found[1]) if found else None


class Prime(Provider):
    obstacles = dict.fromkeys(("processes", "shared_memory"), "Prime has no such setting; use another runtime")
    creates_per_second = 10
    key_variables = ("PRIME_API_KEY",)

    def check_key(self) -> None:
        if not sdk.Config().api_key:
            raise NotInstalled("the prime runtime needs a key; set PRIME_API_KEY, or run `prime login`")

    async def open(self) -> Sequence[object]:
        self._client = sdk.AsyncSandboxClient()
        self._settings = self._client.client.config
        return self._settings.base_url, self._settings.team_id or self._settings.api_key

    async def close(self) -> None:
        await self._client.aclose()

    def explain(self, error: Exception) -> Failure:
        status, text = _status_of(error), str(error) or repr(error)
        if isinstance(error, sdk.UnauthorizedError | sdk.PaymentRequiredError):
            return BoxDenied(text)
        if status == 429 or (status in (400, 403, 409) and re.search(r"quota|limit (exceeded|reached)", text, re.I)):
            return NoCapacity(text)
        return BoxDenied(text) if status == 403 else Unsupported(text) if status in (400, 422) else BoxError(text)

    async def image(self, name: str, build: Tree | None, config: RemoteConfig) -> str:
        if not build:
            return name
        assert isinstance(config, PrimeConfig)
        images, tag = sdk.AsyncImageClient(self._client.client), f"{name.rpartition(':')[2]}-{config.arch or 'amd64'}"
        rows = [row for row in (await images.list(search=tag)).data if (row.image_name, row.image_tag) == (LABEL, tag)]
        for row in rows:
            if row.status == "COMPLETED":
                return row.display_ref or row.full_image_path or f"{LABEL}:{tag}"
        platform = "linux/arm64" if config.arch == "arm64" else "linux/amd64"
        request = sdk.BuildImageRequest(
            image_name=LABEL, image_tag=tag, platform=platform, teamId=self._settings.team_id
        )
        started = await images.initiate_build(request)
        assert isinstance(started, sdk.BuildImageResponse) and started.upload_url
        # The address is signed, so it gets no key, and is left out of any error.
        async with httpx.AsyncClient(timeout=600, headers={"Content-Type": "application/octet-stream"}) as storage:
            sent = await storage.put(started.upload_url, content=await asyncio.to_thread(_as_archive, build))
        if not sent.is_success:
            raise BoxError(f"prime: the upload of the Dockerfile's folder got HTTP {sent.status_code}")
        await images.start_build(started.build_id)
        while (state := await images.get_build_status(started.build_id)).get("status") != "COMPLETED":
            if state.get("status") in ("FAILED", "CANCELLED"):
                raise BoxError(f"prime: the build failed: {state.get('errorMessage') or state['status']}")
            await asyncio.sleep(POLL_SECONDS)
        return started.full_image_path

    async def find_kit(self, digest: str) -> bool:
        try:
            return bool((await self._client.volumes.get(_volume(digest))).head_checkpoint_id)
        except sdk.APIError as error:
            if _status_of(error) != 404:
                raise
        try:
            await self._client.volumes.create(_volume(digest))
        except sdk.APIError as error:
            if _status_of(error) != 409:
                raise
        return False

    async def save_kit(self, box: str, digest: str) -> None:
        try:
            await self._client.volumes.publish(box, _volume(digest))
        except sdk.APIError as error:
            if _status_of(error) != 409:
                raise
            async with asyncio.timeout(300):  # Another worker is publishing the same kit.
                while not await self.find_kit(digest):
                    await asyncio.sleep(POLL_SECONDS)

    async def create(self, spec: BoxSpec) -> str:
        config, limits = spec.config, spec.limits
        assert isinstance(config, PrimeConfig)
        if spec.gpus and not spec.gpu_type:
            raise Unsupported('prime needs the type of the GPU; set runtime.gpu, as in "H100:1"')
        kit = spec.kit and sdk.VolumeMount(name=_volume(spec.kit), mount_path=MOUNT, read_only=not spec.fills_kit)
        request = sdk.CreateSandboxRequest(
            name=spec.name,
            docker_image=spec.image,
            checkpoint_id=None,
            arch=config.arch,
            region=config.region,
            start_command=sdk.StartCommand(executable=MAIN[0], args=MAIN[1:]),
            cpu_cores=limits.cpu or 1,
            memory_gb=limits.memory or DEFAULT_MEMORY,
            disk_size_gb=limits.disk,
            gpu_count=spec.gpus,
            gpu_type=spec.gpu_type,
            network_allowlist=None if spec.network else [],
            timeout_minutes=math.ceil(spec.lifetime / 60),
            labels=[LABEL, f"{LABEL}-owner-{spec.owner}", f"{LABEL}-run-{spec.run}"],
            volumes=[kit] if kit else None,
        )
        return (await self._client.create(request)).id

    async def wait_until_running(self, box: str, spec: BoxSpec) -> str | None:
        # The SDK waits two seconds for each attempt, and apart from that for the first use of an image.
        await self._client.wait_for_creation(box, max_attempts=300)

    async def run(self, box: str, argv: Sequence[str]) -> Stream:
        return _Stream(await self._client.open_process(box, f"exec {shlex.join(argv)}"))

    async def set_network(self, box: str, connected: bool) -> None:
        everything = ["*"]
        policy = await self._client.set_network(
            box, allow=everything if connected else None, deny=None if connected else everything
        )
        async with asyncio.timeout(NETWORK_SECONDS):
            while not policy.applied:
                await asyncio.sleep(0.2)
                policy = await self._client.get_network(box)

    async def why_gone(self, box: str) -> Gone | None:
        try:
            found = await self._client.get(box)
        except sdk.APIError as error:
            if _status_of(error) != 404:
                raise
            return Gone("Prime no longer has it")
        if found.status not in ("ERROR", "TERMINATED", "TIMEOUT"):
            return None
        details = (found.status, found.error_type, found.error_message, found.termination_reason)
        return Gone(", ".join(filter(None, details)), "memory" if found.error_type == "OOM_KILLED" else None)

    async def remove(self, box: str) -> None:
        try:
            await self._client.delete(box)
        except sdk.APIError as error:
            if _status_of(error) != 404:
                raise

    async def list(self, owner: str | None) -> Sequence[Listed]:
        label, found, cursor = f"{LABEL}-owner-{owner}" if owner else LABEL, [], None
        while True:
            page = await self._client.list(labels=[label], exclude_terminated=True, per_page=100, cursor=cursor)
            for box in (box for box in page.sandboxes if label in box.labels):
                found.append(Listed(box.id, box.name, _value(box.labels, "run"), _value(box.labels, "owner")))
            if not page.has_next or not (cursor := page.next_cursor):
                return found


def _value(labels: Sequence[str], key: str) -> str:
    return next((it.removeprefix(prefix) for it in labels if it.startswith(prefix := f"{LABEL}-{key}-")), "")


def _volume(digest: str) -> str:
    return f"rollstream-kit-{digest}"


def _as_archive(build: Tree) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, (mode, data) in unpack(build).items():
            add_entry(tar, name, mode, data)
    return packed.getvalue()
