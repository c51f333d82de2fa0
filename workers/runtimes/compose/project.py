"""One rollout's compose project, with its own containers, networks and volumes."""

import asyncio
import contextlib
import logging
import os
import posixpath
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from ....configs.runtime import ContainerConfig
from ....pipeline.tasks import packing
from ....pipeline.tasks.compose import rules
from ....pipeline.tasks.compose.document import Document, Table
from ....schemas.encoding import encode
from ....schemas.harbor import MAIN_SERVICE
from ....schemas.tree import unpack
from ...failures import BoxError, Unsupported
from ...host.process import within
from ...supervisor import files
from ..base import BoxPlan, Sidecar
from ..engine import COMMAND_SECONDS, Engine
from ..images import Build, Image, images_of
from ..limits.chosen import Limits, in_bytes
from ..limits.container import compose_keys
from .program import ComposeProgram, find_compose
from .services import Main, ProjectFile
from .sidecar import Service

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
HEALTH_CHECK_SECONDS = 1
_NO_ADDRESSES = ("non-overlapping IPv4 address pool", "address pools have been fully subnetted")


class Project:
    def __init__(self, engine: Engine, name: str, plan: BoxPlan, config: ContainerConfig, limits: Limits) -> None:
        """Raises Unsupported. The file is checked again here, since the worker's variables may change what it asks."""
        assert plan.compose and plan.build
        self._engine, self._name, self._plan, self._config, self._limits = engine, name, plan, config, limits
        sizes = {
            "CPUS": str(compose_keys(limits).get("cpus", 0)),
            "MEMORY": str((limits.memory and in_bytes(limits.memory)) or 0),
        }
        try:
            self._document = Document(plan.build, plan.compose.folder, {**plan.compose.variables, **sizes})
            refusals = rules.refusals(self._document, plan.compose.allow_host)
        except ValueError as error:
            refusals = [str(error)]
        if refusals:
            raise Unsupported("; ".join(refusals))
        self._images: dict[str, tuple[str, dict[str, str]]] = {}
        self._program: ComposeProgram | None = None
        self._way_out: str | None = None
        """In a project whose network changes, the name of its only network that leads outside."""

    async def prepare(self, image: str | None, build: Build | None) -> tuple[str | None, Build | None]:
        """Get the other services' images. Given the task's own image, return the one of the main service."""
        find_compose(self._engine)
        services = self._document.services
        builds = {name: self._build_of(it["build"]) for name, it in services.items() if "build" in it}
        by_image = {services[name].get("image"): it for name, it in builds.items()}
        for name, service in ((name, it) for name, it in services.items() if name != MAIN_SERVICE):
            own = builds.get(name) or by_image.get(service["image"])
            wanted = own.name if own else service["image"]
            found = await images_of(self._engine.name).get(wanted, own, self._plan.build_seconds)
            self._images[name] = wanted, found.proxies
        is_named = self._plan.image and not build
        if MAIN_SERVICE in builds and not is_named:
            return builds[MAIN_SERVICE].name, builds[MAIN_SERVICE]
        named = services[MAIN_SERVICE].get("image")
        return (named, None) if named and not self._plan.image else (image, build)

    def as_main(self, image: Image) -> Image:
        """Return the image's settings, with those of the main service over them."""
        main = self._document.services[MAIN_SERVICE]
        return replace(
            image,
            workdir=main.get("working_dir") or image.workdir,
            user=str(main.get("user", image.user)),
            entrypoint=image.entrypoint if main.get("entrypoint") is None else main["entrypoint"],
            home=main["environment"].get("HOME") or image.home,
        )

    async def start(
        self, root: Path, main: Main, is_connected: bool, attach: Callable[[list[str] | None], Awaitable[None]]
    ) -> None:
        """Start all services and wait until they are healthy. `attach` gets the main service's command once it runs."""
        self._root, self._main_image = root, main.image
        await asyncio.to_thread(files.write, str(root / "files"), unpack(self._document.files))
        self._file = file = ProjectFile(self._document, self._engine, self._name, root / "files")
        file.set_images(self._images | {MAIN_SERVICE: (main.image, main.proxies)})
        file.keep_apart(is_internal=self._plan.network_changes or not is_connected)
        file.set_limits(self._config, self._limits)
        file.set_main(main, self._plan.env, self._plan.gpus)
        self._program = program = ComposeProgram(self._engine, self._name, root)
        program.file.write_bytes(encode(file.as_written()))
        await program.open()
        seconds = self._plan.build_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._create(program)
                if self._way_out and is_connected:
                    await self.set_network(True)
                await self._up(program, attach)
        except TimeoutError:
            problem = f"the services did not start within {seconds:g} s (the task's build_timeout_sec)"
            raise BoxError(f"{problem}{await self._logs(program)}") from None

    async def set_network(self, connected: bool) -> None:
        assert self._way_out
        for service in self._file.outward_services():
            await self._engine.call(
                "network", "connect" if connected else "disconnect", self._way_out, self._file.container(service)
            )

    def sidecar(self, service: str) -> Sidecar:
        return Service(self._engine, self._file.container(service))

    async def close(self) -> None:
        if not (program := self._program):
            return
        self._program = None
        try:
            await program.call("down", "--volumes", "--remove-orphans", "--timeout=0", seconds=COMMAND_SECONDS)
            if self._way_out:
                await self._engine.call("network", "rm", self._way_out)
            await self._open_written_files()
        finally:
            await program.close()

    async def _create(self, program: ComposeProgram) -> None:
        """Docker has addresses for only about 30 networks by default, so a project may have to wait for another's."""
        has_warned = False
        while True:
            try:
                await program.call("up", "--no-start", seconds=self._plan.build_seconds)
                if self._plan.network_changes:
                    await self._engine.call("network", "create", "--label", self._engine.label, f"{self._name}-out")
                    self._way_out = f"{self._name}-out"
                return
            except BoxError as error:
                if not any(words in str(error) for words in _NO_ADDRESSES):
                    raise
            if not has_warned:
                has_warned = True
                log.warning("A rollout waits for a network; widen default-address-pools in Docker's daemon.json")
            # Holding some networks while waiting for more could leave every project waiting.
            await program.call("down", "--volumes", "--timeout=0", seconds=COMMAND_SECONDS)
            await asyncio.sleep(2)

    async def _up(self, program: ComposeProgram, attach: Callable[[list[str] | None], Awaitable[None]]) -> None:
        """The main service's command may be what a health check waits for, so it is run while compose still waits."""
        up = asyncio.ensure_future(
            program.call("up", "--detach", "--wait", "--no-recreate", seconds=self._plan.build_seconds)
        )
        checks = asyncio.ensure_future(self._run_health_checks())
        try:
            state = ("container", "inspect", "--format", "{{.State.Running}}", self._name)
            while not await within(POLL_SECONDS, up) and (await self._engine.call(*state)).strip() != "true":
                pass
            if up.done():
                up.result()
            await attach(self._document.services[MAIN_SERVICE].get("command"))
            await up
        except BoxError as error:
            raise BoxError(f"{error}{await self._logs(program)}") from None
        finally:
            up.cancel()
            checks.cancel()
            await asyncio.gather(up, checks, return_exceptions=True)

    async def _run_health_checks(self) -> None:
        """Podman leaves its health checks to systemd, so on a host without that, nothing else would run them."""
        while self._engine.is_podman and not Path("/run/systemd/system").exists():
            await asyncio.sleep(HEALTH_CHECK_SECONDS)
            for service in self._file.services:
                with contextlib.suppress(BoxError):
                    await self._engine.call("healthcheck", "run", self._file.container(service))

    async def _logs(self, program: ComposeProgram) -> str:
        with contextlib.suppress(BoxError):
            if self._images and (logs := await program.call("logs", "--tail=20", *self._images, seconds=10)).strip():
                return f"\nThe services' output ends:\n{logs[-3000:].rstrip()}"
        return ""

    async def _open_written_files(self) -> None:
        """What a container writes to a mounted folder may belong to a user whose files the worker cannot remove."""
        binds = (
            it for service in self._document.services.values() for it in service["volumes"] if it["type"] == "bind"
        )
        if os.getuid() and any(it.get("read_only") is not True for it in binds):
            options = [
                "--rm",
                f"--label={self._engine.label}",
                *(f"--ulimit={name}={value}" for name, value in self._engine.ulimits().items()),
                "--network=none",
                "--user=0",
                "--entrypoint=chmod",
                f"--volume={self._root}/files:/.files",
            ]
            await self._engine.call("run", *options, self._main_image, "-R", "a+rwX", "/.files")

    def _build_of(self, build: Table) -> Build:
        context, tree = self._document.inner_path(build["context"]) or ".", self._document.files
        dockerfile = self._document.inner_path(
            posixpath.join(build["context"], build.get("dockerfile") or "Dockerfile")
        )
        if inline := build.get("dockerfile_inline"):
            dockerfile = ".inline.Dockerfile"
            tree = tree | {dockerfile: packing.text_entry(inline)}
        options = [f"--build-arg={name}={value}" for name, value in build["args"].items()]
        options += [f"--target={build['target']}"] if build.get("target") else []
        return Build(tree, context, dockerfile or "Dockerfile", tuple(options))
