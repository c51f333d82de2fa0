"""How a [sweep] becomes runs."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.configs import UsageError, load_config
from rollstream.configs.loading import load_scoring
from rollstream.configs.sweep import load_combinations
from rollstream.configs.sweep_labels import label_values, run_name

BASE = """
[taskset]
path = "a.jsonl"
prompt = "{{ question }}"
[env.agent]
model = "m"
client = { base_url = "http://127.0.0.1:1/v1", api_key_var = "OWN_KEY" }
sampling = { temperature = 0.5 }
harness = { id = "acp", command = ["agent"] }
"""


@pytest.fixture
def runs(tmp_path):
    def load(sweep, /, **overrides):
        (tmp_path / "week.toml").write_text(f"{BASE}\n[sweep]\n{sweep}" if sweep else BASE)
        _, found, _ = load_combinations(tmp_path / "week.toml", overrides)
        return {run.config.name: run.config for run in found}

    return load


@pytest.mark.parametrize(
    ("sweep", "labels"),
    [
        ('"env.agent.model" = ["gpt-4.1", "Qwen/Qwen3-8B"]', ["gpt-4_1", "Qwen-Qwen3-8B"]),
        ("env.agent.sampling.temperature = [0, 0.7, 'null']", ["temperature-0", "temperature-0_7", "no-temperature"]),
        ('"env.agent.client" = [{ base_url = "http://gpu-1:80/v1", rpm = 5 }]', ["gpu-1-80"]),
        ('"env.agent.sampling" = [{ top_p = 0.9 }, {}]', ["top_p-0_9", "no-sampling"]),
        ('"taskset.path" = ["gsm8k/test.jsonl", "math500.jsonl.gz"]', ["gsm8k-test", "math500"]),
        ('taskset = [{ path = "a.csv", limit = 5 }, { path = "a.csv", limit = 9 }]', ["a", "a-limit-9"]),
        (
            '"env.agent.harness" = [{ id = "bash" }, { id = "acp", command = ["python3", "{config_dir}/mine.py"] }]',
            ["bash", "mine"],
        ),
        ('"env.agent.harness" = [{ id = "bash", label = "ours" }, { id = "chat" }]', ["ours", "chat"]),
        ('"env.agent.model" = ["big", "Big", "模型"]', ["big", "Big-[0-9a-f]{6}", "[0-9a-f]{6}"]),
        ('"env.agent.model" = ["x", "y"]\nrollouts = [1, 2]', [f"{m}-rollouts-{n}" for m in "xy" for n in "12"]),
    ],
)
def test_runs_have_readable_names(runs, sweep, labels):
    assert re.fullmatch(" ".join(f"week-{label}" for label in labels), " ".join(runs(sweep)))


def test_a_table_replaces_the_files_and_other_axes_and_overrides_go_into_it(runs, tmp_path):
    sweep = '"env.agent.sampling.seed" = [7]\n"env.agent.sampling" = [{ top_p = 0.9 }]\ntaskset = [{ path = "b.csv" }]'
    [config] = runs(sweep, **{"taskset.limit": "3"}).values()
    assert config.env.agent.sampling.model_dump(exclude_none=True) == {"top_p": 0.9, "seed": 7}
    assert (config.taskset.path, config.taskset.prompt, config.taskset.limit) == (str(tmp_path / "b.csv"), None, 3)


def test_a_group_sets_several_keys_and_a_provider_never_gets_the_files_key(runs):
    found = runs(
        """
        [[sweep.models]]
        env.agent = { model = "own" }
        [[sweep.models]]
        env.agent = { model = "gpt-5", client.provider = "openai" }
        "env.agent.sampling" = { top_p = 0.5 }
        """
    )
    own, hosted = (found[name].env.agent for name in ("week-own", "week-gpt-5"))
    assert (own.client.api_key_var, own.sampling.temperature, own.harness.id) == ("OWN_KEY", 0.5, "acp")
    assert (hosted.client.api_key_var, hosted.sampling.temperature) == ("OPENAI_API_KEY", None)


def test_the_command_line_adds_changes_and_removes_axes(runs, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    sweep = '"env.agent.model" = ["x", "y"]'
    found = runs(sweep, **{"sweep.taskset.path": '["b.csv"]', "sweep.env.agent.model": '["z"]', "name": "2026"})
    assert {name: it.taskset.path for name, it in found.items()} == {"2026-z-b": str(tmp_path / "here/b.csv")}
    assert list(runs(sweep, sweep="null")) == list(runs(sweep, **{"sweep.env.agent.model": "null"})) == ["week"]


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        ('"env.agent.modle" = ["x"]', {}, "did you mean 'model'"),
        ('"env.agent.max_turns" = [1, "many"]', {}, "in the sweep's run week-many"),
        ('"env.agent.model" = "x"', {}, "needs a list"),
        ('"env.agent.model" = []', {}, "needs a list"),
        ("#", {}, "give keys with lists"),
        ('"env.agent.model" = ["x", "x"]', {}, "would have the same settings"),
        ('"env.agent.model" = ["x"]\nenv.agent.model = ["y"]', {}, "given twice"),
        ('"env.agent.model" = ["x"]\nmodels = [{ env.agent.model = "y" }]', {}, "both env.agent.model and models"),
        ('"env.agent.model" = ["x"]', {"env.agent.model": "y"}, "would undo the sweep's axis"),
        ('"env.agent.harness" = [{ id = "chat" }]', {"env.agent.harness.id": "bash"}, "would undo the sweep's axis"),
        ('"limits.max_cost" = [1, 2]', {}, "holds for the whole sweep"),
        ('name = ["a"]', {}, "holds for the whole sweep"),
        ('taskset = [{ path = "a", label = "a b" }]', {}, "not valid as a label"),
        ('taskset = [{ path = "a", label = "x" }, { path = "b", label = "x" }]', {}, "two values"),
        ("\n".join(f"key{n} = {list(range(100))}" for n in range(5)), {}, "10,000,000,000 runs"),
    ],
)
def test_a_mistake_is_named(runs, sweep, overrides, message):
    with pytest.raises(UsageError, match=message):
        runs(sweep, **overrides)


def test_what_takes_one_run_does_not_ignore_a_sweep(runs, tmp_path):
    runs('"env.agent.model" = ["x"]')
    with pytest.raises(UsageError, match="only `run`, `submit` and `doctor` take a sweep"):
        load_config(tmp_path / "week.toml")
    assert load_scoring(tmp_path / "week.toml")[0].rewards == {}
    runs('"rewards.r.fn" = ["exact", "numeric"]')
    with pytest.raises(UsageError, match="varies the rewards"):
        load_scoring(tmp_path / "week.toml")


KEYS = st.sampled_from(["id", "path", "command", "model", "x"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=60) | st.sampled_from(["a.b", "a-b", "A/b"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60)
@given(KEYS, st.lists(VALUES, min_size=1, max_size=4, unique_by=str))
def test_names_are_valid_and_differ_and_a_new_value_renames_none(key, values):
    labels = label_values(key, values, [None] * len(values))
    assert label_values(key, values[:-1], [None] * (len(values) - 1)) == labels[:-1]
    names = []
    for pair in [(first, second) for first in labels for second in labels]:
        names.append(run_name("s" * 80, pair, names))
    assert len({name.lower() for name in names}) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name) for name in names)
