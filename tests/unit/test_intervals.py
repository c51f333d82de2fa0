"""Intervals and tests, against scipy's exact ones and by simulation."""

import functools
import itertools

import numpy as np
import pytest

from rollstream.pipeline.results.intervals import adjust, difference_interval, mean_interval, p_value


@pytest.mark.parametrize(("passes", "tasks"), [(0, 2), (8, 10), (10, 10), (1, 30), (50, 100), (997, 1000)])
def test_for_rewards_of_0_and_1_it_is_the_clopper_pearson_interval(passes, tasks):
    from scipy import stats

    exact = stats.binomtest(passes, tasks).proportion_ci()
    interval = mean_interval([1.0] * passes + [0.0] * (tasks - passes), 0, 1)
    assert interval == pytest.approx(list(exact), abs=0.01 * (exact.high - exact.low))
    assert 0 <= interval[0] < interval[1] <= 1


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (5, 0), (6, 0), (2, 10), (7, 7), (40, 22), (30, 0)])
def test_for_their_differences_it_is_mcnemars_exact_test(wins, losses):
    from scipy import stats

    differences = [1.0] * wins + [-1.0] * losses + [0.0] * 50
    p, (low, high) = p_value(differences), difference_interval(differences, 1)
    assert p == pytest.approx(stats.binomtest(wins, wins + losses).pvalue, rel=0.06)
    assert (p < 0.05) == (not low <= 0 <= high)


def test_with_many_values_it_is_close_to_students():
    from scipy import stats

    values = np.random.default_rng(0).uniform(-3, 7, 5000)
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(list(values), -3, 7) == pytest.approx(list(student), abs=0.02 * (student.high - student.low))


def test_equal_values_do_not_give_certainty_but_a_steady_gain_is_real():
    assert mean_interval([1.0] * 10, 0, 1) == pytest.approx([0.69, 1], abs=0.005)
    assert difference_interval([0.0] * 10, 1) == pytest.approx([-0.31, 0.31], abs=0.005)
    assert difference_interval([0.01] * 10, 1)[0] > 0
    assert (p_value([0.0] * 10), p_value([0.01] * 10) < 0.01, mean_interval([0.5], 0, 1)) == (1, True, None)


def test_holms_adjustment():
    assert adjust([0.04, 0.01, 0.5, 0.011]) == pytest.approx([0.08, 0.04, 0.5, 0.04])


def task_means(rng, kind, mean, shape):
    """Tasks' mean rewards, from 0 to 1, whose true mean is `mean`."""
    if kind == "one rollout":
        return rng.binomial(1, mean, shape).astype(float)
    if kind == "four rollouts":  # Some tasks are much harder than others.
        return rng.binomial(4, rng.beta(mean, 1 - mean, shape)) / 4
    return rng.beta(2 * mean, 2 * (1 - mean), shape).round(1 if shape[-1] > 10 else 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one rollout", "four rollouts", "partial credit"])
def test_intervals_hold_their_coverage_near_0_and_1(kind):
    rng, trials, coverages = np.random.default_rng(1), 200, []
    of_mean = functools.cache(lambda values: mean_interval(values, 0, 1))
    of_difference = functools.cache(lambda values: difference_interval(values, 1))
    for mean, tasks in itertools.product((0.02, 0.5, 0.9, 0.99), (5, 30, 200)):
        first, second = (task_means(rng, kind, it, (trials, tasks)) for it in (mean, 0.97))
        # Rounding moves a true mean a little, so it is taken from a large sample.
        truth, other = (task_means(rng, kind, it, (400_000 // tasks, tasks)).mean() for it in (mean, 0.97))
        for interval, samples, true in ((of_mean, first, truth), (of_difference, second - first, other - truth)):
            bounds = np.array([interval(tuple(sorted(sample.round(3).tolist()))) for sample in samples])
            assert bounds.min() >= (0 if interval is of_mean else -1)
            assert bounds.max() <= 1
            coverages.append(((bounds[:, 0] <= true) & (true <= bounds[:, 1])).mean())
    # Of 200 trials, a true coverage of 95% gives under 90% about once in a thousand.
    assert min(coverages) >= 0.9, coverages


@pytest.mark.slow
def test_twelve_equal_runs_rarely_show_any_real_difference():
    rng, plain, adjusted = np.random.default_rng(2), [], []
    for _ in range(150):
        runs = rng.binomial(2, rng.beta(1, 1, 100), (12, 100)) / 2
        p_values = [p_value((first - second).tolist()) for first, second in itertools.combinations(runs, 2)]
        plain.append(min(p_values) < 0.05)
        adjusted.append(min(adjust(p_values)) < 0.05)
    assert np.mean(adjusted) <= 0.05 < 0.3 < np.mean(plain)
