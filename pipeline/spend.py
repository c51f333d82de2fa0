"""What model calls have cost. Workers, Redis and a run's folder all count it in this form."""

import operator

import msgspec


class Spend(msgspec.Struct):
    usd: float = 0.0
    estimated_usd: float = 0.0
    """The part of `usd` for answers whose tokens the provider did not count."""
    priced_calls: int = 0
    unpriced_calls: int = 0
    """Calls that used tokens at an unknown price. With any, the whole cost is unknown."""

    def add(self, usd: float | None, is_estimated: bool = False) -> None:
        """Count one call. Its cost is None if the price is unknown."""
        if usd is None:
            self.unpriced_calls += 1
        else:
            self.priced_calls += 1
            self.usd += usd
            self.estimated_usd += usd if is_estimated else 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(*map(operator.add, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))

    @property
    def is_anything(self) -> bool:
        """Whether any call has cost money, or may have."""
        return bool(self.usd or self.unpriced_calls)

    @property
    def is_known(self) -> bool:
        return bool(self.priced_calls) and not self.unpriced_calls
