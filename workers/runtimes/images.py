"""Pulls and builds container images."""

import asyncio
import contextlib
import hashlib
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ...configs.paths import cache_folder
from ...pipeline.tasks import packing
from ...schemas.encoding import decode
from ...schemas.tree import Tree, unpack
from ..failures import BoxError
from ..host.cache import exclusively_async
from ..host.cleanup import cleanup
from ..supervisor import files
from .engine import Engine, find_engine
from .proxies import proxies_in

# A failed build or pull is remembered this long, so that the other rollouts of a group do not each repeat it.
FAILURE_KEPT_SECONDS = 60
# An image is inspected again after this long, since a user may have removed it.
IMAGE_KEPT_SECONDS = 60
FETCHES_AT_ONCE = 4
"""The most pulls and builds that a user's workers on one host run together."""


@dataclass(frozen=True)
class Build:
    files: Tree
    context: str = "."
    """The folder of `files` that the Dockerfile can copy from."""
    dockerfile: str = "Dockerfile"
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The image's name, which changes with anything that the image is made from."""
        choices = self.context, self.dockerfile, self.options
        if self == Build(self.files):
            return packing.image_name(self.files)
        return packing.image_name(self.files | {"/choices": packing.text_entry(repr(choices))})


@dataclass(frozen=True)
class Image:
    workdir: str
    user: str
    entrypoint: list[str]
    home: str | None
    was_cached: bool
    proxies: dict[str, str]
    """The proxy variables that the image itself sets."""


class Images:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._images: dict[str, tuple[Image, float]] = {}
        self._pulled = cache_folder() / "pulled" / engine.name
        """Has a file for each image that was pulled, since such an image cannot be given a label."""
        self._failures: dict[str, tuple[BoxError, float]] = {}

    async def get(self, name: str, build: Build | None, seconds: float) -> Image:
        """Return the image, first pulling or building it if this host lacks it.

        Only one of the host's workers does that, while the others wait.
        """
        if (known := self._images.get(name)) and time.monotonic() < known[1]:
            return known[0]
        async with exclusively_async(f"{self._engine.name} {name}"):
            if (failed := self._failures.get(name)) and time.monotonic() < failed[1]:
                raise BoxError(str(failed[0]))
            if (known := self._images.get(name)) and time.monotonic() < known[1]:
                return known[0]
            try:
                image = await self._inspect(name)
            except BoxError:
                async with exclusively_async(*(f"fetch {slot}" for slot in range(FETCHES_AT_ONCE))):
                    await self._fetch(name, build, seconds)
                image = replace(await self._inspect(name), was_cached=False)
            self._images[name] = replace(image, was_cached=True), time.monotonic() + IMAGE_KEPT_SECONDS
            return image

    async def ours(self) -> dict[str, tuple[str, str]]:
        """Return "built" or "pulled", and the size as the engine words it, for each image that rollstream put here."""
        listed = await self._engine.call("images", "--format", "{{.Repository}}:{{.Tag}} {{.Size}}")
        lines = (line.partition(" ") for line in listed.splitlines())
        found = {name: ("built", size) for name, _, size in lines if name.startswith(f"{packing.BUILT_IMAGES}:")}
        for note in sorted(self._pulled.glob("*")):
            name, _, image_id = note.read_text().partition(" ")
            with contextlib.suppress(BoxError):
                # If the name now stands for another image, then someone else has put that one here.
                present_id, size = (await self._describe(name, "{{.Id}} {{.Size}}")).split()
                found |= {name: ("pulled", f"{int(size) / 10**6:.3g}MB")} if present_id == image_id else {}
        return found

    async def remove(self, name: str) -> None:
        """Raises BoxError, for example if a container uses the image."""
        async with exclusively_async(f"{self._engine.name} {name}"):
            await self._engine.call("rmi", "--", name)
            self._note_of(name).unlink(missing_ok=True)

    def forget(self, name: str) -> None:
        """Inspect the image again at its next use."""
        self._images.pop(name, None)

    def _note_of(self, name: str) -> Path:
        return self._pulled / hashlib.sha256(name.encode()).hexdigest()[:32]

    async def _describe(self, name: str, template: str) -> str:
        return (await self._engine.call("image", "inspect", "--format", template, "--", name)).strip()

    async def _inspect(self, name: str) -> Image:
        config = decode(await self._describe(name, "{{json .Config}}")) or {}
        home = next((item[5:] for item in config.get("Env") or () if item.startswith("HOME=/")), None)
        workdir, user = config.get("WorkingDir") or "", config.get("User") or "0"
        return Image(workdir, user, config.get("Entrypoint") or [], home, True, proxies_in(config.get("Env") or ()))

    async def _fetch(self, name: str, build: Build | None, seconds: float) -> None:
        try:
            if not build:
                await self._engine.call("pull", "--", _with_registry(name), seconds=seconds)
                self._pulled.mkdir(parents=True, exist_ok=True)
                self._note_of(name).write_text(f"{name} {await self._describe(name, '{{.Id}}')}")
                return
            # Podman ignores the SHELL instruction unless it builds in Docker's format.
            format_options = ["--format", "docker"] if self._engine.is_podman else []
            with tempfile.TemporaryDirectory(prefix="build-", dir=cleanup().scratch) as folder:
                await asyncio.to_thread(files.write, folder, unpack(build.files))
                options = [*format_options, *build.options, "--force-rm", f"--file={folder}/{build.dockerfile}"]
                await self._engine.call("build", *options, "--tag", name, f"{folder}/{build.context}", seconds=seconds)
        except BoxError as error:
            self._failures[name] = error, time.monotonic() + FAILURE_KEPT_SECONDS
            raise


def _with_registry(name: str) -> str:
    """Prefix an image name that has no registry with docker.io, since podman does not assume Docker Hub."""
    first, slash, _ = name.partition("/")
    return name if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{name}"


@cache
def images_of(engine: str) -> Images:
    return Images(find_engine(engine))
