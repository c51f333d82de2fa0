"""A worker's use of one account at a provider: it creates boxes in turn, shares images and kits, and removes boxes."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from ....configs.runtime import RemoteConfig
from ....schemas.encoding import encode
from ....schemas.tree import Tree
from ...failures import BoxDenied, BoxError, Failure
from ...host.process import uninterrupted, within
from ..kit.contents import Kit
from . import scripts
from .provider import BoxSpec, Listed, NoCapacity, Provider, fingerprint, new_provider
from .quota import Quota

log = logging.getLogger(__name__)

ACCOUNT_KEYS = {"type", "context", "namespace"}
"""The keys of a config that choose the account."""
CREATE_SECONDS = 30
"""How long a cancelled rollout waits to learn the id of a box that it has asked for."""
REMOVE_PAUSES = (0.5, 1, 2, 4, 8, 15)
UPLOAD_PAUSES = (0.5, 2, 5, 10)
FAILURE_KEPT_SECONDS = 60
UNSHARED_SECONDS = 300

Pace = Callable[["Account", float], Awaitable[float]]
"""Takes a turn to create a box, at that many a second, and returns the seconds until it comes."""


class Account:
    def __init__(self, config: RemoteConfig, pace: Pace) -> None:
        self.provider: Provider = new_provider(config)
        self.table = encode(config.model_dump(include=ACCOUNT_KEYS)).decode()
        self.owner = secrets.token_hex(8)
        self.fingerprint = ""
        self.quota = Quota()
        self.may_have_leaked = False
        self.pace = pace
        self._locks: dict[str, asyncio.Lock] = {}
        self._images: dict[str, str] = {}
        self._failed_images: dict[str, tuple[Failure, float]] = {}
        self._shared_kits: set[str] = set()
        self._unshared_until = 0.0

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Replace the SDK's errors with our own."""
        try:
            yield
        except Failure:
            raise
        except Exception as error:
            failure = self.provider.explain(error)
            message = f"{self.provider.config.type}: {failure}"
            raise type(failure)(self.provider.without_keys(message)) from None

    async def open(self) -> None:
        self.provider.check_key()
        with self.explaining():
            self.fingerprint = fingerprint([self.provider.config.type, *await self.provider.open()])

    async def image(self, name: str, build: Tree | None, config: RemoteConfig, seconds: float) -> str:
        key = f"{name} {getattr(config, 'arch', None)}"
        async with self._locks.setdefault(key, asyncio.Lock()):
            if (failed := self._failed_images.get(key)) and time.monotonic() < failed[1]:
                raise type(failed[0])(str(failed[0]))
            try:
                async with asyncio.timeout(seconds):
                    while key not in self._images:
                        try:
                            with self.explaining():
                                self._images[key] = await self.provider.image(name, build, config)
                        except NoCapacity:
                            await asyncio.sleep(5)
            except (TimeoutError, BoxError) as error:
                failure = error if isinstance(error, BoxError) else BoxError(f"the image took over {seconds:g} s")
                self._failed_images[key] = failure, time.monotonic() + FAILURE_KEPT_SECONDS
                raise failure from None
            return self._images[key]

    def forget(self) -> None:
        """Look for images and kits again at their next use, since a user may have removed them."""
        self._images.clear()
        self._shared_kits.clear()

    async def share(self, kit: Kit, spec: BoxSpec) -> bool:
        """Make sure that the provider has the kit. Return False if each box must be sent its own."""
        async with self._locks.setdefault(kit.digest, asyncio.Lock()):
            if kit.digest in self._shared_kits:
                return True
            if not self.provider.can_share_kits() or time.monotonic() < self._unshared_until:
                return False
            with self._or_stop_sharing():
                if await self.provider.find_kit(kit.digest):
                    self._shared_kits.add(kit.digest)
            if kit.digest not in self._shared_kits and time.monotonic() >= self._unshared_until:
                await self._fill(kit, spec)
            return kit.digest in self._shared_kits

    @contextlib.contextmanager
    def _or_stop_sharing(self) -> Iterator[None]:
        try:
            with self.explaining():
                yield
        except Failure as problem:
            # If the key or the credit is at fault, the box's own creation says so.
            if not isinstance(problem, BoxDenied):
                log.warning("The agent is uploaded to each box, since it could not be shared: %s", problem)
            self._unshared_until = time.monotonic() + UNSHARED_SECONDS

    async def _fill(self, kit: Kit, spec: BoxSpec) -> None:
        plain = {"gpus": 0, "gpu_type": None, "network_changes": False, "lifetime": scripts.UNCLAIMED_SECONDS}
        box = OwnedBox(self, replace(spec, name=f"{spec.name}-kit", kit=kit.digest, fills_kit=True, **plain))
        try:
            await box.start()
            await box.upload(kit)
            with self._or_stop_sharing():
                await self.provider.save_kit(box.id, kit.digest)
                self._shared_kits.add(kit.digest)
        finally:
            with contextlib.suppress(Failure):
                await uninterrupted(box.remove())

    async def list(self, owner: str | None = None) -> Sequence[Listed]:
        with self.explaining():
            return await self.provider.list(owner)

    async def remove(self, boxes: Sequence[Listed]) -> None:
        with self.explaining():
            for start in range(0, len(boxes), 20):
                await asyncio.gather(*(self.provider.remove(box.id) for box in boxes[start : start + 20]))


class OwnedBox:
    """A box from the request for it until its removal."""

    def __init__(self, account: Account, spec: BoxSpec) -> None:
        self.id = ""
        self._account, self._provider = account, account.provider
        self._spec = replace(spec, owner=account.owner)
        self._request: asyncio.Task[str] | None = None
        """The latest request to create the box, unless the provider has refused it."""
        self._holder = asyncio.current_task()

    async def start(self) -> str | None:
        """Wait for a turn, create the box and wait until it runs. Return the image's user, if it is not ours."""
        await self._account.quota.acquire(self._holder, self._create)
        with self._account.explaining():
            return await self._provider.wait_until_running(self.id, self._spec)

    async def _create(self) -> None:
        account, rate = self._account, self._spec.config.creates_per_second or self._provider.creates_per_second
        await asyncio.sleep(await account.pace(account, rate))
        self._request = asyncio.create_task(self._provider.create(self._spec))
        try:
            with account.explaining():
                self.id = await asyncio.shield(self._request)
        except Failure as failure:
            if type(failure) is not BoxError:
                self._request = None
            raise

    async def upload(self, kit: Kit) -> None:
        archive = await kit.archive()
        for pause in (*UPLOAD_PAUSES, None):
            try:
                with self._account.explaining():
                    command = scripts.unpack_command(archive.stat().st_size, secrets.token_hex(4))
                    async with asyncio.timeout(scripts.SILENT_SECONDS):
                        stream = await self._provider.run(self.id, command)
                    try:
                        return await scripts.upload(stream, archive)
                    finally:
                        with contextlib.suppress(Exception):
                            await stream.close()
            except BoxError:
                with contextlib.suppress(Exception):
                    pause = None if await self._provider.why_gone(self.id) else pause
                if pause is None:
                    raise
                await asyncio.sleep(pause)

    async def remove(self) -> None:
        request, self._request = self._request, None
        if not request:
            return
        held, self.id = bool(self.id), self.id or await _id_from(request)
        try:
            for pause in (*REMOVE_PAUSES, None):
                try:
                    return await self._remove_once()
                except Failure as failure:
                    if pause is None or not isinstance(failure, BoxError):
                        self._account.may_have_leaked = True
                        raise
                    await asyncio.sleep(pause)
        finally:
            if held:
                self._account.quota.release(self._holder)

    async def _remove_once(self) -> None:
        with self._account.explaining():
            async with asyncio.timeout(CREATE_SECONDS):
                if self.id:
                    await self._provider.remove(self.id)
                else:
                    # The request may have been carried out all the same, even after this search.
                    self._account.may_have_leaked = True
                    owned = await self._account.list(self._account.owner)
                    await self._account.remove([box for box in owned if box.name == self._spec.name])


async def _id_from(request: "asyncio.Task[str]") -> str:
    if not await within(CREATE_SECONDS, request):
        request.cancel()
        await asyncio.wait([request])
    return "" if request.cancelled() or request.exception() else request.result()
