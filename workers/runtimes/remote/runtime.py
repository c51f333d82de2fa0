"""The prime, modal and kubernetes runtimes."""

import asyncio
import contextlib
import math
import os
import sys
import uuid
from typing import Any

from ....configs.runtime import RemoteConfig, RuntimeConfig
from ....pipeline.tasks.dockerfile import Dockerfile
from ....pipeline.tasks.packing import BUILT_IMAGES
from ...clock import AgentClock
from ...failures import BoxError, Failure, Unsupported
from ...host.process import uninterrupted
from ..kit.building import kit_for
from ..kit.contents import Kit, code_path
from ..limits.chosen import Limits, Obstacles, refuse_unenforced
from ..limits.counters import read_usage
from ..proxies import proxies_in
from ..supervised import DEFAULT_WORKDIR, SUPERVISOR, SUPERVISOR_OPTIONS, WAITING, Supervised
from ..supervisor_client import SupervisorClient
from . import scripts
from .account import Account, OwnedBox
from .accounts import Accounts, workers_accounts
from .link import Link
from .provider import BoxSpec, Gone, Stream, new_provider

DEFAULT_IMAGE = "python:3.11-slim"
DEFAULT_ARCH = "amd64"
LONGEST_DEFAULT_LIFETIME = 86400
SET_UP_SECONDS = 600


class RemoteRuntime(Supervised[SupervisorClient]):
    config_type = RemoteConfig
    config: RemoteConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    # A wait for a quota is no part of the set-up, so `start` has time limits of its own.
    extra_start_seconds = 10**9
    _kit: Kit
    _account: Account

    def __init__(self, config: RuntimeConfig) -> None:
        self._link = Link(self._attach, self._why_gone)
        super().__init__(config, self._link.supervisor)
        self.id = self._name = f"rollstream-{uuid.uuid4().hex[:16]}"
        self.arch = getattr(config, "arch", None) or DEFAULT_ARCH
        self._accounts = workers_accounts.get() or Accounts()
        self._open = contextlib.AsyncExitStack()
        self._dockerfile = Dockerfile()
        self._variables: dict[str, str] = {}
        self._images_user = "0"
        self._gone: Gone | None = None

    def obstacles(self) -> Obstacles:
        return new_provider(self.config).obstacles

    def check_host(self) -> None:
        new_provider(self.config).check_key()
        refuse_unenforced(self.config, self.obstacles())

    async def prepare(self) -> None:
        config, plan = self.config, self.plan
        if plan.compose:
            raise Unsupported(f"the {config.type} runtime runs no compose file; use docker or podman")
        async with self._accounts.use(config) as account:
            self._limits = Limits.choose(config, plan, account.provider.obstacles)
            self._kit = await kit_for(plan.needs, plan.hidden, self.arch or DEFAULT_ARCH)
            name = plan.image or config.image or DEFAULT_IMAGE
            build = plan.build if name.startswith(f"{BUILT_IMAGES}:") else None
            self._image = await account.image(name, build, config, plan.build_seconds)
        self._dockerfile = Dockerfile.of(plan.build) if plan.build else self._dockerfile
        network = plan.network if config.network is None else config.network
        self.config = config.model_copy(update={"image": name, "network": network, **self._limits.recorded()})

    async def start(self) -> None:
        if not hasattr(self, "_image"):
            await self.prepare()
        account = self._account = await self._open.enter_async_context(self._accounts.use(self.config, creates=True))
        try:
            is_shared = await account.share(self._kit, self._spec(None))
            box = OwnedBox(account, self._spec(self._kit.digest if is_shared else None))
            self._open.push_async_callback(box.remove)
            images_user = await box.start()
            self.id = box.id
            if not is_shared:
                await box.upload(self._kit)
            self._open.push_async_callback(self._link.close)
            self._link.open()
            async with asyncio.timeout(SET_UP_SECONDS):
                await self._set_up(images_user)
        except TimeoutError:
            raise BoxError(f"the box took over {SET_UP_SECONDS} s to take the agent's files") from None
        except Failure:
            account.forget()
            if self._link.denial:
                raise self._link.denial from None
            raise

    def _spec(self, kit: str | None) -> BoxSpec:
        config, plan = self.config, self.plan
        kind, _, count = (config.gpu or "").partition(":")
        kind, count = ("", kind) if kind.isdigit() else (kind, count)
        # The agent's clock stops during outages and pauses, so a box needs more than its time limits.
        by_limits = min(2 * (plan.seconds or math.inf) + 3600, LONGEST_DEFAULT_LIFETIME)
        return BoxSpec(
            config,
            self._name,
            plan.run,
            self._image,
            self._limits,
            gpus=int(count) if count else plan.gpus or int(bool(kind)),
            gpu_type=kind or None,
            network=bool(config.network),
            network_changes=plan.network_changes,
            lifetime=math.ceil(config.lifetime or by_limits),
            start_seconds=plan.build_seconds,
            kit=kit,
        )

    async def _set_up(self, images_user: str | None) -> None:
        call, config, plan = self._supervisor.call, self.config, self.plan
        # Calls that are made together share a round trip, and are carried out in order.
        calls = [call("describe"), call("link", self._kit.links if plan.needs.code else {})]
        calls += [call("copy", folder, None, entries) for folder, entries in self._kit.mounts.items()]
        uid, folder, *variables = os.fsdecode((await asyncio.gather(*calls))[0]).split("\0")
        self._variables = {name: value for name, _, value in (it.partition("=") for it in variables)}
        self._inherited = proxies_in(variables)
        self._images_user = self._dockerfile.user or images_user or uid
        if not config.network:
            await self._account.provider.confirm_network(self._supervisor, self._variables, False)
        await self.become(None)
        # A program starts in the image's WORKDIR, or else in a folder that is no place for a workspace.
        images = self._dockerfile.workdir or (None if folder in ("/", self._variables.get("HOME")) else folder)
        workdir = config.workdir or plan.workdir or images or (folder if plan.last_workdir else DEFAULT_WORKDIR)
        self.workspace, self.config = await self._make_dirs(workdir), config.model_copy(update={"workdir": workdir})
        if plan.runs_entrypoint and self._dockerfile.entrypoint:
            await self.open_process([*self._dockerfile.entrypoint, *WAITING], {}, lambda _: None, lambda _: None)
        if plan.user:
            await self.become(plan.user)

    async def _attach(self, may_start: bool) -> Stream:
        supervisor = [self.host_program(sys.executable), *SUPERVISOR_OPTIONS, self.host_path(SUPERVISOR)]
        with self._account.explaining():
            return await self._account.provider.run(self.id, scripts.attach_command(supervisor, self._name, may_start))

    async def _why_gone(self) -> str | None:
        with self._account.explaining():
            self._gone = await self._account.provider.why_gone(self.id)
        return self._gone.reason if self._gone else None

    def host_path(self, path: str) -> str:
        return code_path(path)

    def host_program(self, path: str) -> str:
        return self._kit.programs[path]

    def stop_while_unreachable(self, clock: AgentClock) -> None:
        self._link.clocks.append(clock)

    async def catch_up(self) -> None:
        await self._supervisor.call("describe")

    async def become(self, user: str | None) -> None:
        home = self._variables.get("HOME", "/")
        await self._become(
            user or self._images_user, home if home.startswith("/") and home not in ("/", "/root") else None
        )

    async def set_network(self, connected: bool) -> None:
        with self._account.explaining():
            await self._account.provider.set_network(self.id, connected)
        await self._account.provider.confirm_network(self._supervisor, self._variables, connected)

    async def usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {}
        if self._variables and self._account.provider.shows_control_group:
            usage = read_usage(await self._read_own_control_group(), self._limits)
        if self._gone and self._gone.limit and getattr(self._limits, self._gone.limit):
            usage["limits_met"] = [self._gone.limit]
        return usage | ({"not_enforced": self._limits.not_enforced} if self._limits.not_enforced else {})

    async def close(self) -> None:
        await uninterrupted(self._open.aclose())
