"""The files that a reward imports travel with it."""

import shutil

import pytest

from rollstream.configs import UsageError, load_config
from rollstream.pipeline.producer import Plan
from rollstream.workers.user_code import load_function

FILES = {
    "grading/reward.py": (
        "import json, pytest\nimport helper\nimport lib.deep\nfrom lib import other as o\nfrom . import beside\n"
        "def f():\n    from late import X\n"
        "    return [json.dumps(helper.X), lib.deep.X, o.X, beside.X, X, pytest.__name__]"
    ),
    "grading/helper.py": "from constants import X",
    "grading/constants.py": "X = 1",
    "grading/beside.py": "X = 2",
    "grading/late.py": "X = 3",
    "grading/lib/__init__.py": "",
    "grading/lib/deep.py": "from .other import X as Y\nX = Y + 1",
    "grading/lib/other.py": "X = 4",
}
NOT_SENT = {f"grading/{name}.py": "raise SystemExit" for name in ("json", "pytest", "unused", "lib/unused")}


def spec_of(project, files):
    for name, text in files.items():
        project.write(name, text)
    path = project.config(["a"], rewards={"correct": {"fn": "grading/reward.py:f"}})
    return Plan(load_config(path), project.path).spec


def test_each_run_gets_its_own_copy_of_what_its_reward_imports(project):
    first, second = spec_of(project, FILES | NOT_SENT), spec_of(project, {"grading/constants.py": "X = 9"})
    shutil.rmtree(project.path / "grading")
    assert sorted(first.sources.values()) == sorted(FILES.values())
    for spec, value in ((first, "1"), (second, "9"), (first, "1")):
        assert load_function("r:f", spec.user_file("grading/reward.py"))() == [value, 5, 4, 2, 3, "pytest"]


def test_a_resume_sees_an_edited_import_unless_the_run_has_no_record_of_it(project):
    first, second = spec_of(project, FILES), spec_of(project, {"grading/constants.py": "X = 9"})
    assert first.changed_settings(second) == ["rewards.correct.imports.constants.py: its file was edited"]
    first.sources = {"grading/reward.py": FILES["grading/reward.py"]}
    assert first.changed_settings(second) == []


def test_too_many_imported_files_are_refused(project):
    chain = {f"grading/step{number}.py": f"import step{number + 1}" for number in range(202)}
    with pytest.raises(UsageError, match="imports more than 200 files"):
        spec_of(project, chain | {"grading/reward.py": "import step0"})
