"""Plans all the runs that a config asks for, and prepares Redis for those of a sweep."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ..configs.errors import UsageError
from ..configs.loading import ConfigSource
from ..configs.sweep import load_combinations
from ..schemas.job import RunSpec, SweepPlace
from .plan import Plan
from .producer import refuse_changes
from .redis.producer_client import ProducerClient
from .redis.specs import fetch_spec
from .redis.status import find_run
from .redis.store import Store
from .redis.sweeps import find_sweep, set_spending
from .results.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Plans:
    """The runs of a sweep, or the single run of a config that has none."""

    name: str
    runs: list[Plan]
    is_sweep: bool

    @classmethod
    def load(cls, source: ConfigSource, overrides: Mapping[str, str] | None = None) -> Self:
        name, combinations, config_dir = load_combinations(source, overrides or {})
        plans = cls(name, [], is_sweep=bool(combinations[0].labels))
        for combination in combinations:
            with plans.naming(combination.config.name):
                plans.runs.append(plan := Plan(combination.config, config_dir))
            place = SweepPlace(name=name, values=combination.labels, digest=combination.digest)
            plan.spec.sweep = place if plans.is_sweep else None
        return plans

    @property
    def total(self) -> int:
        return sum(plan.total for plan in self.runs)

    def describe(self) -> str:
        runs, rollouts = (
            f"{n} {noun}{'s' * (n != 1)}" for n, noun in ((len(self.runs), "run"), (self.total, "rollout"))
        )
        return f"Sweep {self.name}: {runs}, {rollouts}" if self.is_sweep else f"Run {self.name}: {rollouts}"

    @contextlib.contextmanager
    def naming(self, run: str) -> Iterator[None]:
        """Say in an error which of a sweep's runs it is about."""
        try:
            yield
        except UsageError as error:
            if self.is_sweep and type(error) is UsageError and run not in str(error):
                raise UsageError(f"in the sweep's run {run}: {error}") from None
            raise


async def prepare_sweep(store: Store, plans: Plans, folders: Sequence[RunFolder] | None, fresh: bool) -> None:
    """Call this before submitting the runs. If one of them cannot be submitted, it raises before any is changed.

    `folders` are the sweep's, old and new, if they are known. What they have spent counts against its cap.
    """
    if not plans.is_sweep:
        return
    planned = {plan.spec.name: plan for plan in plans.runs}
    for name in planned:
        if status := await find_run(store, name):
            refuse_other_owner(name, status.sweep, plans.name)
    earlier = await find_sweep(store, plans.name)
    stored = await asyncio.to_thread(lambda: {it: spec for it in folders or () if (spec := it.find_spec())})
    if fresh:
        for status in earlier:
            await ProducerClient(store, status.name, status.uid).delete()
    else:
        queued = [await fetch_spec(store, status.name, status.uid) for status in earlier]
        _refuse_renaming(plans, [*stored.values(), *filter(None, queued)])
        by_name = {folder.files.name: folder for folder in folders or ()}
        for name, plan in planned.items():
            await refuse_changes(store, plan, by_name.get(name))
        if others := [it.name for it in earlier if it.name not in planned and not it.is_over]:
            log.warning("Redis also has the sweep's unfinished %s; `rollstream cancel` stops a run", ", ".join(others))
    if folders is not None:
        spent = await asyncio.to_thread(lambda: {spec.name: it.read_spend(spec.uid).usd for it, spec in stored.items()})
        await set_spending(store, plans.name, spent)


def refuse_other_owner(run: str, owner: str, sweep: str) -> None:
    if owner and owner != sweep:
        raise UsageError(f"the sweep {owner} already has a run named {run}; give this sweep or that value another name")


def _refuse_renaming(plans: Plans, earlier: Sequence[RunSpec]) -> None:
    """Under another name, a combination would be paid for again, or would take over another one's results."""
    names = {(spec.sweep.digest, spec.name) for spec in earlier if spec.sweep}
    for spec in (plan.spec for plan in plans.runs):
        before = sorted(name for digest, name in names if spec.sweep and digest == spec.sweep.digest)
        if before and spec.name not in before:
            raise UsageError(
                f"the values of the sweep's run {before[0]} would now be named {spec.name}; restore the order of the "
                "axes and their values, keep the name with a `label`, or add --fresh to start over"
            )
