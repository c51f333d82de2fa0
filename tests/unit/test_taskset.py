import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import UsageError
from rollstream.pipeline.producer import Plan
from rollstream.pipeline.tasks.taskset import group_of

from ..support.pictures import RED_PNG, RED_URL
from ..support.task_files import jsonl, parquet, read, read_path, refusal


def test_identical_rows_are_distinct_tasks_and_limit_stops_reading():
    tasks = read("t.jsonl", '{"prompt": "a"}\n' * 3 + "broken", limit=3)
    assert [task.info.key for task in tasks] == ["0", "1", "2"]


def test_templates_see_the_row_but_the_rows_text_is_never_a_template():
    row = {"q": "{{ 7 * 7 }}", "my col": "x", "n": 3, "test": "{% hidden %}"}
    templates = {"id": "t/{{ n }}", "prompt": "{{ q }} {{ row['my col'] }}\n", "followups": ["{{ n + 1 }}"]}
    verify = {"command": "true", "files": {"check": "{{ test }}"}}
    [task] = read("t.jsonl", json.dumps(row), files={"{{ n }}.txt": "{{ q }}"}, verify=verify, **templates)
    data = task.info.data
    assert (task.info.key, data.prompt, data.followups) == ("t/3", "{{ 7 * 7 }} x\n", ["4"])
    assert (data.files, task.hidden_files) == ({"3.txt": "{{ 7 * 7 }}"}, {"check": "{% hidden %}"})
    assert read("t.jsonl", '{"prompt": "{{ 1 }}"}')[0].info.data.prompt == "{{ 1 }}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ qestion }}", "line 1: taskset.prompt: 'qestion' is undefined; the row's columns are: question, gap"),
        ("{{ question", "taskset.prompt: line 1 of the template"),
        ("{{ gap }}", "is null"),
        ("{{ gap | trim }}", "is null"),
        ("{{ question ~ gap }}", "is null"),
        ("{{ question.stem }}", "write (column | parse).key"),
    ],
)
def test_a_bad_template_names_its_key(template, expected):
    with pytest.raises(UsageError) as error:
        read("t.jsonl", '{"question": "a", "gap": null}', prompt=template)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"anser": "1"}, "needs the column 'answer' (its args.field); did you mean 'anser'?"),
        ({"answer": ""}, "which is empty here"),
        ({"answer": "many"}, "has no number in it"),
        ({"answer": "1.234,5"}, "is not one number"),
        ({"answer": "(1,200)"}, "may or may not be a negative number"),
        ({"answer": "7-"}, "may or may not be a negative number"),
        ({"answer": "3/4"}, "is not one number"),
    ],
)
def test_an_answer_that_a_reward_cannot_use_is_refused_up_front(row, expected):
    with pytest.raises(UsageError) as error:
        read("t.jsonl", json.dumps({"prompt": "a", **row}), rewards={"correct": {"fn": "numeric"}})
    assert "line 1: rewards.correct" in str(error.value)
    assert expected in str(error.value)


def test_csv_cells_hold_followups_and_files():
    content = 'prompt,followups,files\na,"[""b"", ""c""]","{""f"": ""x""}"\na,[sic] just one,\n'
    first, second = (task.info.data for task in read("t.csv", content))
    assert (first.followups, first.files, second.followups, second.files) == (
        ["b", "c"],
        {"f": "x"},
        ["[sic] just one"],
        {},
    )


def test_an_empty_template_leaves_a_field_out():
    data = read("t.csv", "prompt,Follow-ups,system_prompt\na,b,c\n", followups="", system_prompt="")[0].info.data
    assert (data.followups, data.system_prompt) == ([], None)


def test_columns_with_reserved_names_are_kept():
    row = {"id": 5, "prompt": "raw", "timeout": 30, "name": 1, "columns": ["a"], "json": None, "description": "d"}
    data = read("t.jsonl", json.dumps(row), prompt="Do: {{ prompt }}")[0].info.data
    assert {name: data[name] for name in row} == row
    assert (data.id, data.prompt, data.description) == ("5", "Do: raw", "d")
    assert not {"timeout", "name"} & data.model_dump().keys()


@given(st.sets(st.text(st.characters(codec="utf-8"), min_size=1), min_size=2))
def test_distinct_ids_give_distinct_groups_that_are_safe_in_keys(ids):
    groups = {group_of(task_id) for task_id in ids}
    assert len(groups) == len(ids)
    assert all(group.isascii() and group.replace("_", "a").replace("-", "a").isalnum() for group in groups)


ROW = {
    "q": "a",
    "namespace": "web",
    "items": ["x", "y"],
    "table": {"k": "v"},
    "chat": [{"role": "user", "content": "hi"}],
}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ chat }}", "prints a list of messages; name the column in taskset.messages"),
        ("{{ items }}", "prints a list; write {{ column | join("),
        ("{{ items[:1] }}", "prints a list"),
        ("{{ items | trim }}", "prints a list"),
        ("{{ 'Options: ' ~ items }}", "prints a list"),
        ("{{ 'Options: ' ~ items | sort }}", "prints a list"),
        ("{{ items | map('upper') }}", "prints a list"),
        ("{{ row['items'] | upper }}", "prints a list"),
        ("{{ table }}", "prints a table, with the keys k"),
        ("{{ chat | join }}", "prints a table, with the keys role, content"),
        ("{{ row.items }}", "prints a method"),
    ],
)
def test_a_template_that_would_print_python_is_refused(template, expected):
    message = refusal("t.jsonl", jsonl([ROW]), prompt=template)
    assert f"line 1: taskset.prompt: the template {expected}" in message


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ items | join(', ') }}", "x, y"),
        ("{{ items | tojson }} {{ table | tojson }}", '["x", "y"] {"k": "v"}'),
        ("{{ namespace }}{% for n in range(2) %}{{ n }}{% endfor %}", "web01"),
        ("{{ chat | join(attribute='content') }}", "hi"),
        ("{{ items | string }}", "['x', 'y']"),
        ("{{ chat[-1].content }}{% for key, value in table.items() %} {{ key }}={{ value }}{% endfor %}", "hi k=v"),
    ],
)
def test_a_template_may_take_the_text_out_of_a_list_or_table(template, expected):
    assert read("t.jsonl", jsonl([ROW]), prompt=template)[0].info.data.prompt == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ target | trim }}", "8"),
        ("{{ answer.split('####')[-1] | trim }}", "72"),
        ("{{ aliases.text }}", ["Rome", "Roma"]),
        ("{{ aliases.text | map('lower') }}", ["rome", "roma"]),
        ("{{ index + 1 }}", 3),
        ("({{ 'ABCD'[index] }})", "(C)"),
    ],
)
def test_the_answer_template_makes_the_column_that_rewards_read(template, expected):
    row = {"prompt": "a", "target": " 8\n", "answer": "so #### 72", "aliases": {"text": ["Rome", "Roma"]}, "index": 2}
    [task] = read("t.jsonl", jsonl([row]), {"r": {"fn": "exact"}}, answer=template)
    assert task.info.data["answer"] == expected


@pytest.mark.parametrize(("template", "expected"), [("{{ table }}", "prints a table"), ("{{ no }}", "is undefined")])
def test_a_bad_answer_template_is_refused(template, expected):
    message = refusal("t.jsonl", jsonl([ROW]), prompt="{{ q }}", answer=template)
    assert "taskset.answer" in message
    assert expected in message


@pytest.mark.parametrize("cell", ['["x", "y"]', "['x', 'y']", "['x'\n 'y']"], ids=["JSON", "Python", "NumPy"])
def test_a_list_that_is_stored_as_text_prints_as_it_is_and_loops_as_a_list(cell):
    prompt = "{{ a }}|{{ a | join('+') }}|{% for it in row['a'] %}{{ it }}{% endfor %}|{{ a[1] }}|{{ a | length }}"
    data = read("t.jsonl", jsonl([{"a": cell}]), prompt=prompt, answer="{{ a | parse }}")[0].info.data
    assert (data.prompt, data["answer"], data["a"]) == (f"{cell}|x+y|xy|y|2", ["x", "y"], cell)


def test_options_may_be_computed_and_shuffled_and_stay_the_same_for_each_task():
    content = jsonl([{"right": "r", "wrong": ["a", "b", "c"]}] * 40)
    config = {"choices": "([right] + wrong) | shuffle", "answer": "{{ choices.index(right) }}"}
    config |= {"prompt": "{{ choices | join }} {{ wrong | random }}", "rewards": {"r": {"fn": "choice"}}}
    tasks = read("t.jsonl", content, **config)
    assert all(task.info.data.prompt[task.info.data["answer"]] == "r" for task in tasks)
    assert {task.info.data["answer"] for task in tasks} == {0, 1, 2, 3}
    assert read("t.jsonl", content, include=7, **config) == [tasks[7]]
    assert "must give a list or a table of options" in refusal("t.jsonl", content, choices="right", prompt="a")


@pytest.mark.parametrize("column", [{"Image": "red.png"}, {"images": [RED_URL]}, {"img": "https://example.com/1"}])
def test_pictures_in_other_columns_are_warned_of(project, column):
    def warnings(**taskset):
        path = project.config([{"prompt": "Draw out.png", "answer": "done", **column}], taskset=taskset)
        return Plan.load(path).warnings

    assert ["seems to hold pictures" in warning for warning in warnings()] == [True]
    assert warnings(prompt_images=[]) == []


def test_an_empty_id_template_numbers_the_rows():
    content = "ID,prompt\n7,a\n7,b\n"
    assert 'set it to "" to number the rows' in refusal("t.csv", content)
    assert [(task.info.key, task.info.data["ID"]) for task in read("t.csv", content, id="")] == [("0", "7"), ("1", "7")]


BASE64 = RED_URL.partition(",")[2]


@pytest.mark.parametrize(
    ("value", "count"),
    [(RED_PNG, 1), ({"bytes": RED_PNG, "path": "a.jpg"}, 1), ([{"bytes": RED_PNG}] * 2, 2), (BASE64, 1), (RED_URL, 1)],
)
def test_a_picture_in_a_column_is_sent_or_refused(value, count):
    content = parquet([{"prompt": "Colour?", "image": value}])
    assert 'taskset.prompt_images = ["{{ image }}"]' in refusal("t.parquet", content)
    [task] = read("t.parquet", content, prompt_images=["{{ image }}"])
    assert (task.images, task.info.data.image) == ([RED_URL] * count, None)
    assert json.loads(task.info.model_dump_json())["data"]["columns"]["image"]
    assert read("t.parquet", content, prompt_images=[])[0].images == []


def test_bytes_never_reach_a_prompt_and_a_picture_in_any_column_is_noticed():
    content = parquet([{"prompt": "Colour?", "figure 1": {"bytes": RED_PNG}}])
    assert """["{{ row['figure 1'] }}"]""" in refusal("t.parquet", content)
    assert "prints bytes" in refusal("t.parquet", content, prompt="{{ row['figure 1'] }}", prompt_images=[])


def test_a_pictures_path_is_no_container_image_and_the_task_keeps_its_released_hash(tmp_path):
    (tmp_path / "red.png").write_bytes(RED_PNG)
    (path := tmp_path / "t.jsonl").write_text(jsonl([{"prompt": "Colour?", "image": "red.png"}]))
    with pytest.raises(UsageError, match="prompt_images"):
        read_path(path)
    [task] = read_path(path, prompt_images=["{{ image }}"])
    assert (task.images, task.info.data.image, task.info.data["image"]) == ([RED_URL], None, "red.png")
    assert task.info.hash == "94c358f4c8b3f09f05d5fa87c5ccf0dfe4eb774c895f5563522dd2cbf183eba0"
    assert read("t.jsonl", jsonl([{"prompt": "a", "image": "python:3.12"}]))[0].info.data.image == "python:3.12"
