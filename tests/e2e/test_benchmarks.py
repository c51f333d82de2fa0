"""The `math` and `mmlu` examples, on their samples and on the published sets."""

import json
from collections import Counter

import pytest

from rollstream.configs.loading import EXAMPLES

from ..support.model import last_text
from ..support.project import read_jsonl
from ..support.world import shared

PHRASINGS = ["{}", "({})", "The answer is {}.", "A close call, but I have it.\n\nAnswer: **{}**", "\\boxed{{{}}}"]


def run_example(project, model, name, data, *more):
    """The run's traces, in the order of the file's rows, and what the command printed."""
    overrides = ["--taskset.path", data, "--env.agent.client.base_url", model.url, "--concurrency", 16, *more]
    output = project.run("run", name, *overrides, patience=900).output
    assert "may not suit" not in output
    return sorted(project.traces(name).values(), key=lambda trace: int(trace["task"]["key"])), output


def mmlu_prompt(row):
    return "\n".join([row["question"], "", *(f"{'ABCD'[n]}. {text}" for n, text in enumerate(row["choices"]))])


def test_replies_without_an_answer_are_shown_and_counted(project, model):
    rows = read_jsonl(EXAMPLES / "mmlu-sample.jsonl")
    replies = dict(zip(map(mmlu_prompt, rows), ["Answer: C", "<think>It is A", "It is (D)."], strict=True))
    model.answer = lambda request: replies[last_text(request)]
    traces, output = run_example(project, model, "mmlu", EXAMPLES / "mmlu-sample.jsonl")
    assert [trace["reward"] for trace in traces] == [1, 0, 0]
    assert [trace["info"]["extracted_answers"]["rewards.correct"] for trace in traces] == ["C", None, "D"]
    assert "No answer: rewards.correct found none in 1 of the 3 scored replies" in output
    figures = json.loads(project.run("report", "runs/mmlu", "--json").stdout)
    assert figures["scored_without_answer"] == {"rewards.correct": 1}
    shown = project.run("show", "runs/mmlu").stdout
    assert all(f"answer for rewards.correct: {answer}\n" in shown for answer in ("C", "(none found)", "D"))


@pytest.mark.slow
def test_the_math_example_on_its_sample(project, model):
    rows = read_jsonl(EXAMPLES / "math-sample.jsonl")
    replies = {row["problem"]: it for row, it in zip(rows, ["4/30", r"\boxed{\sqrt{28}}", "[-8, 5]"], strict=True)}
    model.answer = lambda request: replies[last_text(request)]
    traces, _ = run_example(project, model, "math", EXAMPLES / "math-sample.jsonl")
    assert [trace["reward"] for trace in traces] == [1, 1, 0]


@pytest.mark.data
@pytest.mark.parametrize(("shift", "right"), [(0, 500), (1, 3)], ids=["own answer", "next row's answer"])
def test_all_of_math_500(project, model, shift, right):
    rows = read_jsonl(data := shared("data/math500/test.jsonl"))
    solutions = {row["problem"]: rows[number - shift]["solution"] for number, row in enumerate(rows)}
    model.answer = lambda request: solutions[last_text(request)]
    traces, output = run_example(project, model, "math", data)
    assert Counter(trace["reward"] for trace in traces) == +Counter({1: right, 0: 500 - right})
    assert "No answer" not in output


@pytest.mark.data
@pytest.mark.timeout(1000)
@pytest.mark.parametrize(("shift", "reward"), [(0, 1), (1, 0)], ids=["right letter", "wrong letter"])
def test_all_of_mmlus_stem_questions(project, model, shift, reward):
    rows = read_jsonl(data := shared("data/mmlu/stem.jsonl"))
    replies = {
        mmlu_prompt(row): PHRASINGS[number % 5].format("ABCD"[(row["answer"] + shift) % 4])
        for number, row in enumerate(rows)
    }
    model.answer = lambda request: replies[last_text(request)]
    traces, output = run_example(project, model, "mmlu", data)
    assert [trace["reward"] for trace in traces] == [reward] * 3018
    assert "No answer" not in output
