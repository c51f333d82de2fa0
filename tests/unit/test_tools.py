"""Configs and parsing of MCP servers, permissions and pictures."""

import json

import pytest
from pydantic import ValidationError

from rollstream.configs import AgentConfig, UsageError
from rollstream.configs.rewards import ScoringConfig
from rollstream.configs.taskset import McpServerConfig, TasksetConfig
from rollstream.pipeline.tasks.taskset import TaskSet

from ..support.pictures import RED_PNG, RED_URL
from ..support.project import merge
from ..support.rollouts import make_spec
from ..support.tools import STDIO


@pytest.mark.parametrize(
    "server", [{}, STDIO | {"url": "http://a/mcp"}, STDIO | {"api_key_var": "KEY"}, {"url": "http://me:pw@a/mcp"}]
)
def test_a_server_is_of_one_kind_and_its_config_holds_no_secret(server):
    with pytest.raises(ValidationError):
        McpServerConfig.model_validate(server)


def test_a_resume_refuses_other_tools_and_allows_another_address():
    def spec(**servers):
        return make_spec(taskset={"mcp_servers": servers})

    assert spec(a={"url": "http://a/mcp"}).changed_settings(spec(a={"url": "http://b/mcp"})) == []
    assert spec(a={"url": "http://a/mcp"}).changed_settings(spec(b={"url": "http://a/mcp"}))
    assert make_spec().changed_settings(spec(a=STDIO))


@pytest.mark.parametrize("harness", [{"id": "pi"}, {"id": "codex"}, {"id": "command", "command": ["cat"]}])
def test_a_policy_that_the_agent_would_not_keep_is_refused(harness):
    with pytest.raises(ValidationError, match="ask"):
        AgentConfig.model_validate({"harness": merge(harness, {"permissions": {"default": "deny"}})})


def tasks_with(tmp_path, *pictures):
    path = tmp_path / "tasks.jsonl"
    path.write_text("".join(json.dumps({"prompt": "p", "picture": picture}) + "\n" for picture in pictures))
    return list(TaskSet(TasksetConfig(path=str(path), prompt_images="{{ picture }}"), ScoringConfig()))


def test_pictures_travel_with_their_task_and_are_part_of_its_hash(tmp_path):
    (tmp_path / "red.jpg").write_bytes(RED_PNG)
    before = tasks_with(tmp_path, "red.jpg", RED_URL, "")
    assert [task.images for task in before] == [[RED_URL], [RED_URL], []]
    (tmp_path / "red.jpg").write_bytes(RED_PNG + b"edited")
    assert tasks_with(tmp_path, "red.jpg")[0].info.hash != before[0].info.hash


@pytest.mark.parametrize(
    ("picture", "words"),
    [
        ("gone.png", "cannot read .*gone.png"),
        ("tasks.jsonl", "not a PNG"),
        ("data:image/png,raw", "not a PNG"),
        ("huge.png", "limit of 16 MiB"),
    ],
)
def test_a_bad_picture_names_its_line(tmp_path, picture, words):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(UsageError, match=f"line 1.*{words}"):
        tasks_with(tmp_path, picture)
