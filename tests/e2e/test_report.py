"""`rollstream report`"""

import json
import re

from ..support.project import read_jsonl
from ..support.report import save


def test_the_command_shows_errors_beside_the_mean_and_text_as_text(project):
    folder = save(project.path / "a", [[1, 0], [1, None], [0]])
    save(project.path / "b", [[1, 1], [1, 1], [0, 0]])
    with folder.traces_path.open("ab") as file:
        file.write(b'{"version": 3, "id": "a line that a sink is still writ')
    text = project.run("report", "a", "--by", "kind", PYTHONIOENCODING="ascii").stdout
    for expected in (
        "4 scored, 1 error",
        "0.5000 +/- 0.2887",
        "0.3333 to 0.5000",
        "1 x AgentCrashed, as in 1-1: boom 1",
        "Unfinished: 1 more rollout has no result",
        "the same `rollstream run` command, without --fresh, resumes it",
        "pass^k",
        "ev\\xe9n\\u001b[2J",
    ):
        assert expected in text
    assert json.loads(project.run("report", "a", "--json").stdout)["reward"]["mean"] == 0.5
    assert "1 task got better and 0 got worse" in project.run("report", "a", "b").stdout
    assert "did you mean 'kind'?" in project.run("report", "a", "--by", "knid", code=2).stderr


def test_a_damaged_file_is_refused_with_its_line(project):
    folder = save(project.path / "a", [[1], [0]])
    first, second = folder.traces_path.read_text().splitlines(keepends=True)
    for text, expected in (
        (first + "{oops\n" + second, "line 2 is not a trace"),
        (first + first, "has rollout 0-0 twice"),
        (first + second.replace("0" * 32, "1" * 32), "line 2 is from another run"),
        (first.replace('"version":3', '"version":4'), "upgrade rollstream"),
    ):
        folder.traces_path.write_text(text)
        assert expected in project.run("report", "a", code=2).stderr


def test_a_page_holds_a_bounded_choice_of_transcripts_with_text_as_text(project):
    folder = save(project.path / "a", [[task % 2] for task in range(30)] + [[None]])
    traces = read_jsonl(folder.traces_path)
    for trace, count, text in ((traces[0], 1, "<script>" * 50_000), (traces[1], 1500, "step")):
        trace["nodes"] = [{"parent": n - 1 if n else None, "message": user(f"{text} {n}")} for n in range(count)]
    folder.traces_path.write_text("".join(json.dumps(trace) + "\n" for trace in traces))
    project.run("report", "a", "--html", "pages/a.html")
    page = (project.path / "pages/a.html").read_text()
    assert (page.count('class="sample"'), len(page) < 150_000) == (20, True)
    assert all(text in page for text in ("boom 30", "&lt;script&gt;", "more characters", "1,500 steps are too many"))
    assert re.findall(r'<script|<link|(?:src|href)="[^#]', page) == []
    assert "is not a page" in project.run("report", "a", "--html", folder.traces_path, code=2).stderr


def user(text):
    return {"role": "user", "content": text}


def test_runs_of_one_name_are_told_apart_and_each_counts_once(project):
    for place, score in (("x", 0), ("y", 1), ("z", 0.5)):
        (project.path / place).mkdir()
        save(project.path / place / "run", [[score]] * 3)
    board = json.loads(project.run("report", "x/run", "y/run", "z/run", "./x/run", "--json").stdout)
    assert [(it["name"], it["reward"]["mean"]) for it in board["runs"]] == [("y/run", 1), ("z/run", 0.5), ("x/run", 0)]
