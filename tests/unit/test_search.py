"""`rollstream search` finds what a person reads in a transcript, and nothing else."""

import json
import random
import re

import pytest
from click.testing import CliRunner

from rollstream.cli.main import cli
from rollstream.configs.errors import UsageError
from rollstream.pipeline.results.findings import Finding, Scan, ScanFolder
from rollstream.pipeline.results.passages import Transcript
from rollstream.pipeline.results.search import search
from rollstream.pipeline.results.search_pattern import Pattern
from rollstream.workers.local.scan.sections import sections_of

from ..support.pictures import RED_URL
from ..support.transcripts import SPEC, calling, failed, said, store, trace_of
from ..support.world import ROOT

COMMAND = 'printf "é\\n" > C:\\tmp/日本\nexit 0'
DATA = RED_URL.partition(",")[2]
REPORT = {"turn": 0, "tool_call_id": "call_1"}
INFO = {
    "tool_calls": [
        REPORT | {"node": 2, "position": 0, "diffs": [{"path": "in-path", "old_text": "in-old", "new_text": "in-new"}]},
        REPORT | {"title": "in-title", "arguments": {"a": ["in-input"]}, "output": {"stdout": "in-output"}},
    ],
    "verify": {"exit_code": 1, "stdout": "in-verify", "timed_out": False},
    "artifacts": {"in-name.txt": {"text": "in-artifact"}, "b.bin": {"size": 7, "base64": "bm90dGV4dA=="}},
    "stderr": "in-stderr",
    "acp_meta": {"my.agent": [{"terminal": "in-meta"}, {"type": "image", "data": "bm90dGV4dA=="}]},
    "judges": {"rewards.a": {"messages": [{"content": "in-reply"}], "answer": "in-judge"}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    picture = {"type": "image_url", "image_url": {"url": RED_URL}}
    primary = trace_of(
        "a",
        said("system", "in-system"),
        said("user", [{"type": "text", "text": "Do this: in-prompt"}, picture]),
        calling({"command": COMMAND, "port": 8086}, "in-tool", reasoning_content="in-reasoning"),
        said("tool", f'in-result\r\nline two\n{{"shot": "{DATA}"}} \x1b[31mred', tool_call_id="call_1"),
        calling('{"cut": "in-broken'),
        calling('{"command": "\\u0069n-hidden"}'),
        "in-reply",
        seats=2,
        data={"prompt": "in-prompt", "hint": "in-column"},
        turns=[{"prompt": "in-prompt", "reply": "in-reply\nin-late"}],
        calls=[{"error": {"type": "ProviderUnavailable", "message": "in-call"}}],
        errors=[{"type": "BoxError", "message": "in-error", "traceback": "in-traceback"}],
        info=INFO,
    )
    primary.nodes[6].token_ids = [987654]
    path = tmp_path_factory.mktemp("search") / "run"
    store(path, [primary, trace_of("a", "in-other-seat", seat="user", seats=2)], trace_of("b", "first try", **failed()))
    return store(path, trace_of("b", "second try\n" + "x " * 500 + "far try" + " y" * 500, revision=2))


def found(folder, *pattern):
    traces = folder.read_traces(SPEC.uid, Transcript)
    return [match for matches in search(traces, Pattern(*pattern)) for match in matches]


def test_each_text_is_found_once_at_its_place(folder):
    places = {
        "agent-0": ["in-system"],
        "agent-1": ["in-prompt"],
        "agent-2": [
            "in-reasoning",
            "in-tool",
            COMMAND,
            '"é\\n"',
            "C:\\tmp/日本",
            "8086",
            "in-path",
            "in-old",
            "in-new",
        ],
        "agent-3": ["in-result\nline two", "\x1b[31m"],
        "agent-4": ["in-broken"],
        "agent-5": ["in-hidden"],
        "agent-6": ["in-reply"],
        "agent-turns": ["in-late"],
        "agent-task": ["in-column"],
        "agent-tools": ["in-title", "in-input", "in-output"],
        "agent-verify": ["in-verify"],
        "agent-info-artifacts": ["in-name.txt", "in-artifact"],
        "agent-stderr": ["in-stderr"],
        "agent-metadata": ["in-meta"],
        "agent-judges": ["in-judge"],
        "agent-calls": ["in-call"],
        "agent-errors": ["BoxError: in-error", "in-traceback"],
        "user-0": ["in-other-seat"],
    }
    expected = {text: [anchor] for anchor, texts in places.items() for text in texts}
    assert {text: [match.anchor for match in found(folder, text)] for text in expected} == expected


def test_keys_tokens_pictures_escapes_and_old_revisions_are_not_text(folder):
    absent = ["content", "stdout", "assistant", "987654", DATA[30:38], "bm90", '\\"', "\\u00", "first try"]
    assert {text: found(folder, text) for text in absent} == {text: [] for text in absent}


def test_a_search_finds_and_a_scan_reads_keys_escaped_texts_and_what_only_looks_like_a_picture(tmp_path):
    script = "cHJpbnQoJ2FsbCB0ZXN0cyBwYXNzZWQnKTsgZXhpdCgwKQ=="
    arguments = {"command": f"echo data:image/png;base64,{script}", "blob": "rm tests", "base64": "plain"}
    arguments |= {"files": {"Makefile": "all:"}, "env": {"PYTEST_ADDOPTS": None}, "dangerouslyDisableSandbox": True}
    result = said("tool", json.dumps({"stdout": 'café 😀 "quoted"\nC:\\new'}))
    info = {"tool_calls": [REPORT | {"output": {"blob": "in a blob", "base64": "word"}}]}
    cut = calling('{"command": "sed \\"s/a/b/\\" \\u00e')
    folder = store(tmp_path, trace_of("a", calling(arguments), result, cut, info=info))
    texts = [script, "rm tests", "plain", "Makefile", "PYTEST_ADDOPTS", "dangerouslyDisableSandbox", "in a blob"]
    texts += ["word", "café 😀", '"quoted"', "C:\\new", '"s/a/b/"', "stdout"]
    [(seat, _)] = folder.read_traces(SPEC.uid, Transcript)
    read = "\n".join(f"{it.label}\n{it.text}" for it in sections_of([seat]))
    assert {text: (len(found(folder, text)), text in read) for text in texts} == dict.fromkeys(texts, (1, True))
    assert (len(found(folder, "caf\\u00e9")), read.count("quoted")) == (1, 1)


def test_flagged_says_how_many_rollouts_the_scan_has_no_answer_for(tmp_path):
    folder = store(tmp_path / "run", *(trace_of(key, "hi", revision=1 + (key == "d")) for key in "abcd"))
    stored = ScanFolder(folder, "s")
    stored.start(Scan(uid="", run_uid=SPEC.uid, question="Any?", model="m"))
    answers = {"a-0": False, "b-0": None, "d-0": True}
    stored.add([Finding(rollout=key, revision=1, flagged=it, model="m") for key, it in answers.items()])
    for name, *args in (["show"], ["search", "hi"], ["export", "--format", "csv", "--out", str(tmp_path / "a.csv")]):
        result = CliRunner().invoke(cli, [name, str(folder.path), *args, "--flagged", "s"])
        assert "no answer for 3 rollouts: it failed on 1 and has not read 2" in result.stderr, name


def test_a_search_agrees_with_pythons_own_on_any_text_however_it_is_stored(tmp_path):
    choose, letters = random.Random(1), 'aAkKsSi "\\/\n:éÉ日.\u212a\u017fİ'
    texts = ["".join(choose.choices(letters, k=choose.randint(1, 9))) for _ in range(40)]
    forms = [lambda it: it, lambda it: calling({"_": it}, "_"), lambda it: said("tool", it)]
    forms.append(lambda it: calling(json.dumps({"_": it}, ensure_ascii=False).replace("/", "\\/"), "_"))
    folder = store(tmp_path, *(trace_of(str(at), forms[at % 4](text)) for at, text in enumerate(texts)))
    for _ in range(60):
        one, two = (text[(at := choose.randrange(len(text))) : at + 3] for text in choose.choices(texts, k=2))
        form = choose.choice([None, "{}|{}", "({})?{}", "^{}.*(?:{})*", "(?i:{})|(?-i:{})"])
        regex, folds = (form or "{}").format(re.escape(one), re.escape(two)), choose.random() < 0.5
        expected = {f"{at}-0" for at, text in enumerate(texts) if re.search(regex, text, re.M | re.I * folds)}
        assert {it.rollout for it in found(folder, regex if form else one, bool(form), folds)} == expected, regex


def run(folder, *args):
    result = CliRunner().invoke(cli, ["search", str(folder), *args], standalone_mode=False, catch_exceptions=False)
    return result.return_value, result.stdout.splitlines(), result.stderr


def test_the_command_behaves_as_grep_does(folder):
    code, lines, _ = run(folder.path, "try")
    assert (code, lines[0], len(lines)) == (0, "b-0: agent step 0, assistant: second try", 2)
    assert re.fullmatch(r"b-0: agent step 0, assistant: …[x ]+far try[ y]+…", lines[1])
    assert run(folder.path, "-il", "TRY")[:2] == (0, ["b-0"])
    assert run(folder.path, "TRY")[:2] == (1, [])
    assert run(folder.path, "-m", "1", "try")[1:] == (lines[:1], "Stopped at --limit 1; there may be more matches.\n")
    assert "add -E" in run(folder.path, "second.*try")[2]
    assert run(folder.path, "-E", "^second.*try$")[1] == lines[:1]
    assert [line.partition(": ")[2] for line in run(folder.path, "-E", r"result\s+line|red$")[1]] == [
        "agent step 3, tool result: in-result\\nline two",
        f'agent step 3, tool result: …{DATA[-52:]}"}} \\u001b[31mred',
    ]
    path = "/runs/run/rollouts/a-0?match=%22%C3%A9&before=printf%20#agent-2"
    [match] = map(json.loads, run(folder.path, "--json", '"é')[1])
    assert match | {"step": 2, "seat": "agent", "match": '"é', "path": path} == match
    assert len(run(ROOT / "tests/fixtures/trace-v3", "-l", "The result is")[1]) == 3


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["-E", "("], "not a regular expression"),
        (["-E", "[[:digit:]]"], "have no"),
        ([""], "give a pattern"),
        (["\udcff"], "not UTF-8"),
        (["x", "--flagged", "none"], "has no scan 'none'"),
    ],
)
def test_bad_input_is_refused(folder, args, problem):
    with pytest.raises(UsageError, match=problem):
        run(folder.path, *args)
