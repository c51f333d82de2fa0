"""The statistics, against computations that share no code with them."""

import itertools
import random

import numpy as np
import pytest

from rollstream.pipeline.results.comparison import compare
from rollstream.pipeline.results.report import Report
from rollstream.pipeline.results.statistics import Tally

from ..support.report import save


def random_outcomes(seed, values=(0, 1, 1, None)):
    rng = random.Random(seed)
    return [[rng.choice(values) for _ in range(5)] for _ in range(30)] + [[None] * 5]


def scored(outcomes):
    return [kept for scores in outcomes if (kept := [score for score in scores if score is not None])]


def by_random_weights(values, lowest, highest):
    weights = np.random.default_rng(0).dirichlet(np.ones(len(values) + 1), 30_000)
    return [np.quantile(weights @ [*values, end], level) for end, level in ((lowest, 0.025), (highest, 0.975))]


@pytest.mark.parametrize("seed", range(4))
def test_the_figures_agree_with_scipy_and_with_enumeration(tmp_path, seed):
    from scipy import stats

    outcomes = random_outcomes(seed, (0, 0.25, 1, 1, None))
    figures = Report(save(tmp_path / "run", outcomes), by="kind").figures()
    tasks = scored(outcomes)
    means = [np.mean(scores) for scores in tasks]
    assert (
        figures["reward"]
        == figures["rewards"]["r"]
        == pytest.approx({"mean": np.mean(means), "stderr": stats.sem(means)})
    )
    assert figures["reward_interval"] == pytest.approx(by_random_weights(means, 0, 1), abs=0.003)
    for k in range(1, max(map(len, tasks)) + 1):
        draws = [list(itertools.combinations([s == 1 for s in scores], k)) for scores in tasks if len(scores) >= k]
        for key, passes in (("pass_at_k", any), ("pass_all_k", all)):
            assert figures[key][str(k)] == pytest.approx(np.mean([np.mean(list(map(passes, task))) for task in draws]))
        assert figures["tasks_at_k"][str(k)] == len(draws)
    grid = np.array(outcomes, dtype=float)
    assert figures["reward_range"] == pytest.approx([np.nan_to_num(grid, nan=fill).mean() for fill in (0, 1)])
    assert (figures["rollouts"], figures["errors"], figures["tasks"]) == (155, np.isnan(grid).sum(), 31)
    assert [(cause["type"], cause["count"]) for cause in figures["errors_by_cause"]] == [
        ("AgentCrashed", figures["errors"])
    ]
    odd = [np.mean(scores) for scores in scored(outcomes[1::2])]
    assert figures["by"]["values"]["odd"]["reward"] == pytest.approx({"mean": np.mean(odd), "stderr": stats.sem(odd)})
    assert figures["metrics"]["size"]["mean"] == pytest.approx(np.flatnonzero(~np.isnan(grid).all(axis=1)).mean())
    assert figures["tokens"] == {"input": 775, "cached": 310, "output": 5 * sum(range(31))}
    assert figures["seconds"] == {"agent": {"mean": 16, "median": 16, "p95": 30, "max": 31}}


def test_a_comparison_is_paired_by_task(tmp_path):
    first, second = random_outcomes(1), random_outcomes(2)
    second[0] = [None] * 5
    figures = compare(Report(save(tmp_path / "a", first)), Report(save(tmp_path / "b", second)))
    pairs = {
        str(n): [np.mean(*scored([side])) for side in pair]
        for n, pair in enumerate(zip(first, second, strict=True))
        if len(scored(pair)) == 2
    }
    before, after = np.array(list(pairs.values())).T
    assert figures["difference"]["mean"] == pytest.approx((after - before).mean())
    assert figures["difference"]["interval"] == pytest.approx(by_random_weights(after - before, -1, 1), abs=0.005)
    assert {task["task"] for task in figures["changed"]} == {task for task, (a, b) in pairs.items() if a != b}
    assert (figures["paired_tasks"], figures["unpaired_tasks"]) == (29, 2)


@pytest.mark.parametrize(("last", "expected"), [(1, {"1": 0.75, "2": 1}), (3, {})])
def test_pass_at_k_does_not_depend_on_the_order_of_results(last, expected):
    results = [("a", "scored", 2, 2), ("a", "scored", 1, 2), ("b", "scored", last, 1), ("c", "error", None, 0)]
    figures = []
    for order in itertools.permutations(results):
        tally = Tally()
        for result in order:
            tally.add(*result)
        figures.append(tally.details())
    assert figures == figures[:1] * 24
    assert figures[0]["pass_at_k"] == expected


def test_figures_that_would_mislead_are_absent(tmp_path):
    def figures(name, outcomes, weight=1.0):
        return Report(save(tmp_path / name, outcomes, weight)).figures()

    failed = figures("failed", [[None], [None]])
    assert (failed["reward"], failed["pass_at_k"], failed["reward_range"]) == ({"mean": None, "stderr": None}, {}, None)
    assert figures("single", [[1, 0]])["reward"] == {"mean": 0.5, "stderr": None}
    assert figures("unbounded", [[7], [1]])["pass_at_k"] == {}
    assert figures("weighted", [[1], [0.5]], weight=2)["pass_at_k"] == {"1": 0.5}
