"""Plans all the runs that a config asks for, and prepares Redis for those of a sweep."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ..configs.errors import UsageError
from ..configs.loading import ConfigSource
from ..configs.sweep import load_combinations
from ..schemas.job import SweepPlace
from .plan import Plan
from .redis.producer_client import ProducerClient
from .redis.store import Store
from .redis.sweeps import find_sweep, set_spending
from .results.folder import RunFolder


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
            plan.spec.sweep = SweepPlace(name=name, values=combination.labels) if plans.is_sweep else None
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


async def prepare_sweep(store: Store, plans: Plans, folders: Sequence[RunFolder] | None, fresh: bool) -> list[Plan]:
    """Call this before submitting the runs, which it returns in the order to submit them in.

    `folders` are those that the sweep already has, if they are known. What they have spent counts against its cap.
    """
    if not plans.is_sweep:
        return plans.runs
    earlier = await find_sweep(store, plans.name)
    for status in earlier if fresh else ():
        await ProducerClient(store, status.name, status.uid).delete()
    if folders is not None:
        await set_spending(store, plans.name, await asyncio.to_thread(_spent_by_run, folders))
    # If a run cannot resume, that shows before any new one starts with other settings than the rest.
    begun = {status.name for status in earlier} | {folder.files.name for folder in folders or ()}
    return sorted(plans.runs, key=lambda plan: plan.spec.name not in begun)


def _spent_by_run(folders: Sequence[RunFolder]) -> dict[str, float]:
    return {folder.files.name: folder.read_spend(folder.read_spec().uid).usd for folder in folders}
