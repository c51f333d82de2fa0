"""The formats of task files, as programs write them and as people save them."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs import UsageError
from rollstream.pipeline.tasks.rows import json_scanner
from rollstream.pipeline.tasks.rows.base import MAX_ROW_CHARACTERS
from rollstream.pipeline.tasks.rows.hub import splits_among

from ..support.task_files import arrow, jsonl, parquet, read, read_path, refusal, save_dataset, zstd

ROWS = [{"prompt": 'Café, "two"\nlines', "answer": "1,200"}, {"prompt": "b", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Café, ""two""\nlines","1,200"\nb,2\n'
EXACT = {"correct": {"fn": "exact"}}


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
        ("t.json", json.dumps({"note": "x", "tags": ["a"], "examples": ROWS, "authors": [{"name": "n"}]}, indent=1)),
        ("t.jsonl", JSONL.replace('"prompt"', '"Prompt"')),
        ("t.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("t.json.bz2", bz2.compress(json.dumps({"rows": ROWS}).encode())),
        ("t.csv.xz", lzma.compress(CSV.encode())),
        ("t.csv", CSV),
        ("t.csv", "My tasks\n\n" + CSV),
        ("t.csv", "# Columns: id, prompt, answer\n" + CSV),
        ("t.csv", "Prompt,\n,\n" + CSV),
        ("t.json", json.dumps({"prompt": "Answer these.", "data": {"n": 2, "test": ROWS}})),
        ("t.csv", "My tasks,\n,\n" + CSV),
        ("t.csv", '# Exported: 3 May, by "me; 10:00, v2\n# 2 rows\n' + CSV),
        ("t.csv", 'Tasks, May, final\nPROMPT ;answer\n"Café, ""two""\nlines";1,200\nb;2\n'),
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
        ("t.jsonl", '{"prompt": {"text": "a"}}\n', "'prompt' must be text"),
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
        ("t.csv", CSV + '"open,3\n', "line 5: not valid CSV"),
        ("t.csv", CSV + "prompt,answer\n", "line 5: the header is repeated"),
        ("t.csv", "prompt,prompt\na,b\n", "'prompt' appears twice"),
        ("t.csv", "prompt,Follow-up\na,b\n", "rename the column 'Follow-up' to 'followups'"),
        ("t.csv", "Prompt,PROMPT\na,b\n", "both 'Prompt' and 'PROMPT' could be the column 'prompt'"),
        ("t.csv", "Title\nquestion,answer\na,b\n", "line 3: there is no 'prompt' column among question, answer"),
        (
            "t.tsv",
            "What is 1, plus 1?\t2\nAnd 2?\t4\n",
            "If the file has no header, name its columns in taskset.columns",
        ),
        ("t.json", json.dumps({"train": ROWS, "test": ROWS}), "several keys (train, test); name one in taskset.rows"),
        ("t.json", '{"examples": [\n{"input": "a"}]}', "line 2: there is no 'prompt' column among input"),
        ("t.json", '{"prompt": {"0": "a"}, "answer": {"0": "b"}}', 'orient="records"'),
        ("t.jsonl.gz", JSONL, "is damaged, or is not what its extension says"),
        ("t.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "is damaged"),
        ("t.jsonl.xz", JSONL, "is damaged"),
        ("t.jsonl.zst", JSONL, "is damaged"),
        ("t.parquet", JSONL, "is damaged"),
        ("t.arrow", JSONL, "is damaged"),
        ("t.parquet", "version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
        ("t.jsonl", "version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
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


def test_a_cells_indentation_is_kept_unless_the_header_is_padded_too():
    assert read("t.csv", "prompt,body\na,    return 1\n")[0].info.data["body"] == "    return 1"
    assert read("t.csv", 'prompt, body\na, "b, c"\n')[0].info.data["body"] == "b, c"


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=20)


@given(st.lists(st.tuples(CELL.filter(str.strip), CELL), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_or_json_writer_wrote_reads_back(pairs, delimiter):
    rows = [{"prompt": prompt, "note": note} for prompt, note in pairs]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "note"), *pairs])
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, content in (("t.csv", text.getvalue()), ("t.json", json.dumps(rows, indent=1)), ("t.jsonl", lines)):
        settings = {"quotes": True} if name == "t.csv" else {}
        assert [task.info.data.row() for task in read(name, content, **settings)] == rows


@given(st.sampled_from(["t.csv", "t.json"]), st.lists(st.sampled_from([*'[]{}",:;\n\r a\0', '"prompt"', "prompt"])))
def test_any_file_gives_tasks_or_a_message(name, pieces):
    try:
        assert read(name, "".join(pieces))
    except UsageError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.parquet", parquet),
        ("t.parquet", lambda rows: parquet(rows, row_group_size=1)),
        ("t.arrow", arrow),
        ("t.feather", lambda rows: arrow(rows, "file")),
        ("t.jsonl.zst", lambda rows: zstd(jsonl(rows[:1])) + zstd(jsonl(rows[1:]))),
    ],
)
def test_binary_formats_give_the_same_tasks_and_a_cut_file_is_refused(name, write):
    rows = [row | {"tags": ["a"], "more": {"level": 1.5, "hard": True, "gap": None}} for row in ROWS]
    assert read(name, write(rows)) == read("t.jsonl", jsonl(rows))
    assert "is damaged" in refusal(name, write(rows)[:-20])


def test_arrows_own_types_become_json_values():
    import pyarrow

    pairs = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    columns = {"prompt": ["a"], "day": [datetime.date(2020, 1, 2)], "sum": [decimal.Decimal("1.50")], "map": pairs}
    [task] = read(
        "t.parquet",
        parquet(
            pyarrow.table(columns | {"short": pyarrow.array([0.1], "float32"), "nan": [float("nan")], "raw": [b"\xff"]})
        ),
    )
    row = json.loads(task.info.data.model_dump_json())
    assert row.pop("raw").startswith("(1 bytes, SHA-256 a8100ae6")
    assert row == {"prompt": "a", "day": "2020-01-02", "sum": "1.50", "map": {"a": 1}, "short": 0.1, "nan": None}


def test_a_bad_row_of_a_binary_file_is_named_by_its_number():
    assert "t.parquet, row 2: the prompt is empty" in refusal("t.parquet", parquet([{"prompt": "a"}, {"prompt": ""}]))
    assert "row 1: the row is over" in refusal("t.arrow", arrow([{"prompt": "x" * (MAX_ROW_CHARACTERS + 1)}]))


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.csv.zst"])
def test_a_missing_extra_is_named_with_its_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install '.[parquet]'" in refusal(name, "")


@pytest.mark.parametrize("header", ["ID,PROMPT,ANSWER,SYSTEM_PROMPT", " Id , Prompt , Answer , System prompt"])
def test_a_header_in_another_case_gives_the_same_tasks(header):
    clean = read("t.csv", "id,prompt,answer,system_prompt\nx,a,1,s\n", EXACT)
    assert (clean[0].info.key, clean[0].info.data.system_prompt) == ("x", "s")
    assert read("t.csv", f"{header}\nx,a,1,s\n", EXACT) == clean


def test_a_row_that_holds_a_columns_name_is_not_taken_for_the_header():
    assert [task.info.data.prompt for task in read("t.csv", ",prompt,kind\n0,a,prompt\n1,b,reply\n")] == ["a", "b"]


def test_templates_and_reward_code_find_a_column_in_any_case_but_prefer_the_exact_one():
    content = "Question Text,LEVEL,Q,q\na,4,upper,lower\n"
    [task] = read("t.csv", content, prompt="{{ question_text }} {{ Q }} {{ row['q'] }}")
    assert (task.info.data.prompt, task.info.data["level"], task.info.data.get("Q")) == ("a upper lower", "4", "upper")


def test_a_table_with_no_header_takes_its_names_from_the_config():
    clean = read("t.csv", 'prompt,answer\n"1, 2, 3?",4\n# of legs?,6\n')
    for content in ("1, 2, 3?\t4\n# of legs?\t6\n", "# note\nPrompt\tANSWER\n1, 2, 3?\t4\n# of legs?\t6\n"):
        assert read("t.tsv", content, columns=["prompt", "answer"]) == clean
    assert read("t.csv", '9,"1, 2, 3?",4\n9,# of legs?,6\n', columns=["", "prompt", "answer"]) == clean
    assert len(read("t.tsv", "# of legs?\t6\nb\t2\n", columns=["prompt", "answer"])) == 2
    assert "has 3 cells, but taskset.columns (prompt) has 1" in refusal("t.csv", "a,b,c\n", columns=["prompt"])


@pytest.mark.parametrize("prompts", [['"Open', "b", 'c is 12"', "d"], ['"Hi" she said', "b"], ["a", '"Open']])
def test_a_stray_quote_swallows_no_row_in_silence(prompts):
    content = "prompt\tanswer\n" + "".join(f"{prompt}\t1\n" for prompt in prompts)
    assert "set taskset.quotes = false" in refusal("t.tsv", content)
    assert [task.info.data.prompt for task in read("t.tsv", content, quotes=False)] == prompts


def test_a_quoted_cell_of_several_lines_is_read_and_one_that_looks_like_rows_is_doubted(caplog):
    assert read("t.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1"\n')[0].info.data.prompt == "def f():\n\treturn 1"
    assert len(read("t.csv", CSV)) == 2
    assert not caplog.text
    assert len(read("t.csv", 'prompt,answer\n"Open,1\nb,2\n12",3\n')) == 1
    assert "line 2: a quote joins 3 lines into one row" in caplog.text


@pytest.mark.parametrize(
    ("document", "setting"),
    [
        ({"train": ROWS[:1], "test": ROWS}, "test"),
        ({"prompt": "outer", "answer": "0", "data": {"n": 2, "rows": ROWS}}, "data.rows"),
        ({"a.b": ROWS}, "a.b"),
    ],
)
def test_the_config_names_the_key_of_the_rows(document, setting):
    assert read("t.json", json.dumps(document), rows=setting) == read("t.jsonl", JSONL)
    assert "no list of rows under 'other'; the object's keys are" in refusal(
        "t.json", json.dumps(document), rows="other"
    )


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_one_object_that_has_the_columns_is_one_task(name):
    row = {"prompt": "a", "tests": [{"input": "inner"}, {"input": "other"}]}
    assert [task.info.data.row() for task in read(name, json.dumps(row))] == [row]


def test_the_rows_may_stand_beside_more_than_a_row_could_hold():
    document = {"data": {"train": [{"text": "x" * 2**20}] * 9, "test": ROWS}}
    assert read("t.json", json.dumps(document)) == read("t.jsonl", JSONL)


def test_only_shards_of_one_split_are_taken_together():
    names = ["aime2024.jsonl", "aime2025.jsonl", "a/0000.parquet", "a/0001.parquet", "t-00000-of-00001-9f.parquet"]
    assert splits_among([*names, "README.md"]) == ["a/*.parquet", "aime2024.jsonl", "aime2025.jsonl", "t-*.parquet"]


def test_rows_under_their_ids_keep_those_ids():
    tasks = read("t.json", json.dumps({"q1": ROWS[0], "q2": ROWS[1]}))
    assert [task.info.data.row() for task in tasks] == [ROWS[0] | {"id": "q1"}, ROWS[1] | {"id": "q2"}]


@pytest.mark.parametrize(("name", "setting"), [("t.csv", {"rows": "a"}), ("t.json", {"columns": ["a"]})])
def test_a_setting_for_another_format_is_refused(name, setting):
    assert f"taskset.{next(iter(setting))} is for a" in refusal(name, "", **setting)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", ",".join(map(str, range(100_000))), "more than 10,000 columns"),
        ("t.jsonl", json.dumps(dict.fromkeys(range(100_000), 1)), "more than 10,000 columns"),
        ("t.jsonl", '{"prompt": "a", "x": ' + "[" * 100_000, "cannot be read"),
        ("t.jsonl", '{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested too deeply"),
    ],
    ids=["wide table", "wide object", "too deep to parse", "too deep to store"],
)
def test_odd_input_is_refused(name, content, expected):
    assert expected in refusal(name, content)


def test_a_glob_reads_its_files_in_order_and_numbers_the_rows_over_all(tmp_path):
    (folder := tmp_path / "[old] data").mkdir()
    (folder / "test-1.parquet").write_bytes(parquet(ROWS[1:]))
    (folder / "test-0.parquet").write_bytes(parquet(ROWS[:1]))
    (folder / "._test-0.parquet").write_text("left by an archiver")
    assert read_path(folder / "*.parquet") == read_path(tmp_path / "**/test-?.parquet") == read("t.jsonl", JSONL)
    with pytest.raises(UsageError, match=r"no file matches .*train-\*"):
        read_path(folder / "train-*.parquet")
    with pytest.raises(UsageError, match=r"test-1.parquet, row 1: the id 'x' is also on .*test-0.parquet, row 1"):
        read_path(folder / "*.parquet", id="x")


def test_a_saved_data_set_is_read_if_its_split_is_clear(tmp_path):
    save_dataset(tmp_path / "test", ROWS[:1], ROWS[1:])
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["test"]}')
    assert read_path(tmp_path) == read_path(tmp_path / "test") == read("t.jsonl", JSONL)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(UsageError, match=r"several splits \(train, test\); name one"):
        read_path(tmp_path)


JSON_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUE, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_the_scanner_reads_the_same_values_wherever_its_pieces_end(values, piece, indent):
    text = json.dumps(values, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_scanner, "PIECE_CHARACTERS", piece)
        scanner = json_scanner.JsonScanner(io.StringIO(text))
        scanner.peek()
        assert [scanner.value() for _ in scanner.items()] == values
        assert (scanner.peek(), scanner.line) == ("", text.count("\n") + 1)
