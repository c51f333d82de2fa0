"""A worker's endpoints and accounts, and the loop that keeps them in step with the rest of the fleet."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import aiohttp

from ....configs.agent import ClientConfig
from ....configs.endpoint import EndpointConfig
from ....configs.errors import UsageError
from ....pipeline.prices import cost_at, listed_pricing
from ....pipeline.redis.call_reports import AccountReport, Limits
from ....pipeline.redis.calls import CallsClient
from ....pipeline.redis.control import poll_seconds
from ....pipeline.redis.store import Store
from ....pipeline.spend import Spend
from ....schemas.job import RunSpec
from ...clock import AgentClock
from ..apis.base import EndpointApi
from ..health_check import check_health
from ..pacing import StreamPacer
from ..provider import make_provider
from . import outages
from .account import Account
from .caller import Caller
from .endpoint import Endpoint
from .meter import Prices
from .queue import CallQueue

log = logging.getLogger(__name__)

SYNC_SECONDS = 0.25
"""How often a worker that makes calls reports what they cost, and learns of a pause or a stop."""
LEAST_SYNC_SECONDS = 0.004
LATE_SECONDS = 0.5
KEPT_IDLE = 256
"""How many accounts, and how many endpoints, are kept when nobody uses them."""


class Origin(NamedTuple):
    """The rollout that calls are made for."""

    spec: RunSpec | None = None
    task: Hashable = None
    started: float | None = None
    clock: AgentClock | None = None


class Retrying(NamedTuple):
    timeout: float
    retries: int
    patience: float


class Endpoints:
    """Without a client, the limits hold for this process alone, and are kept in an in-process Redis."""

    def __init__(self, client: CallsClient | None = None) -> None:
        # No connection limit, because the number of sessions already bounds concurrency. No cookies, because rollouts
        # share this client and one rollout's cookies must not be sent with another's request.
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
        self.pacer = StreamPacer()
        self._client, self._is_shared = client, bool(client)
        self._endpoints: dict[str, Endpoint] = {}
        self._accounts: dict[str, Account] = {}
        self._forgotten = Spend()
        self._callers: set[Caller] = set()
        self._watchers: dict[tuple[Endpoint, Account], asyncio.Task[None]] = {}
        self._sync_wanted = asyncio.Event()
        self._syncing = asyncio.create_task(self._keep_in_step())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        checks = [check for endpoint in self._endpoints.values() for check in endpoint.health_checks.values()]
        for task in (tasks := [self._syncing, *self._watchers.values(), *checks]):
            task.cancel()
        await asyncio.wait(tasks)
        await self.http.close()
        if self._client and not self._is_shared:
            await self._client.store.close()
        elif self._client and self.unreported():
            self._client.store.patient = False
            with contextlib.suppress(UsageError):
                await self._client.sync(self.unreported(), [])

    async def connect(
        self,
        config: EndpointConfig,
        model: str,
        retrying: Retrying,
        origin: Origin,
        headers: Mapping[str, str] = {},
        urls: list[str] | None = None,
    ) -> Caller:
        """Return a new Caller. Raises NotInstalled if a variable that the config names is unset or unusable.

        `headers` are sent unless the config has others of their names. `urls` replace the config's.
        """
        provider = make_provider(self.http, config, retrying.timeout, retrying.retries)
        provider = replace(provider, headers={**headers, **provider.headers})
        endpoint = self._endpoint_for(config, model)
        if config.price:
            prices = Prices(partial(cost_at, config.price), None)
        else:
            if config.provider not in endpoint.listed_pricings:
                endpoint.listed_pricings[config.provider] = await asyncio.to_thread(listed_pricing, config, model)
            prices = Prices(None, endpoint.listed_pricings[config.provider])
        return Caller(
            self,
            endpoint,
            self._account_for(origin.spec),
            model,
            {url: replace(provider, base_url=url) for url in urls or config.urls},
            Limits.of(config),
            prices,
            retrying.retries,
            retrying.patience,
            origin.task,
            origin.started or time.time(),
            origin.clock or AgentClock(),
            trains=isinstance(config, ClientConfig) and config.type == "train",
        )

    def add(self, caller: Caller) -> None:
        endpoint, account = caller.endpoint, caller.account
        if self._is_shared and not endpoint.is_in_use:
            endpoint.queue.state.is_open = False
            self._sync_wanted.set()
        # A rollout starts only in a run that is going on, so a stop that this worker knows of has been lifted.
        if self._is_shared and (not account.is_in_use or (account.state.stop and not caller.is_check)):
            account.forget_state()
            self._sync_wanted.set()
        self._callers.add(caller)
        endpoint.callers += 1
        account.callers += 1

    def remove(self, caller: Caller) -> None:
        if caller in self._callers:
            self._callers.remove(caller)
            for shared in (caller.endpoint, caller.account):
                shared.callers, shared.used_at = shared.callers - 1, time.monotonic()

    async def check_health(self, caller: Caller, api: EndpointApi) -> None:
        await check_health(caller, api)

    def watch(self, caller: Caller) -> None:
        """Watch the endpoint's hold for the caller's run, unless that is being done."""
        if (key := (caller.endpoint, caller.account)) not in self._watchers:
            checker = caller.for_check()
            self._watchers[key] = asyncio.create_task(outages.watch(checker))
            self._watchers[key].add_done_callback(lambda _: (self._watchers.pop(key), checker.close()))

    def unreported(self) -> list[AccountReport]:
        in_use = (it for it in self._accounts.values() if it.is_in_use) if self._is_shared else ()
        return [report for account in in_use if (report := account.unreported())]

    def spend(self) -> Spend:
        """Return what all the calls of this worker have cost. It may be called from another thread."""
        return sum((account.spend for account in list(self._accounts.values())), self._forgotten)

    def waiting_calls(self) -> int:
        return sum(endpoint.queue.waiting for endpoint in list(self._endpoints.values()))

    def _endpoint_for(self, config: EndpointConfig, model: str) -> Endpoint:
        if (name := config.id_for(model)) not in self._endpoints:
            # A trainer may name a new model, such as an adapter, at every step.
            for key in [key for key, it in self._endpoints.items() if it.used_at > 0 and not it.is_in_use][:-KEPT_IDLE]:
                del self._endpoints[key]
            queue = CallQueue(name, self._sync_wanted.set, self._is_shared)
            self._endpoints[name] = Endpoint(f"{model} at {config.base_url}", queue)
        return self._endpoints[name]

    def _account_for(self, spec: RunSpec | None) -> Account:
        run, uid, cap = (spec.name, spec.uid, spec.config.limits.max_cost) if spec else ("", "", None)
        if uid not in self._accounts:
            idle = [key for key, account in self._accounts.items() if not account.is_in_use]
            for key in idle[: max(0, len(idle) - KEPT_IDLE)]:
                self._forgotten += self._accounts.pop(key).spend
            self._accounts[uid] = Account(run, uid, cap, self._sync_wanted.set if self._is_shared else None)
        return self._accounts[uid]

    async def _keep_in_step(self) -> None:
        while True:
            self._sync_wanted.clear()
            try:
                wait = await self._sync()
            except Exception as error:
                # Held calls depend on this loop, so it outlives any error.
                log.log(logging.DEBUG if isinstance(error, UsageError) else logging.ERROR, "%r", error)
                wait = SYNC_SECONDS
                await asyncio.sleep(SYNC_SECONDS)
            await asyncio.sleep(LEAST_SYNC_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait and wait - LEAST_SYNC_SECONDS):
                    await self._sync_wanted.wait()

    async def _sync(self) -> float | None:
        """Exchange reports with Redis. Return the seconds until the next exchange, or None if nothing is in use."""
        accounts = [it for it in self._accounts.values() if self._is_shared and (it.is_in_use or it.unreported())]
        endpoints = [it for it in self._endpoints.values() if it.is_in_use]
        queues = [it.queue for it in endpoints if self._is_shared or it.queue.needs_redis]
        if not accounts and not queues:
            return None
        self._client = self._client or CallsClient(Store.in_process(), "local", "session")
        of_accounts, of_queues = [it.report() for it in accounts], [it.report(self._client.worker) for it in queues]
        began = time.monotonic()
        account_states, queue_states = await self._client.sync(of_accounts, of_queues)
        for account, report, state in zip(accounts, of_accounts, account_states, strict=True):
            account.apply(report, state)
        for queue, report, state in zip(queues, of_queues, queue_states, strict=True):
            queue.apply(report, state, time.monotonic() - began > LATE_SECONDS)
        for caller in list(self._callers) if any(queue.hold for queue in queues) else ():
            if caller.endpoint.queue.hold and caller.api and caller.waits and caller.account.may_call:
                self.watch(caller)
        paused = [poll_seconds(seconds) for it in accounts if (seconds := it.paused_seconds) is not None]
        return min([SYNC_SECONDS, *paused, *(it.state.wait or 0.02 for it in queues if it.waiting)])
