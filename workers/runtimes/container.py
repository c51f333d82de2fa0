"""The docker and podman runtimes."""

import contextlib
import csv
import io
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from ...configs.runtime import ContainerConfig, RuntimeConfig
from ..failures import BoxError, NotInstalled, Unsupported
from .engine import find_engine
from .host_interpreters import LAUNCHERS, HostInterpreters, host_path
from .images import Image, images_of
from .limits.container import ContainerLimits
from .mounts import Mount, in_place, masks, outermost
from .proxies import proxies_in
from .sandbox import DEFAULT_WORKDIR, SUPERVISOR, SUPERVISOR_OPTIONS, Sandbox
from .supervisor_client import Refused

# Only a Linux host's programs can run in a Linux container. On other hosts the image must have its own Python and Node.
USES_HOST_INTERPRETERS = sys.platform == "linux"
MAX_ENVIRONMENT_BYTES = 2**21


def _mount(**fields: object) -> list[str]:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(f"{key}={value}" for key, value in fields.items())
    return ["--mount", line.getvalue()]


class ContainerRuntime(Sandbox):
    config_type = ContainerConfig
    config: ContainerConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    close_seconds = 30
    _image: Image

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self.id = f"rollstream-{uuid.uuid4().hex[:16]}"
        self._limits = ContainerLimits(self.id, self._supervisor)

    def check_host(self) -> None:
        find_engine(self.config.type)
        self._limits.check_host(self.config)

    async def prepare(self) -> None:
        config, plan = self.config, self.plan
        if not (name := plan.image or config.image):
            raise NotInstalled(f"the {config.type} runtime needs an image; set env.agent.runtime.image")
        self._image = await images_of(config.type).get(name, plan.build, plan.build_seconds)
        self.image_was_cached = self._image.was_cached
        self.workspace = config.workdir or plan.workdir or self._image.workdir or plan.last_workdir or DEFAULT_WORKDIR
        resolved = await self._limits.resolve(config, plan, name)
        resolved["network"] = plan.network if config.network is None else config.network
        self.config = config.model_copy(update={"image": name, "workdir": self.workspace, **resolved})

    def host_path(self, path: str) -> str:
        return host_path(path)

    def host_program(self, path: str) -> str:
        if not USES_HOST_INTERPRETERS:
            return "node" if Path(path).name.startswith("node") else "python3"
        return self._interpreters().program(path)

    async def become(self, user: str | None) -> None:
        try:
            users_home = os.fsdecode(await self._supervisor.call("become", user or self._image.user))
        except Refused as error:
            raise Unsupported(str(error)) from None
        self.home = await self._make_dirs(self._image.home or users_home)

    async def usage(self) -> dict[str, Any]:
        return await self._limits.usage() | await super().usage()

    def _interpreters(self) -> HostInterpreters:
        return HostInterpreters([sys.executable, *self.plan.needs.interpreters])

    async def _boot(self, root: Path) -> None:
        if not hasattr(self, "_image"):
            await self.prepare()
        engine, interpreters = find_engine(self.config.type), self._interpreters()
        python = interpreters.argv(sys.executable) if USES_HOST_INTERPRETERS else ["python3"]
        options = [*engine.run_options(self._image.proxies), *self._limits.run_options(), *self._mount_options(root)]
        options += [] if self.config.network else ["--network", "none"]
        # The supervisor runs as root, so that it can start programs as any user.
        options += ["--name", self.id, "--user", "0", "--workdir", "/", "--entrypoint", python[0]]
        supervisor = [*python[1:], *SUPERVISOR_OPTIONS, self.host_path(SUPERVISOR)]
        await self._supervisor.open(
            [engine.program, "run", *options, "--", str(self.config.image), *supervisor], os.environ
        )
        await self._make_dirs("/tmp")
        await self._limits.started()
        # The image, the engine's settings and the user's options can each set a proxy, so ask the container.
        with contextlib.suppress(Refused):
            environment = await self.read_file("/proc/self/environ", MAX_ENVIRONMENT_BYTES)
            self._inherited = proxies_in(os.fsdecode(environment or b"").split("\0"))
        if USES_HOST_INTERPRETERS and self.plan.needs.code:
            await self._supervisor.call("link", interpreters.missing_links())
        await self.become(None)
        self.workspace = await self._make_dirs(self.workspace)
        if self.plan.runs_entrypoint and self._image.entrypoint:
            waiting = ["sh", "-c", "while sleep 3600; do :; done"]
            await self.open_process([*self._image.entrypoint, *waiting], {}, lambda _: None, lambda _: None)
        await self.become(self.plan.user)

    def _mount_options(self, root: Path) -> list[str]:
        code = [SUPERVISOR, *self.plan.needs.code]
        mounts = [Mount(Path(path).resolve(), Path(self.host_path(path))) for path in code]
        if USES_HOST_INTERPRETERS:
            self._interpreters().write(root / "kit")
            mounts += [Mount(root / "kit", Path(LAUNCHERS)), *self._interpreters().mounts()]
        mounts = outermost([*mounts, *in_place(self.plan.needs.mounts)])
        (root / "nothing").mkdir()
        for mask in masks(mounts, self.plan.hidden):
            mounts.append(Mount(root / "nothing" if mask.source.is_dir() else Path(os.devnull), mask.target))
        return [word for source, target in mounts for word in _mount(type="bind", src=source, dst=target, ro="true")]

    async def _after_close(self, exited_cleanly: bool) -> None:
        await self._limits.close()
        if not exited_cleanly:
            # Ignore errors: usually the container no longer exists, for example after a failed start.
            with contextlib.suppress(BoxError):
                await find_engine(self.config.type).call("rm", "--force", self.id)
