"""The docker and podman runtimes."""

import contextlib
import csv
import io
import os
import sys
import uuid
from pathlib import Path

from ...configs.runtime import ContainerConfig, RuntimeConfig
from ..failures import BoxError, NotInstalled, Unsupported
from .engine import Image, find_engine
from .host_interpreters import LAUNCHERS, HostInterpreters, host_path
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

    def check_host(self) -> None:
        find_engine(self.config.type)

    async def prepare(self) -> None:
        config, plan = self.config, self.plan
        if not (name := plan.image or config.image):
            raise NotInstalled(f"the {config.type} runtime needs an image; set env.agent.runtime.image")
        self._image = await find_engine(config.type).image(name, plan.build, plan.build_seconds)
        self.image_was_cached = self._image.was_cached
        self.workspace = config.workdir or plan.workdir or self._image.workdir or plan.last_workdir or DEFAULT_WORKDIR
        resolved = {"cpu": config.cpu or plan.cpu, "memory": config.memory or plan.memory}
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

    def _interpreters(self) -> HostInterpreters:
        return HostInterpreters([sys.executable, *self.plan.needs.interpreters])

    async def _boot(self, root: Path) -> None:
        if not hasattr(self, "_image"):
            await self.prepare()
        engine, interpreters = find_engine(self.config.type), self._interpreters()
        python = interpreters.argv(sys.executable) if USES_HOST_INTERPRETERS else ["python3"]
        options = [*engine.run_options(self._image), *self._limit_options(), *self._mount_options(root)]
        # The supervisor runs as root, so that it can start programs as any user.
        options += ["--name", self.id, "--user", "0", "--workdir", "/", "--entrypoint", python[0]]
        supervisor = [*python[1:], *SUPERVISOR_OPTIONS, self.host_path(SUPERVISOR)]
        await self._supervisor.open(
            [engine.program, "run", *options, "--", str(self.config.image), *supervisor], os.environ
        )
        await self._make_dirs("/tmp")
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

    def _limit_options(self) -> list[str]:
        config = self.config
        options = [] if config.network else ["--network", "none"]
        if config.cpu:
            # Docker refuses more cores than the host has.
            options += ["--cpus", f"{min(config.cpu, os.cpu_count() or config.cpu):g}"]
        if config.memory:
            size = f"{round(config.memory * 1024)}m"
            options += ["--memory", size, "--memory-swap", size]
        return options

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
        if not exited_cleanly:
            # Ignore errors: usually the container no longer exists, for example after a failed start.
            with contextlib.suppress(BoxError):
                await find_engine(self.config.type).call("rm", "--force", self.id)
