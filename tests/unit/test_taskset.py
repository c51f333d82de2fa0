import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import UsageError
from rollstream.configs.rewards import ScoringConfig
from rollstream.configs.taskset import TasksetConfig
from rollstream.pipeline.tasks.rows import MAX_ROW_CHARACTERS
from rollstream.pipeline.tasks.taskset import TaskSet, group_of

ROWS = [{"prompt": 'Café, "two"\nlines', "answer": "1,200"}, {"prompt": "b", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Café, ""two""\nlines","1,200"\nb,2\n'


def read(name, content, rewards=None, **config):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(TaskSet(TasksetConfig(path=str(path), **config), ScoringConfig(rewards=rewards or {})))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", "\ufeff" + JSONL),
        ("t.jsonl", JSONL.replace("\n", "\r\n")),
        ("t.jsonl", "\n  \n" + JSONL.replace("\n", "\n\n")),
        ("t.jsonl", JSONL.rstrip()),
        ("t.jsonl", json.dumps(ROWS)),
        ("t.json", JSONL),
        ("T.JSON", "\ufeff\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("t.csv", CSV),
        ("t.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n,\r\n"),
        ("t.csv", CSV.replace("\n", "\r")),
        ("t.csv", 'sep=;\nprompt;answer\n"Café, ""two""\nlines";1,200\nb;2\n'),
        ("t.csv", '\n prompt ; answer ;\n"Café, ""two""\nlines";1,200;\n;;\nb;2;\n'),
        ("t.tsv", 'prompt\tanswer\n"Café, ""two""\nlines"\t1,200\nb\t2\n'),
    ],
)
def test_files_as_people_save_them_give_the_same_tasks(name, content):
    clean = read("t.jsonl", JSONL)
    assert [task.info.data.row() for task in clean] == ROWS
    assert read(name, content) == clean


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.jsonl", JSONL + "\n{oops}\n", "line 4: not valid JSON"),
        ("t.jsonl", JSONL + "42\n", "line 3: a row must be a JSON object"),
        ("t.jsonl", '{"prompt": "a"},\n', "line 1: ',' follows the object"),
        ("t.jsonl", '{"question": "a"}\n', "line 1: there is no 'prompt' column among question"),
        ("t.jsonl", '{"prompt": " "}\n', "line 1: the prompt is empty"),
        ("t.jsonl", '{"prompt": [{"role": "user"}]}\n', "'prompt' must be text"),
        ("t.jsonl", '{"prompt": "a", "id": 7}\n{"prompt": "b", "id": "7"}\n', "line 2: the id '7' is also on line 1"),
        ("t.jsonl", '{"prompt": "a", "id": null}\n', "the id is empty"),
        ("t.jsonl", '{"prompt": "a", "files": {"../x": ""}}\n', "'../x' is not inside the workspace"),
        ("t.jsonl", '{"prompt": "a", "files": {"x": "", "x/y": ""}}\n', "both as a file and as a folder"),
        ("t.jsonl", "\n", "has no tasks"),
        ("t.json", '[\n{"prompt": "a"},\n{"prompt": }\n]', "line 3: not valid JSON"),
        ("t.json", '[{"prompt": "a"}\n', "is the file cut short?"),
        ("t.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: text follows the array"),
        ("t.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8 text"),
        ("t.csv", CSV.encode("utf-16"), "line 1: this is not UTF-8 text"),
        ("t.csv", CSV + "c,d,e\n", "line 5: the row has 3 cells"),
        ("t.csv", "My tasks\n" + CSV, "the first line must name the columns"),
        ("t.csv", CSV + '"open,3\n', "line 5: not valid CSV"),
        ("t.csv", CSV + "prompt,answer\n", "line 5: the header is repeated"),
        ("t.csv", "prompt,prompt\na,b\n", "'prompt' appears twice"),
        ("t.csv", "prompt,System Prompt\na,b\n", "rename the column 'System Prompt' to 'system_prompt'"),
        ("t.xlsx", "PK", "save the tasks as one of"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(name, content, expected):
    with pytest.raises(UsageError) as error:
        read(name, content)
    assert name in str(error.value)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("name", "form"), [("t.jsonl", '{"prompt": "%s"}'), ("t.json", '[{"prompt": "%s"}]'), ("t.csv", 'prompt\n"%s"')]
)
def test_a_row_past_the_limit_is_refused(name, form):
    assert len(read(name, form % ("x" * 2**20))[0].info.data.prompt) == 2**20
    with pytest.raises(UsageError, match="over the limit of 8 MiB"):
        read(name, form % ("x" * (MAX_ROW_CHARACTERS + 1)))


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


def test_a_cells_indentation_is_kept_unless_the_header_is_padded_too():
    assert read("t.csv", "prompt,body\na,    return 1\n")[0].info.data["body"] == "    return 1"
    assert read("t.csv", 'prompt, body\na, "b, c"\n')[0].info.data["body"] == "b, c"


def test_an_empty_template_leaves_a_field_out():
    data = read("t.csv", "prompt,Follow-ups,system_prompt\na,b,c\n", followups="", system_prompt="")[0].info.data
    assert (data.followups, data.system_prompt) == ([], None)


def test_columns_with_reserved_names_are_kept():
    row = {"id": 5, "prompt": "raw", "timeout": 30, "name": 1, "columns": ["a"], "json": None, "description": "d"}
    data = read("t.jsonl", json.dumps(row), prompt="Do: {{ prompt }}")[0].info.data
    assert {name: data[name] for name in row} == row
    assert (data.id, data.prompt, data.description) == ("5", "Do: raw", "d")
    assert not {"timeout", "name"} & data.model_dump().keys()


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=20)


@given(st.lists(st.tuples(CELL.filter(str.strip), CELL), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_or_json_writer_wrote_reads_back(pairs, delimiter):
    rows = [{"prompt": prompt, "note": note} for prompt, note in pairs]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "note"), *pairs])
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, content in (("t.csv", text.getvalue()), ("t.json", json.dumps(rows, indent=1)), ("t.jsonl", lines)):
        assert [task.info.data.row() for task in read(name, content)] == rows


@given(st.sampled_from(["t.csv", "t.json"]), st.lists(st.sampled_from([*'[]{}",:;\n\r a\0', '"prompt"', "prompt"])))
def test_any_file_gives_tasks_or_a_message(name, pieces):
    try:
        assert read(name, "".join(pieces))
    except UsageError as error:
        assert name in str(error)


@given(st.sets(st.text(st.characters(codec="utf-8"), min_size=1), min_size=2))
def test_distinct_ids_give_distinct_groups_that_are_safe_in_keys(ids):
    groups = {group_of(task_id) for task_id in ids}
    assert len(groups) == len(ids)
    assert all(group.isascii() and group.replace("_", "a").replace("-", "a").isalnum() for group in groups)
