"""The manual stays true to the code."""

import re
import tomllib

import pytest
from pydantic_core import PydanticUndefined

from rollstream.cli.main import cli
from rollstream.configs import AgentConfig, RunConfig
from rollstream.configs.env import FlowConfig
from rollstream.configs.harness import PermissionsConfig
from rollstream.configs.registry import BUILT_IN, PRESETS
from rollstream.configs.rewards import BUILT_IN_ARGS, RewardConfig
from rollstream.configs.sweep import load_combinations
from rollstream.configs.taskset import TasksetConfig

from ..support.project import merge, puppet_seat
from ..support.surface import config_keys, surface
from ..support.world import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
CODE_WORDS = {
    word
    for page in PAGES
    for code in re.findall(r"`([^`\n]+)`", page.read_text())
    for word in re.findall(r"[\w-]+", code)
}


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
        if "sweep" in table:
            assert (
                len(load_combinations({"name": "run", "env": {"agent": {"harness": {"id": "bash"}}}} | table, {})[1])
                > 1
            )
        elif "project" not in table:
            own_harness = "id" in table.get("env", {}).get("agent", {}).get("harness", {})
            RunConfig.model_validate(merge(base | ({"env": {}} if own_harness else {}), table))


def tables(page):
    """The rows of the page's tables by heading. A row maps each column's name to its cell."""
    found = {}
    for heading, text in re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text(), re.M | re.S):
        for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
            header, _, *rows = [[it.strip() for it in re.split(r"(?<!\\)\|", row)[1:-1]] for row in table.splitlines()]
            found.setdefault(heading, []).extend(dict(zip(header, row, strict=True)) for row in rows)
    return found


def rows_with(page, column):
    return [row for rows in tables(page).values() for row in rows if column in row]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def leaves(*models, prefix=""):
    """The fields by dotted key, for keys that hold no table of ours."""
    fields = {}
    for model in models:
        fields = {prefix + key: field for key, field in config_keys(model)} | fields
    return {key: field for key, field in fields.items() if not any(it.startswith(f"{key}.") for it in fields)}


def config_sections():
    harnesses, runtimes, envs = ([it.config_type() for it in BUILT_IN[kind].values()] for kind in BUILT_IN)
    return {
        "The run": (leaves(RunConfig), ("taskset.", "env.", "rewards.", "metrics.")),
        "`[taskset]`": (leaves(TasksetConfig), ()),
        "`[env]`": (leaves(*envs, FlowConfig), ("agent.",)),
        "`[env.agent]`": (leaves(AgentConfig) | leaves(*runtimes, prefix="runtime."), ("harness.",)),
        "`[env.agent.harness]`": (leaves(type(AgentConfig().harness), *harnesses), ()),
        "`[rewards.NAME]` and `[metrics.NAME]`": (leaves(RewardConfig), ()),
    }


def as_value(cell):
    """A default that the manual gives as one plain value; else None."""
    if number := re.fullmatch(r"([\d.]+)( MiB)?", cell):
        return float(number[1]) * (2**20 if number[2] else 1)
    return cell[1:-1] if re.fullmatch(r"`[\w-]+`", cell) else None


@pytest.mark.parametrize("heading", config_sections())
def test_the_config_page_has_each_key_with_its_default_and_no_other(heading):
    fields, elsewhere = config_sections()[heading]
    documented = set()
    for row in tables("config.md")[heading]:
        for name in (name.removesuffix(".NAME") for name in code_in(row["Key"])):
            # A row for a table stands for its keys, if the manual names each of them somewhere in code type.
            inner = {key for key in fields if key.startswith(f"{name}.")}
            assert name in fields or inner, f"there is no key {name}"
            is_seat = name in ("user", "judge")
            documented |= {name} | {key for key in inner if is_seat or key.rpartition(".")[2] in CODE_WORDS}
            default = fields[name].default if name in fields else None
            if as_value(row["Default"]) is not None and default not in (None, PydanticUndefined):
                assert as_value(row["Default"]) == default, name
    assert {key for key in fields if not key.startswith(elsewhere)} - documented == set()


def commands_of(group, prefix=""):
    for name, command in group.commands.items():
        yield from commands_of(command, f"{name} ") if hasattr(command, "commands") else [(prefix + name, command)]


@pytest.mark.parametrize(
    ("name", "command"), dict(commands_of(cli)).items(), ids=lambda it: it if type(it) is str else ""
)
def test_a_command_is_documented_with_the_options_that_it_has(name, command):
    usages = [usage for row in rows_with("commands.md", "Command") for usage in code_in(row["Command"])]
    [usage] = [usage for usage in usages if f"{usage} ".startswith(f"{name} ")]
    options = {flag for it in command.params if not getattr(it, "hidden", True) for flag in it.opts}
    options = {flag for flag in options if flag.startswith("--")}
    in_usage = set(re.findall(r"--[\w-]+", usage))
    assert in_usage <= options
    shared = {"--redis", "--dry-run"} if not name.startswith("worker") else options
    assert options - in_usage <= shared & CODE_WORDS


def test_each_built_in_reward_is_documented_with_its_arguments():
    rows = {code_in(row["`fn`"])[0]: set(code_in(row["`args`"])) for row in rows_with("rewards.md", "`args`")}
    guards = {f"prime_agent.{name}" for row in rows_with("rewards.md", "Guard") for name in code_in(row["Guard"])}
    assert rows | {guard: set() for guard in guards} == {
        name: set(args.model_fields) for name, args in BUILT_IN_ARGS.items()
    }


def test_the_page_on_tools_lists_each_kind_that_permissions_take():
    assert set(PermissionsConfig.model_fields) <= set(code_in((ROOT / "docs/tools.md").read_text().replace("```", "")))


def test_the_table_of_presets_is_true():
    columns = ("Model API", "Can deny tools")
    rows = {code_in(row["`id`"])[0]: tuple(map(row.get, columns)) for row in rows_with("presets.md", columns[0])}
    assert rows == {name: (it.api, "yes" if it.config_type().asks_before else "no") for name, it in PRESETS.items()}


def test_each_error_type_has_its_entry_for_troubleshooting():
    """`Retry` and `HandedBack` are reasons in events, and `Failure` is only a base class."""
    types = {name.removeprefix("error type ") for name in surface() if name.startswith("error type ")}
    headings = re.findall(r"^### `(\w+)`$", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert sorted(headings) == sorted(types - {"Retry", "HandedBack", "Failure"} | {"MissingAcpMeta"})


def test_each_path_that_the_architecture_page_names_exists():
    named = re.findall(r"`((?:configs|schemas|pipeline|workers|cli|tests)/[\w./]*)`", ARCHITECTURE.read_text())
    assert len(named) > 20
    assert [path for path in named if not (ROOT / path).exists()] == []
