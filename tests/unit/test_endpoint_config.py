"""`provider`, `api`, `headers` and `query`."""

import re

import pytest

from rollstream.configs import UsageError, load_config
from rollstream.configs.endpoint import PROVIDERS

CLIENT = "env.agent.client"
OWN = """
taskset.path = "t.jsonl"
env.agent.model = "m"
env.agent.client = { base_url = "http://own/v1", api_key_var = "OWN", headers = { x-own = "${OWN}" }, type = "eval" }
rewards.a = { fn = "judge", args = { model = "j", field = "answer", base_url = "http://own/v1", api_key_var = "OWN" } }
"""
ANTHROPIC = {"provider": "anthropic", **PROVIDERS["anthropic"]}


@pytest.mark.parametrize("config", ["demo", "gsm8k", "own.toml"])
def test_a_provider_on_the_command_line_replaces_the_files_endpoint(project, config):
    path = project.write(config, OWN) if config == "own.toml" else config
    client = load_config(path, {f"{CLIENT}.provider": "anthropic", "env.agent.model": "2026"}).env.agent.client
    assert client.model_dump() == ANTHROPIC | {"type": "eval"}
    assert (client.base_url, client.api_key_var) == ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY")


def test_a_judge_takes_a_provider_too(project):
    args = load_config(project.write("a.toml", OWN), {"rewards.a.args.provider": "anthropic"}).rewards["a"].args
    assert args.items() >= ANTHROPIC.items()


def test_a_key_that_is_given_wins_over_the_providers():
    overrides = {f"{CLIENT}.base_url": "http://proxy/v1", f"{CLIENT}.provider": "openai", f"{CLIENT}.api": "chat"}
    client = load_config("demo", overrides).env.agent.client
    assert (client.base_url, client.api, client.api_key_var) == ("http://proxy/v1", "chat", "OPENAI_API_KEY")


def test_keys_that_are_not_used_stay_out_of_the_record():
    assert load_config("demo").env.agent.client.model_dump() == {"type": "eval", "base_url": "builtin:scripted"}


@pytest.mark.parametrize(
    ("client", "expected"),
    [
        ("provider = 'antropic'", "did you mean 'anthropic'?"),
        ("provider = 'ollama', base_url = 'https://api.openai.com/v1'", "remove one of them"),
        ("provider = 'ollama', api = 'gemini'", "'chat', 'responses' or 'messages'"),
        ("provider = 'anthropic', type = 'train'", 'set api = "chat"'),
        ("base_url = 'http://a/v1?api-version=1'", "give it as query ="),
        ("provider = 'ollama', headers = { Api-Key = 'sk-123456789' }", "must name a variable"),
        ("provider = 'ollama', query = { access_token = 'sk-1234567890123456' }", "must name a variable"),
        ("provider = 'ollama', query = { key = '$MY_KEY' }", "must name a variable"),
        ("provider = 'ollama', headers = { a = '${MY KEY}' }", "as ${NAME}"),
        ('provider = "ollama", headers = { a = "b\\r\\nc: d" }', "must be one line"),
        ("provider = 'ollama', headers = { 'a b' = 'c' }", "not a header that can be set"),
        ("provider = 'ollama', headers = { Content-Length = '1' }", "not a header that can be set"),
    ],
)
def test_a_mistake_is_named(client, expected):
    with pytest.raises(UsageError, match=re.escape(expected)) as raised:
        load_config("demo", {CLIENT: f"{{ {client} }}"})
    assert "sk-123" not in str(raised.value)
