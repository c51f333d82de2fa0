"""`rollstream report`"""

import json

from ..support.report import save


def test_the_command_shows_errors_beside_the_mean_and_text_as_text(project):
    folder = save(project.path / "a", [[1, 0], [1, None], [0]])
    save(project.path / "b", [[1, 1], [1, 1], [0, 0]])
    with folder.traces_path.open("ab") as file:
        file.write(b'{"version": 3, "id": "a line that a sink is still writ')
    text = project.run("report", "a", "--by", "kind", PYTHONIOENCODING="ascii").stdout
    for expected in (
        "4 scored, 1 errors",
        "0.5000 +/- 0.2887",
        "0.3333 to 0.5000",
        "1 x AgentCrashed, as in 1-1: boom 1",
        "Unfinished: 1",
        "pass^k",
        "ev\\xe9n\\u001b[2J",
    ):
        assert expected in text
    assert json.loads(project.run("report", "a", "--json").stdout)["reward"]["mean"] == 0.5
    assert "1 tasks got better and 0 got worse" in project.run("report", "a", "b").stdout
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
