"""The docker and podman runtimes."""

import contextlib
import os
import sys
import uuid
from pathlib import Path

from ...configs.runtime import ContainerConfig, RuntimeConfig
from ...pipeline.tasks.packing import BUILT_IMAGES
from ..failures import BoxError, NotInstalled
from ..host.cleanup import cleanup
from .base import Sidecar
from .compose.project import Project
from .compose.services import Main
from .engine import Engine, find_engine
from .engine_files import check_engine_sees, mount_options, raise_if_unseen
from .host_interpreters import LAUNCHERS, HostInterpreters, host_path
from .images import Build, Image, images_of
from .limits import container as container_limits
from .limits.chosen import Limits, Obstacles, refuse_unenforced
from .mounts import Mount, in_place, masks, outermost
from .proxies import proxies_in
from .sandbox import Sandbox
from .supervised import DEFAULT_WORKDIR, SUPERVISOR, SUPERVISOR_OPTIONS, WAITING
from .supervisor_client import Refused

# Only a Linux host's programs can run in a Linux container. On other hosts the image must have its own Python and Node.
USES_HOST_INTERPRETERS = sys.platform == "linux"
MAX_ENVIRONMENT_BYTES = 2**21


class ContainerRuntime(Sandbox):
    config_type = ContainerConfig
    config: ContainerConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    close_seconds = 30
    _image: Image
    _project: Project | None = None

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self.id = f"rollstream-{uuid.uuid4().hex[:16]}"

    @property
    def _engine(self) -> Engine:
        return find_engine(self.config.type)

    def obstacles(self) -> Obstacles:
        return container_limits.obstacles(self._engine)

    def check_host(self) -> None:
        refuse_unenforced(self.config, self.obstacles())
        interpreters = self._interpreters().mounts() if USES_HOST_INTERPRETERS else []
        check_engine_sees(self._engine, [cleanup().scratch, Path(SUPERVISOR), *(it.source for it in interpreters)])

    async def prepare(self) -> None:
        config, plan = self.config, self.plan
        self._limits = Limits.choose(config, plan, self.obstacles())
        self._other_disks = list(filter(None, [self._engine.storage]))
        name = plan.image or config.image
        build = Build(plan.build) if plan.build and name and name.startswith(f"{BUILT_IMAGES}:") else None
        if plan.compose:
            self._project = Project(self._engine, self.id, plan, config, self._limits)
            self.extra_start_seconds = plan.build_seconds
            name, build = await self._project.prepare(name, build)
        if not name:
            raise NotInstalled(f"the {config.type} runtime needs an image; set env.agent.runtime.image")
        self._image = await images_of(config.type).get(name, build, plan.build_seconds)
        self._image = self._project.as_main(self._image) if self._project else self._image
        self.image_was_cached = self._image.was_cached
        self.workspace = config.workdir or plan.workdir or self._image.workdir or plan.last_workdir or DEFAULT_WORKDIR
        resolved = {"image": name, "workdir": self.workspace, **self._limits.recorded()}
        resolved["network"] = plan.network if config.network is None else config.network
        self.config = config.model_copy(update=resolved)

    def host_path(self, path: str) -> str:
        return host_path(path)

    def host_program(self, path: str) -> str:
        if not USES_HOST_INTERPRETERS:
            return "node" if Path(path).name.startswith("node") else "python3"
        return self._interpreters().program(path)

    async def become(self, user: str | None) -> None:
        await self._become(user or self._image.user, self._image.home)

    async def set_network(self, connected: bool) -> None:
        if self._project:
            await self._project.set_network(connected)
            return
        default = (self._engine.is_podman and "podman") or "bridge"
        await self._engine.call("network", "connect" if connected else "disconnect", default, self.id)

    def sidecar(self, service: str) -> Sidecar:
        return self._project.sidecar(service) if self._project else super().sidecar(service)

    def _interpreters(self) -> HostInterpreters:
        return HostInterpreters([sys.executable, *self.plan.needs.interpreters])

    async def _boot(self, root: Path) -> None:
        if not hasattr(self, "_image"):
            await self.prepare()
        python = self._interpreters().argv(sys.executable) if USES_HOST_INTERPRETERS else ["python3"]
        supervisor, mounts = [*python, *SUPERVISOR_OPTIONS, self.host_path(SUPERVISOR)], self._mounts(root)
        try:
            if self._project:
                main = Main(str(self.config.image), self._image.proxies, supervisor, mounts)
                await self._project.start(root, main, bool(self.config.network), self._attach)
            else:
                await self._run(supervisor, mounts)
        except BoxError as error:
            images_of(self.config.type).forget(str(self.config.image))
            raise_if_unseen(self._engine, str(error))
            if self.plan.gpus and ("gpu" in str(error).lower() or "nvidia" in str(error)):
                remedy = "install NVIDIA's Container Toolkit on a host that has them, or exclude the task"
                raise NotInstalled(
                    f"the task needs GPUs, and {self.config.type} gives none ({error}); {remedy}"
                ) from None
            raise

    async def _run(self, supervisor: list[str], mounts: list[Mount]) -> None:
        engine, plan = self._engine, self.plan
        options = [*container_limits.run_options(self._limits), *engine.run_options(self._image.proxies)]
        options += [*engine.gpu_options(plan.gpus), *mount_options(mounts)]
        # A container that starts with no network can never be given one.
        options += (
            ["--network", "bridge"] if plan.network_changes else [] if self.config.network else ["--network", "none"]
        )
        # The supervisor runs as root, so that it can start programs as any user.
        options += ["--name", self.id, "--user", "0", "--workdir", "/", "--entrypoint", supervisor[0]]
        await self._supervisor.open(
            [engine.program, "run", *options, "--", str(self.config.image), *supervisor[1:]], os.environ
        )
        await self._make_dirs("/tmp")
        if plan.network_changes and not self.config.network:
            await self.set_network(False)
        await self._set_up(self._image.entrypoint and [*self._image.entrypoint, *WAITING])

    async def _attach(self, command: list[str] | None) -> None:
        """Connect to the supervisor of the main service, which compose has started, and run the service's command."""
        keys = ["--detach-keys="] if self._engine.is_podman else []
        await self._supervisor.open([self._engine.program, "attach", "--sig-proxy=false", *keys, self.id], os.environ)
        await self._make_dirs("/tmp")
        entrypoint = self._image.entrypoint
        await self._set_up([*entrypoint, *command] if command is not None else entrypoint and [*entrypoint, *WAITING])

    async def _set_up(self, background: list[str]) -> None:
        # The image, the engine's settings and the user's options can each set a proxy, so ask the container.
        with contextlib.suppress(Refused):
            environment = await self.read_file("/proc/self/environ", MAX_ENVIRONMENT_BYTES)
            self._inherited = proxies_in(os.fsdecode(environment or b"").split("\0"))
        if USES_HOST_INTERPRETERS and self.plan.needs.code:
            await self._supervisor.call("link", self._interpreters().missing_links())
        await self.become(None)
        self.workspace = await self._make_dirs(self.workspace)
        if self.plan.runs_entrypoint and background:
            await self.open_process(background, {}, lambda _: None, lambda _: None)
        await self.become(self.plan.user)

    def _mounts(self, root: Path) -> list[Mount]:
        code = [SUPERVISOR, *self.plan.needs.code]
        mounts = [Mount(Path(path).resolve(), Path(self.host_path(path))) for path in code]
        if USES_HOST_INTERPRETERS:
            self._interpreters().write(root / "kit")
            mounts += [Mount(root / "kit", Path(LAUNCHERS)), *self._interpreters().mounts()]
        mounts = outermost([*mounts, *in_place(self.plan.needs.mounts)])
        (root / "nothing").mkdir()
        for mask in masks(mounts, self.plan.hidden):
            mounts.append(Mount(root / "nothing" if mask.source.is_dir() else Path(os.devnull), mask.target))
        return mounts

    async def _read_control_group(self) -> dict[str, str]:
        return await self._read_own_control_group() if self._supervisor.is_open else {}

    async def _measure_files(self) -> int:
        with contextlib.suppress(BoxError, ValueError):
            return int(await self._engine.call("container", "inspect", "--size", "--format", "{{.SizeRw}}", self.id))
        return 0

    async def _before_close(self) -> None:
        if self._project:
            await self._project.close()

    async def _after_close(self, exited_cleanly: bool) -> None:
        if not exited_cleanly and not self._project:
            # Ignore errors: usually the container no longer exists, for example after a failed start.
            with contextlib.suppress(BoxError):
                await self._engine.call("rm", "--force", self.id)
