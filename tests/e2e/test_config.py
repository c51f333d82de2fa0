import json

import pytest

from rollstream.configs.loading import EXAMPLES


@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.toml")))
def test_every_shipped_config_passes_a_dry_run(project, example):
    resolved = json.loads(project.run("run", example, "--dry-run", "--rollouts", "3").stdout)
    assert (resolved["name"], resolved["rollouts"]) == (example, 3)
    assert not (project.path / "runs").exists()


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["run", "dmo"], "did you mean 'demo'?"),
        (["run", "broken.toml"], "line 2"),
        (["run", "demo", "--fersh"], "--fresh"),
        (["run", "demo", "--taskset.limit"], "needs a value"),
        (["run", "demo", "--env.agent.client.api_key_var", "NO_SUCH_KEY"], "NO_SUCH_KEY, named in env.agent.client"),
        (["submit", "demo"], "pass --redis URL"),
        (["run", "demo", "--taskset.path", "null"], "taskset.path: this key is required"),
        (["report", "."], "is not a run's folder"),
    ],
)
def test_bad_usage_exits_with_2_and_creates_nothing(project, args, expected):
    project.write("broken.toml", "a = 1\nb = \n")
    assert expected in project.run(*args, code=2).stderr
    assert not (project.path / "runs").exists()
