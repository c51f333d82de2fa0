"""Choosing among tasks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import UsageError

from ..support import harbor
from ..support.task_files import jsonl, read, refusal

NAMES = ["django-1", "django-2-gpu", "django-3", "flask-1", "a[1]"]
ROWS = [{"id": name, "prompt": "a", "level": 3 * n, "hard": n % 2 == 1} for n, name in enumerate(NAMES)]
CSV = "id,prompt,Level,hard\n" + "".join(f"{it['id']},a,{it['level']},{str(it['hard']).upper()}\n" for it in ROWS)


def ids(tasks):
    return [task.info.key for task in tasks]


@pytest.mark.parametrize(("name", "content"), [("t.jsonl", jsonl(ROWS)), ("t.csv", CSV)], ids=["json", "csv"])
@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"include": ["flask-1", "a[1]", "django-1"]}, [0, 3, 4]),
        ({"include": "django-*", "exclude": ["*-gpu", "flask-1"]}, [0, 2]),
        ({"where": "level >= 9"}, [3, 4]),
        ({"where": "{{ level == 3 or level in [6, 7] }}"}, [1, 2]),
        ({"where": "level % 2 == 0 and 2 * level + 1 != 13"}, [0, 4]),
        ({"where": "hard"}, [1, 3]),
        ({"where": "level != 0 and not hard"}, [2, 4]),
        ({"where": "hard == true and id.startswith('f')"}, [3]),
        ({"include": ["django-*", "a*"], "where": "level > 0", "limit": 1}, [1]),
    ],
)
def test_each_key_narrows_the_choice_in_its_turn(name, content, selection, expected):
    assert ids(read(name, content, **selection)) == [NAMES[index] for index in expected]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"include": ["django-1", "djnago-*"], "limit": 1}, "include: no task's id matches 'djnago-*'; the ids look"),
        ({"exclude": ["*-tpu"]}, "taskset.exclude: no task's id matches '*-tpu'"),
        ({"where": "level > 99"}, "is left after taskset.where"),
        ({"include": "flask-1", "exclude": "flask-*"}, "is left after taskset.include and taskset.exclude"),
        ({"where": "levle > 1"}, "line 1: taskset.where: 'levle' is undefined; the row's columns are: id, prompt"),
        ({"where": "tough"}, "'tough' is undefined"),
        ({"where": "level = 1"}, "taskset.where: line 1 of the template"),
    ],
)
def test_a_choice_that_matches_nothing_is_an_error(selection, expected):
    assert expected in refusal("t.jsonl", jsonl(ROWS), **selection)


def test_a_row_that_is_not_chosen_may_be_bad():
    content = jsonl([{"prompt": ""}, {"prompt": "a"}, {"prompt": "b"}])
    assert ids(read("t.jsonl", content, exclude=0)) == ids(read("t.jsonl", content, include=[2, 1])) == ["1", "2"]


def test_a_seed_gives_the_same_order_in_every_release():
    content = jsonl([{"prompt": "a"}] * 6)
    assert ids(read("t.jsonl", content, shuffle=7)) == ["3", "1", "4", "2", "0", "5"]
    assert ids(read("t.jsonl", content, shuffle=0)) == ["4", "2", "1", "5", "0", "3"]


@given(st.integers(1, 20), st.integers(0, 99), st.integers(1, 25))
def test_a_subset_has_the_full_sets_tasks_and_grows_with_its_limit(count, seed, limit):
    content = jsonl([{"prompt": f"task {n}", "n": n} for n in range(count)])
    full, shuffled = read("t.jsonl", content), read("t.jsonl", content, shuffle=seed, where="n % 3 != 1")
    assert sorted(shuffled, key=lambda task: task.info.data["n"]) == [it for n, it in enumerate(full) if n % 3 != 1]
    assert read("t.jsonl", content, shuffle=seed, where="n % 3 != 1", limit=limit) == shuffled[:limit]


def test_harbor_tasks_are_chosen_by_name_and_metadata(project):
    for name, level in (("a", 1), ("b", 2), ("c", 3)):
        harbor.task(project, name, settings=f"[metadata]\nlevel = {level}")
    project.write("tasks/broken/task.toml", "")
    chosen = harbor.plan(project, taskset={"exclude": ["bro*"], "where": "level > 1", "shuffle": 1})
    assert sorted(chosen.hashes) == ["b", "c"]
    with pytest.raises(UsageError, match=r"taskset\.columns is for a task file"):
        harbor.plan(project, taskset={"columns": ["a"]})
