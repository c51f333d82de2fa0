import inspect
import typing
from types import SimpleNamespace

import pytest

from rollstream.configs import HarnessConfig, RuntimeConfig, registry
from rollstream.configs.env import EnvConfig
from rollstream.configs.registry import BUILT_IN
from rollstream.workers import Harness, Runtime, make_agent
from rollstream.workers.runtimes.subprocess import SubprocessRuntime


@pytest.mark.parametrize("name", BUILT_IN["harness"])
def test_a_harness_gets_the_config_that_its_code_is_typed_for(name):
    harness = make_agent({"harness": {"id": name} | ({"command": ["x"]} if name in ("acp", "command") else {})}).harness
    [typed_for] = typing.get_args(type(harness).__orig_bases__[0])
    assert isinstance(harness, Harness)
    assert issubclass(typed_for, HarnessConfig)
    assert (type(harness.config), harness.config_type, harness.config.id) == (typed_for, typed_for, name)


@pytest.mark.parametrize("name", BUILT_IN["runtime"])
def test_a_runtime_gets_its_config(name):
    box = make_agent({"runtime": {"type": name}}).new_box()
    assert isinstance(box, Runtime)
    assert isinstance(box.config, RuntimeConfig)
    assert (isinstance(box.config, box.config_type), box.config.type) == (True, name)


@pytest.mark.parametrize("name", BUILT_IN["env"])
def test_a_flow_takes_the_keys_of_its_config(name):
    env = BUILT_IN["env"][name]
    keys = env.config_type().model_fields.keys() - EnvConfig.model_fields.keys() - {"user", "judge"}
    assert inspect.signature(env.load()).parameters.keys() == {"rollout", *keys}


def test_a_plugin_may_inherit_its_config_type_from_a_built_in_and_is_told_if_it_has_none(monkeypatch):
    plugins = {"child": type("Child", (SubprocessRuntime,), {}), "bare": type("Bare", (Runtime,), {})}
    entries = {name: SimpleNamespace(load=lambda plugin=plugin: plugin) for name, plugin in plugins.items()}
    monkeypatch.setattr(registry, "_entry_points", lambda _: entries)
    assert type(make_agent({"runtime": {"type": "child"}}).new_box()) is plugins["child"]
    with pytest.raises(ValueError, match="'bare' has no config_type"):
        make_agent({"runtime": {"type": "bare"}})
