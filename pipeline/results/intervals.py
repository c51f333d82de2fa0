"""Confidence intervals and tests for means of bounded values, which stay valid at the ends of the range.

The mean is taken with random weights (the Bayesian bootstrap), after one imagined value has been added at the end of
the range that speaks against the claim. This is Gaffke's bound. For values of 0 and 1 it is the Clopper-Pearson
interval, and for differences of such values it is McNemar's exact test. With many values it nears Student's.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean

LEVEL = 0.05
GRID = 128
_NORMAL = NormalDist()

Counts = Mapping[float, float]


def mean_interval(values: Sequence[float], lowest: float, highest: float) -> list[float] | None:
    """Return a 95% interval for the mean of values that lie in the range, or None if there are fewer than two."""
    if len(values) < 2 or not 0 < (width := highest - lowest) < math.inf:
        return None
    counts = _count([(value - lowest) / width for value in values])
    low, high = _lower_bound(counts), 1 - _lower_bound({1 - value: count for value, count in counts.items()})
    return [max(lowest, lowest + width * low), min(highest, lowest + width * high)]


def difference_interval(differences: Sequence[float], widest: float) -> list[float] | None:
    """Return a 95% interval for the mean of paired differences. `widest` is the largest that is possible.

    If the difference is real by `p_value`, the end nearer to 0 is that test's, so that the two agree.
    """
    if not (interval := mean_interval(differences, -widest, widest)) or p_value(differences) >= LEVEL:
        return interval
    reach = max(map(abs, differences))
    low, high = mean_interval(differences, -reach, reach) or interval
    return [low, interval[1]] if fmean(differences) > 0 else [interval[0], high]


def p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of a true mean difference of 0.

    Between equal runs a loss is as likely as a gain of its size, so the imagined difference is only as large as the
    largest one seen. A small but steady gain can then show as real.
    """
    if not (reach := max(map(abs, differences), default=0)):
        return 1.0
    scale = math.copysign(reach, fmean(differences))
    counts = _count([value / scale for value in differences if value])
    return min(1.0, 2 * _chance_at_most({**counts, -1.0: counts.get(-1.0, 0) + 1}, 0))


def adjust(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values: under 0.05, the chance of any false finding among them all is at most that."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, (len(p_values) - place) * p_values[index]))
    return adjusted


def _count(values: Sequence[float]) -> Counts:
    """Count equal values. If there are many different ones, each is shared between the nearest two of a grid."""
    counts = Counter(round(value, 12) for value in values)
    if len(counts) <= GRID:
        return counts
    low, step = min(counts), (max(counts) - min(counts)) / GRID
    shares = [0.0] * (GRID + 2)
    for value, count in counts.items():
        index, part = divmod((value - low) / step, 1)
        shares[int(index)] += count * (1 - part)
        shares[int(index) + 1] += count * part
    return {round(low + index * step, 12): share for index, share in enumerate(shares) if share > 1e-6}


def _lower_bound(counts: Counts) -> float:
    """Return the lower end of the interval, for values from 0 to 1."""
    counts = {**counts, 0.0: counts.get(0.0, 0) + 1}
    low, high = 0.0, fmean(counts, list(counts.values()))
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if _chance_at_most(counts, middle) < LEVEL / 2 else (low, middle)
    return low


def _chance_at_most(counts: Counts, mean: float) -> float:
    """Return the chance that the randomly weighted mean is at most `mean`.

    That is the chance that the sum of (value - mean) times an exponential variable is negative, which the saddlepoint
    formula of Lugannani and Rice gives to within a few percent of itself.
    """
    terms = [(value - mean, count) for value, count in counts.items()]
    least, most = min(terms)[0], max(terms)[0]
    if least >= 0 or most <= 0:
        return float(most <= 0)
    # Newton's method, kept within the bracket, finds where the cumulant generating function is flat.
    low, high, point, curve = 1 / least, 1 / most, 0.0, 0.0
    for _ in range(200):
        slope = sum(count * term / (1 - point * term) for term, count in terms)
        curve = sum(count * (term / (1 - point * term)) ** 2 for term, count in terms)
        if slope * slope < 1e-16 * curve:
            break
        low, high = (point, high) if slope < 0 else (low, point)
        point = step if low < (step := point - slope / curve) < high else (low + high) / 2
    root = math.sqrt(max(0.0, 2 * sum(count * math.log1p(-point * term) for term, count in terms)))
    if root < 1e-3:
        return 0.5
    root = math.copysign(root, point)
    tail = math.erfc(-root / math.sqrt(2)) / 2
    return min(1.0, max(0.0, tail + _NORMAL.pdf(root) * (1 / root - 1 / (point * math.sqrt(curve)))))
