import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from rollstream.configs import AgentConfig, UsageError, load_config

MINIMAL = '[taskset]\npath = "t.jsonl"\n[env.agent.harness]\nid = "acp"\ncommand = ["{config_dir}/agent"]\n'


def test_defaults_and_paths_are_resolved(project):
    config = load_config(project.write("sub/my eval.toml", MINIMAL))
    assert config.name == "my-eval"
    assert config.taskset.path == str(project.path / "sub/t.jsonl")
    assert config.env.agent.harness.command == [f"{project.path}/sub/agent"]
    assert (config.env.agent.runtime.type, config.env.agent.retries.max_retries) == ("subprocess", 2)


def test_a_windows_file_gives_the_same_config(project):
    clean = load_config(project.write("a.toml", MINIMAL))
    (project.path / "a.toml").write_bytes(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode())
    assert load_config(project.path / "a.toml") == clean


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rolouts": "2"}, "rolouts: unknown key; did you mean 'rollouts'?"),
        ({"env.agent.harness.comand": "[]"}, "env.agent.harness.comand: unknown key; did you mean 'command'?"),
        (
            {"env.agent.harness.runtime.type": "subprocess"},
            "harness.runtime: unknown key; the runtime belongs to the seat",
        ),
        ({"env.agent.harness.id": "apc"}, "plugin 'apc' is not installed"),
        ({"env.agent.harness.id": "null"}, "a command needs an id"),
        ({"env.agent.runtime.type": "vm"}, "env.agent.runtime: the runtime plugin 'vm' is not installed"),
        ({"limits.max_cost": "true"}, "limits: max_cost takes a number"),
        ({"rollouts": "true"}, "rollouts takes a number"),
        ({"env.agent.model": "m"}, "a model needs an endpoint"),
        ({"env.agent.harness": "{ id = 'bash' }"}, "set `model`"),
        ({"env.agent.client.base_url": "localhost:8000"}, "base_url: give the endpoint's full URL"),
        ({"env.agent.timeout.rollout": "0"}, "env.agent.timeout.rollout: Input should be greater than 0"),
        ({"env.agent.sampling.stream": "true"}, "'stream' is not a sampling parameter"),
        ({"env.agent.sampling.temprature": "0"}, "did you mean 'temperature'?"),
        ({"name": "../x"}, "name: use 1 to 100 letters"),
        ({"taskset.path.x": "1"}, "'path' is not a table"),
        ({"taskset.artifacts": "../*"}, "is not inside the workspace"),
        ({"rewards.a.fn": "numerc"}, "did you mean 'numeric'?"),
        ({"rewards.a.fn": "exact", "rewards.a.args.feild": "x"}, "rewards.a.args.feild: unknown key; did you mean"),
        ({"rewards.a.fn": "regex", "rewards.a.args.pattern": "("}, "not a regular expression"),
        ({"rewards.a.fn": "exact", "rewards.a.weight": "nan"}, "rewards.a.weight: Input should be a finite number"),
        ({"rewards.a.fn": "verify"}, "add [taskset.verify]"),
        ({"metrics.a.fn": "exact", "metrics.a.weight": "2"}, "metrics.a.weight: unknown key"),
        ({"limits.pool": "p"}, "set max_live too"),
        ({"feeds": "['sink']"}, "'sink' is the name of rollstream's own reader"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(project, overrides, expected):
    with pytest.raises(UsageError) as error:
        load_config(project.write("a.toml", MINIMAL), overrides)
    assert expected in str(error.value)
    assert "a.toml" in str(error.value) or str(error.value).startswith("--")


@pytest.mark.parametrize(
    "client", ["{ base_url = 'http://h/v1', api_key_var = 'sk-hush' }", "{ base_url = 'http://u:hush@h' }"]
)
def test_a_secret_pasted_into_the_config_is_refused_and_not_repeated(project, client):
    with pytest.raises(UsageError, match=r"env\.agent\.client") as error:
        load_config(project.write("a.toml", MINIMAL), {"env.agent.model": "m", "env.agent.client": client})
    assert "hush" not in str(error.value)


def test_runtime_under_harness_is_an_unknown_field_in_python_too():
    with pytest.raises(ValidationError) as error:
        AgentConfig.model_validate({"harness": {"id": "bash", "runtime": {"type": "subprocess"}}})
    assert [(item["type"], item["loc"]) for item in error.value.errors()] == [
        ("extra_forbidden", ("harness", "runtime"))
    ]


def test_the_bash_agents_grace_stays_zero_beside_another_metadata_key():
    assert load_config("demo", {"env.agent.harness.metadata.max_bytes": "9"}).env.agent.harness.metadata.grace == 0


def test_overrides_take_the_type_that_the_key_needs(project, monkeypatch):
    monkeypatch.chdir(project.path)
    overrides = {
        "name": "2024",
        "env.agent.model": "3.10",
        "env.agent.client.base_url": "http://h/v1/",
        "env.agent.sampling.top_k": "5",
        "env.agent.harness.env.DEBUG": "1",
        "env.agent.harness.command": '["a", "b c"]',
        "taskset.path": "other.csv",
    }
    config = load_config(project.write("sub/a.toml", MINIMAL), overrides)
    agent = config.env.agent
    assert (config.name, agent.model, agent.client.base_url) == ("2024", "3.10", "http://h/v1")
    assert (agent.sampling.model_dump(), agent.harness.env, agent.harness.command) == (
        {"top_k": 5},
        {"DEBUG": "1"},
        ["a", "b c"],
    )
    assert config.taskset.path == str(project.path / "other.csv")


@given(
    st.dictionaries(
        st.sampled_from(
            ["name", "env", "env.agent", "env.agent.harness.id", "env.agent.client", "rewards.a", "taskset.files"]
        ),
        st.one_of(
            st.text(max_size=12), st.sampled_from(["{}", "[]", "[1]", "true", "null", "1979-05-27", "{ fn = 1 }"])
        ),
        max_size=3,
    )
)
def test_any_override_gives_a_config_or_a_message(overrides):
    try:
        config = load_config("demo", overrides)
    except UsageError as error:
        assert "demo.toml" in str(error) or str(error).startswith("--")
    else:
        assert config.taskset.path.endswith("demo-tasks.jsonl")
