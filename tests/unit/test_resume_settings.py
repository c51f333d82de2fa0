"""Which changes to a config a resume accepts."""

import pytest

from rollstream.configs.resume import MAY_CHANGE

from ..support.project import merge
from ..support.rollouts import make_spec
from ..support.surface import config_keys, config_models

BASE = {
    "taskset": {"mcp_servers": {"stock": {"url": "http://a/mcp"}}, "verify": {"command": "true"}},
    "env": {"agent": {"model": "m", "client": {"base_url": "http://a/v1"}}},
    "rewards": {
        "graded": {"fn": "judge", "args": {"model": "j", "base_url": "http://a/v1", "field": "answer"}},
        "equal": {"fn": "math"},
    },
}
ALLOWED = {
    "name": "other",
    "rollouts": 9,
    "concurrency": 1,
    "queue": "other",
    "feeds": ["trainer"],
    "limits": {"max_live": 1},
    "gateway": {"retries": 0},
    **{f"taskset.{key}": "other" for key in ("path", "id", "prompt", "system_prompt", "followups", "image")},
    "taskset.prompt_images": "other",
    **{f"taskset.{key}": "other" for key in ("rows", "include", "exclude", "where", "messages", "choices", "answer")},
    "taskset.columns": ["other"],
    "taskset.quotes": False,
    "taskset.shuffle": 1,
    "taskset.limit": 1,
    "taskset.files": {"a": "b"},
    "taskset.forward_env": ["KEY"],
    "taskset.allow_host": ["files"],
    "taskset.skip_unsupported": True,
    "taskset.mcp_servers.stock.url": "http://b/mcp",
    "taskset.mcp_servers.stock.api_key_var": "KEY",
    "env.agent.client": {"base_url": "http://b/v1", "api_key_var": "KEY"},
    "env.agent.retries": {"max_retries": 9},
    "env.agent.harness.forward_env": ["KEY"],
    **{f"env.agent.timeout.{phase}": 1 for phase in ("setup", "finalize", "scoring")},
    "rewards.graded.args.base_url": "http://b/v1",
    "rewards.graded.args.api_key_var": "KEY",
    "rewards.graded.args.provider": "openai",
    "rewards.graded.args.api": "messages",
    **{f"rewards.graded.args.{key}": {"a": "b"} for key in ("headers", "query")},
    **{f"rewards.graded.args.{key}": 1 for key in ("concurrency", "retries", "timeout", "rpm", "tpm", "max_calls")},
    "rewards.equal.args.timeout": 1,
    "rewards.graded.args.replicas": ["http://c/v1"],
    "rewards.graded.args.price": {"input": 1, "output": 2},
}
REFUSED = {
    "taskset.setup": ["true"],
    "taskset.verify.command": "false",
    "taskset.verify.code_file": "other",
    "taskset.artifacts": ["*"],
    "taskset.artifact_max_bytes": 1,
    "env.agent.model": "other",
    "env.agent.max_cost": 1,
    "env.agent.sampling.temperature": 1,
    "env.agent.max_turns": 1,
    "env.agent.timeout.rollout": 1,
    "env.agent.harness.command": ["other"],
    "env.agent.harness.metadata.grace": 5,
    "env.agent.runtime.type": "bwrap",
    "rewards.graded.weight": 2,
    "rewards.graded.args.model": "other",
}


def changes_after(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return make_spec(**BASE).changed_settings(make_spec(**merge(BASE, value)))


@pytest.mark.parametrize("key", ALLOWED)
def test_a_marked_setting_may_change(key):
    assert changes_after(key, ALLOWED[key]) == []


@pytest.mark.parametrize("key", REFUSED)
def test_any_other_change_is_named(key):
    assert changes_after(key, REFUSED[key])[0].startswith(f"{key}: ")


REMOTE = {"creates_per_second": 1, "lifetime": 600}
ALLOWED_BY_RUNTIME = {
    "prime": REMOTE | {"region": "us"},
    "modal": REMOTE | {"region": "us"},
    "kubernetes": REMOTE | dict.fromkeys(("context", "kit_claim", "namespace"), "other"),
}


@pytest.mark.parametrize("name", ALLOWED_BY_RUNTIME)
def test_where_remote_boxes_are_may_change_but_not_what_they_are(name):
    before = make_spec({"runtime": {"type": name}})
    assert before.changed_settings(make_spec({"runtime": {"type": name} | ALLOWED_BY_RUNTIME[name]})) == []
    assert before.changed_settings(make_spec({"runtime": {"type": name, "gpu": "A100"}})) != []


def test_every_mark_is_tried_above():
    """A mark on a model that the comparison does not enter would have no effect."""
    marked = {
        f"{selector}{key}"
        for selector, model in config_models()
        for key, field in config_keys(model)
        if MAY_CHANGE in field.metadata and not (selector.startswith("env") or (selector and key == "forward_env"))
        if not key.startswith("env.agent.client.")
    }
    spelled = {key.replace("stock.", "").replace("rewards.graded.args.", "reward judge: ") for key in ALLOWED}
    spelled |= {f"runtime {name}: {key}" for name, keys in ALLOWED_BY_RUNTIME.items() for key in keys}
    assert marked == {key.replace("rewards.equal.args.", "reward math: ") for key in spelled}
