"""Ranking runs."""

import pytest

from rollstream.cli.conclusions import places, verdict
from rollstream.cli.leaderboard import describe_leaderboard
from rollstream.pipeline.results.comparison import compare
from rollstream.pipeline.results.leaderboard import Entry, leaderboard
from rollstream.pipeline.results.statistics import Tally
from rollstream.schemas.provenance import Provenance

from ..support.rollouts import make_spec


def entry(name, rewards, usd=None, content="a", file=None, tasks=None):
    """A run with one rollout of each task. None stands for an error. `content` and `file` stand for digests."""
    spec, tally = make_spec(), Tally()
    spec.tasks = tasks or len(rewards)
    spec.provenance = file and Provenance(version="1", task_files={f"{name}.jsonl": file})
    for task, reward in enumerate(rewards):
        tally.add(str(task), "error" if reward is None else "scored", reward, 1)
    hashes = {str(task): hash((content, task)) for task in range(len(rewards))}
    return Entry(name, spec, tally, hashes, {"usd": usd}, {"input": 70, "output": 10}, 20.0, [])


def passing(count):
    return [1] * count + [0] * (40 - count)


def test_a_difference_is_real_only_if_it_stands_among_all_the_comparisons():
    runs = [entry("low", passing(10), 1), entry("failed", [None] * 40, 9), entry("best", passing(36), 8)]
    board = leaderboard([*runs, entry("near", passing(30), 20), entry("tied", passing(30))])
    assert [(run["name"], run["rank"], run["better_than"], run["is_efficient"]) for run in board["runs"]] == [
        ("best", 1, ["low"], True),
        ("near", 2, ["low"], False),
        ("tied", 2, ["low"], None),
        ("low", 4, [], True),
        ("failed", None, [], None),
    ]
    # Six wins and no loss are real in a single comparison.
    assert board["comparisons"][0]["p"] < 0.05 < board["comparisons"][0]["adjusted_p"]
    assert board["runs"][0]["per_rollout"] == {"usd": 0.2, "tokens": 2, "seconds": 0.5}
    assert board["task_sets"][0]["means"]["33"] == [1, 0, 0, 0, None]
    text = describe_leaderboard(board)
    assert "best has the highest mean, but is not shown to be better than near, tied." in text
    assert "allowing for 6 comparisons" in text


@pytest.mark.parametrize(
    ("first", "second", "sets"),
    [
        ({}, {"content": "b"}, 2),
        ({"file": "one"}, {"file": "two", "content": "b"}, 2),
        ({"file": "one"}, {"file": "one", "tasks": 9}, 2),
        ({"file": "one"}, {"file": "one", "content": "another prompt"}, 1),
        ({"file": "one"}, {"file": "saved again"}, 1),
    ],
)
def test_only_runs_of_one_task_set_are_ranked_together(first, second, sets):
    board = leaderboard([entry("x", [0, 0, 0], **first), entry("y", [1, 1, 1], **second)])
    assert (len(board["task_sets"]), len(board["comparisons"])) == (sets, 2 - sets)
    assert sorted(run["rank"] for run in board["runs"]) == [1, 3 - sets]
    assert len({it["name"] for it in board["task_sets"]}) == sets


def test_a_run_that_failed_on_the_hard_tasks_does_not_beat_one_that_tried_them():
    board = leaderboard(
        [entry("crashy", [1] * 10 + [None] * 30), entry("steady", passing(30)), entry("new", [], tasks=40)]
    )
    assert [(run["name"], run["common_mean"], run["better_than"]) for run in board["runs"]] == [
        ("crashy", 1, []),
        ("steady", 1, []),
        ("new", None, []),
    ]
    assert "means cover different tasks" in describe_leaderboard(board)
    assert "Unfinished: 40 rollouts" in describe_leaderboard(board)


def test_a_comparison_says_what_it_shows_and_what_errors_hid():
    figures = compare(entry("a", [1] * 8 + [0] * 8), entry("b", [None] * 8 + [1] * 8))
    assert figures["lost_to_errors"] == {"first": [], "second": [{"task": str(n), "other": 1} for n in range(8)]}
    assert verdict(figures, "a", "b") == "The difference is real: b is better than a (p = 0.008, 8 paired tasks)."
    for second, words in (
        (entry("b", [1, 1]), "could be chance"),
        (entry("b", [0, 1]), "scored the same"),
        (entry("b", [None, None]), "cannot be compared"),
        (entry("b", [1, 1], content="b"), "other content"),
    ):
        assert words in verdict(compare(entry("a", [0, 1]), second), "a", "b")


def test_rows_are_listed_as_spans():
    assert places([{"name": name} for name in "abcdefg"], list("bdefg")) == "2, 4-7"
