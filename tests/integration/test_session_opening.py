"""Authentication, modes and config options of an ACP session."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from rollstream.configs import HarnessConfig
from rollstream.configs.harness import AcpHarnessConfig
from rollstream.workers.harnesses.acp import ConfiguredAcpHarness

from ..support.rollouts import Attempt
from ..support.world import PUPPET

GUARDED_AGENT = str(Path(__file__).parent.parent / "support/guarded_agent.py")
# Makes the puppet give the responses in ANSWERS, by method.
ANSWERING = """
answers, plain = json.loads(os.environ['ANSWERS']), receive
def receive():
    while (message := plain()) and message.get('method') in answers:
        send(id=message['id'], **answers[message['method']])
    return message
"""
KEY, LOGIN = {"id": "key", "name": "API key"}, {"id": "login", "name": "Log in", "type": "terminal"}
DEMAND = {"error": {"code": -32000, "message": "Authentication required"}}
REFUSAL = {"error": {"code": -32603, "message": "not today"}}
MODES = {"currentModeId": "ask", "availableModes": [{"id": "ask", "name": "Ask"}, {"id": "plan", "name": "Plan"}]}


def hello(*methods):
    return {"initialize": {"result": {"protocolVersion": 1, "authMethods": methods}}}


def select(name, current, *others, **more):
    values = [{"value": value, "name": value} for value in (current, *others)]
    return {"id": name, "name": name, "type": "select", "currentValue": current, "options": values, **more}


def session(*options, **more):
    return {"session/new": {"result": {"sessionId": "s1", "configOptions": options, **more}}}


def after_setting(*options):
    return {"session/set_config_option": {"result": {"configOptions": options}}}


def opened(answers, **harness):
    env = {"PUPPET_START": ANSWERING, "ANSWERS": json.dumps(answers)}
    return Attempt("say(json.dumps(received))", agent={"harness": {"env": env, **harness}})


def requests_of(attempt):
    return {request["method"]: request["params"] for request in json.loads(attempt.replies[0])}


EFFORT, MODE = select("effort", "low", "high"), select("style", "ask", "plan", category="mode")


async def test_an_agent_on_the_official_sdk_is_signed_in_and_gets_its_mode_and_options():
    options = {"effort": "high", "fast": True, "model": "large"}
    harness = {"command": [sys.executable, GUARDED_AGENT], "auth_method": "key", "mode": "plan"}
    attempt = await Attempt("hi", agent={"harness": harness | {"config_options": options}})
    client = f"rollstream {version('rollstream')}"
    assert json.loads(attempt.replies[0]) == options | {"signed_in": "key", "mode": "plan", "client": client}


async def test_without_the_keys_nothing_more_is_sent_or_recorded():
    attempt = await opened(hello(KEY) | session(EFFORT, modes=MODES))
    requests = requests_of(attempt)
    assert list(requests) == ["initialize", "session/new", "session/prompt"]
    assert "session" not in requests["initialize"]["clientCapabilities"]
    recorded = json.loads(attempt.line)["agent"]["config"]["harness"]
    assert not recorded.keys() & {"auth_method", "mode", "config_options"}


async def test_a_null_result_is_a_success():
    nulls = {method: {"result": None} for method in ("authenticate", "session/set_mode")}
    requests = requests_of(await opened(hello(KEY) | session(modes=MODES) | nulls, auth_method="key", mode="plan"))
    assert (requests["authenticate"], requests["session/set_mode"]["modeId"]) == ({"methodId": "key"}, "plan")


async def test_the_mode_is_set_as_an_option_where_the_agent_has_only_that():
    requests = requests_of(await opened(session(MODE) | after_setting(select("style", "plan")), mode="plan"))
    assert requests["session/set_config_option"] == {"sessionId": "s1", "configId": "style", "value": "plan"}


@pytest.mark.parametrize(
    ("answers", "method", "words"),
    [
        (hello(KEY, LOGIN) | {"session/new": DEMAND}, None, "set harness.auth_method to one of 'key' (API key). "),
        (hello(KEY) | {"session/prompt": DEMAND}, None, "demands authentication; set harness.auth_method"),
        ({"session/new": DEMAND}, None, "the agent offers no method"),
        (hello(KEY), "kye", "cannot be 'kye'; set harness.auth_method to one of 'key'"),
        (hello(LOGIN), "login", "offers only 'login', for a terminal"),
        (hello(KEY) | {"authenticate": REFUSAL}, "key", "not today"),
        (hello(KEY) | {"authenticate": {"result": {}}, "session/new": DEMAND}, "key", "even after signing in by 'key'"),
    ],
)
async def test_a_failure_to_authenticate_stops_the_run_and_lists_the_methods(answers, method, words):
    attempt = await opened(answers, auth_method=method)
    assert (attempt.error.type, attempt.remedy) == ("AgentNotAuthenticated", "stop")
    assert words in attempt.error.message


async def test_another_error_with_the_same_code_is_a_crash():
    attempt = await opened({"session/new": {"error": {"code": -32000, "message": "disk full"}}})
    assert (attempt.error.type, attempt.remedy) == ("AgentCrashed", "none")


async def test_a_method_that_waits_for_a_person_is_named_when_the_time_is_up():
    start = f"{ANSWERING}\nreceive(); time.sleep(600)"
    harness = {"env": {"PUPPET_START": start, "ANSWERS": json.dumps(hello(KEY))}, "auth_method": "key"}
    attempt = await Attempt("", agent={"harness": harness, "timeout": {"setup": 0.5}})
    assert "if 'key' waits for a person" in attempt.error.message


@pytest.mark.parametrize(
    ("answers", "mode", "options", "words"),
    [
        (session(modes=MODES), "yolo", None, 'no mode \'yolo\'; set harness.mode to one of "ask", "plan"'),
        (session(), "plan", None, "it offers none, so remove harness.mode"),
        (session(modes=MODES) | {"session/set_mode": REFUSAL}, "plan", None, "not today"),
        (session(MODE, modes=MODES), "plan", {"style": "ask"}, "name two modes"),
        (session(EFFORT, MODE), None, {"efort": "low"}, 'config_options can be "effort", "style"'),
        (session(), None, {"effort": "low"}, "it offers none, so remove harness.config_options"),
        (session(EFFORT), None, {"effort": True}, 'no value true; set harness.config_options.effort to one of "low"'),
        (session(EFFORT) | after_setting(EFFORT), None, {"effort": "high"}, 'given effort = "high", but reports "low"'),
        (session(EFFORT) | after_setting(), None, {"effort": "high"}, "no longer offers"),
        (session(7, {"id": "effort", "type": "slider"}, modes=[]), None, {"effort": "low"}, "no option 'effort'"),
    ],
)
async def test_what_the_agent_does_not_offer_or_keep_is_refused(answers, mode, options, words):
    attempt = await opened(answers, mode=mode, config_options=options)
    assert (attempt.error.type, attempt.remedy, attempt.trace.turns) == ("Unsupported", "stop", [])
    assert words in attempt.error.message


def test_a_number_is_no_value_for_an_option():
    with pytest.raises(ValueError, match="write a number in quotes"):
        AcpHarnessConfig(command=["agent"], config_options={"effort": 1})


async def test_a_plugins_own_key_named_mode_is_not_a_session_mode(monkeypatch):
    class PluginConfig(HarnessConfig):
        mode: str = "quick"
        command: list[str] = PUPPET

    config = PluginConfig(id="plugin", metadata={"grace": 0})
    monkeypatch.setattr(ConfiguredAcpHarness, "__init__", lambda harness, _: setattr(harness, "config", config))
    assert (await Attempt("say('ok')")).replies == ["ok"]
