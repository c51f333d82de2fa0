"""The manual stays true to the code."""

import re
import tomllib

import pytest
from pydantic import BaseModel

from rollstream.cli.main import cli
from rollstream.configs import RunConfig
from rollstream.configs.agent import ClientConfig
from rollstream.configs.env import AgenticJudgeConfig, FlowConfig, UserSimConfig
from rollstream.configs.harness import AcpHarnessConfig, BashHarnessConfig, PermissionsConfig
from rollstream.configs.registry import PRESETS
from rollstream.configs.rewards import BUILT_IN_ARGS, RewardConfig
from rollstream.configs.runtime import BwrapConfig, ContainerConfig
from rollstream.configs.taskset import McpServerConfig, VerifyConfig

from .support.project import merge, puppet_seat
from .support.world import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_are_valid(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    base = {"name": "run", "taskset": {"path": "-"}, "env": {"agent": puppet_seat()}}
    for table in map(tomllib.loads, re.findall(r"```toml\n(.*?)```", text, re.S)):
        if "project" not in table:
            own_harness = "id" in table.get("env", {}).get("agent", {}).get("harness", {})
            RunConfig.model_validate(merge(base | ({"env": {}} if own_harness else {}), table))


def keys_of(model):
    for name, field in model.model_fields.items():
        is_table = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        yield from keys_of(field.annotation) if is_table else [name]


def test_every_key_reward_and_command_is_in_the_manual():
    models = [RunConfig, ClientConfig, VerifyConfig, RewardConfig, AcpHarnessConfig, BashHarnessConfig]
    models += [
        UserSimConfig,
        AgenticJudgeConfig,
        FlowConfig,
        McpServerConfig,
        BwrapConfig,
        ContainerConfig,
        *(preset.config_type() for preset in PRESETS.values()),
    ]
    expected = {
        "config.md": {key for model in models for key in keys_of(model)},
        "rewards.md": {
            key for name, args in BUILT_IN_ARGS.items() for key in (name.split(".")[-1], *args.model_fields)
        },
        "presets.md": {word for name in PRESETS for word in name.split("-")},
        "tools.md": set(PermissionsConfig.model_fields),
        "commands.md": set(cli.commands),
    }
    for page, names in expected.items():
        assert names - set(re.findall(r"\w+", (ROOT / "docs" / page).read_text())) == set()
