"""The presets, without any third party's program."""

import json
import sys

import pytest

from rollstream.workers.scorer.scoring import Scoring

from ..support import replayer
from ..support.model import bash_call
from ..support.presets import preset, script
from ..support.rollouts import Attempt, make_spec
from ..support.world import PUPPET, shared


async def test_settings_are_laid_over_ours_in_a_private_home_and_the_secret_stays_out_of_the_trace(tmp_path):
    program = script(tmp_path / "agent", f'ARGS="$*" exec {" ".join(PUPPET)}')
    code = "chat('hi'); say(json.dumps([os.environ['ARGS'], open(os.environ['HERMES_HOME'] + '/config.yaml').read()]))"
    agent = preset("hermes", program=program, args=["--verbose"], settings={"model": {"context_length": 9}})
    args, config = json.loads((await Attempt(code, agent=agent)).replies[0])
    model = json.loads(config)["model"]
    assert (args, model["context_length"], model["default"], model["api_key"]) == (
        "--verbose",
        9,
        "some/model",
        "[redacted]",
    )


@pytest.mark.parametrize(("name", "file"), [("pi", ".pi/agent/models.json"), ("prime-agent", ".prime/models.json")])
async def test_model_settings_are_laid_over_the_models_entry(tmp_path, name, file):
    settings = {"contextWindow": 9, "compat": {"maxTokensField": "max_tokens"}}
    agent = preset(name, program=script(tmp_path / "agent", f"exec {' '.join(PUPPET)}"), model_settings=settings)
    ending = "meta({'phase': 'terminalQuiescence'}, 'ai.primeintellect.prime-agent')"
    code = f"chat('hi'); say(open(os.path.expanduser('~/{file}')).read()); {ending}"
    [model] = json.loads((await Attempt(code, agent=agent)).replies[0])["providers"]["rollstream"]["models"]
    assert (model["id"], model["contextWindow"]) == ("some/model", 9)
    assert model["compat"] == {"supportsStore": False, "maxTokensField": "max_tokens"}


def test_model_settings_cannot_name_another_endpoint():
    with pytest.raises(ValueError, match=r"set the seat's client\.base_url"):
        make_spec(preset("pi", model_settings={"baseUrl": "http://127.0.0.1:1/v1"}))


@pytest.mark.parametrize(
    "code",
    [
        "respond(_meta={'ai.prime.rlm/session-v1': report})",
        "os.makedirs(it := os.environ['RLM_HOME'] + '/sessions/a'); write(it + '/meta.json', json.dumps(report))",
    ],
    ids=["from _meta", "from its state folder"],
)
async def test_rlms_metrics_become_the_traces(tmp_path, code):
    agent = preset("rlm", program=script(tmp_path / "rlm", f"exec {' '.join(PUPPET)}"))
    attempt = await Attempt(
        f"chat('hi'); report = {{'metrics': {{'num_compactions': 2, 'stop_reason': 'x'}}}}; {code}", agent=agent
    )
    async with Scoring() as scoring:
        await scoring.score(attempt.spec, attempt.trace)
    assert attempt.trace.metrics == {"num_compactions": 2}


@pytest.mark.parametrize(
    ("code", "cap"), [("chat('', **tools); say('Warning: model 4 is unknown')", 9), ("say(call({})[1])", 1)]
)
async def test_a_presets_own_warning_or_error_is_not_the_reply(tmp_path, model, code, cap):
    agent = preset("hermes", program=script(tmp_path / "agent", f"exec {' '.join(PUPPET)}")) | model.seat
    first = "tools = {'tools': [{'type': 'shell'}]}; say(chat('first', **tools))"
    assert (await Attempt(first, code, agent=agent | {"max_turns": cap})).replies == ["first", ""]


async def test_a_presets_reply_from_a_last_call_without_tools_stands(tmp_path, model):
    model.answer = lambda request: bash_call("ls") if request.get("tools") else "42"
    agent = preset("hermes", program=script(tmp_path / "agent", f"exec {' '.join(PUPPET)}")) | model.seat
    assert (await Attempt("chat('go', tools=[{'type': 'shell'}]); say(chat('sum up'))", agent=agent)).replies == ["42"]


@pytest.mark.parametrize("then", ["", "until_cancelled()"], ids=["ends its turn", "runs out of time"])
async def test_a_preset_that_never_called_the_model_is_not_judged(tmp_path, then):
    agent = preset("hermes", program=script(tmp_path / "agent", f"exec {' '.join(PUPPET)}"))
    attempt = await Attempt(f"say('Retrying'); {then}", agent=agent | {"timeout": {"rollout": 0.3 if then else 60}})
    assert (attempt.error.type, attempt.remedy) == ("NoModelCall", "stop")
    assert "Its reply was 'Retrying'" in attempt.error.message


async def test_one_model_call_in_any_turn_is_enough_for_a_preset(tmp_path):
    agent = preset("hermes", program=script(tmp_path / "agent", f"exec {' '.join(PUPPET)}"))
    assert (await Attempt("say('a')", "chat('hi'); say('b')", "say('c')", agent=agent)).replies == ["a", "b", "c"]


WRITING = ["DONE", "SECOND", "DONE", "DONE"]
NOT_WRITING = ["DONE", "SECOND", "NO WRITE TOOL", "DONE"]


@pytest.mark.parametrize(
    ("name", "recording", "replies", "permissions"),
    [
        ("claude-code", "claude", WRITING, ["execute", "edit"]),
        ("claude-code", "claude-auto", ["DONE", "SECOND", "DONE"], []),
        ("codex", "codex", NOT_WRITING, []),
        ("codex", "codex-default-mode", ["DONE"], []),
        ("codex", "codex-failure-meta", ["HI"], []),
        ("codex", "codex-titled", ["HI", "SECOND"], []),
        ("pi", "pi", WRITING, []),
        ("pi", "pi-smollm", ["The capital of France is Paris.", "The capital of Italy is Rome."], []),
        ("kimi-code", "kimi", WRITING, ["execute", "edit", "execute"]),
        ("kimi-code", "kimi-no-terminal", WRITING, ["execute", "edit", "execute"]),
        ("hermes", "hermes", WRITING, ["edit"]),
        ("hermes", "hermes-defaults", ["DONE", "SECOND", "DONE"], []),
        ("openclaw", "openclaw", WRITING, []),
        ("opencode", "opencode", WRITING, []),
        ("opencode", "opencode-defaults", ["DONE", "SECOND", "DONE"], []),
        ("rlm", "rlm", NOT_WRITING, []),
        ("prime-agent", "prime-agent", ["DONE", "SECOND", "NO WRITE TOOL", ""], []),
    ],
)
@pytest.mark.slow
async def test_a_recorded_exchange_replays_through_the_preset(tmp_path, name, recording, replies, permissions):
    path = shared(f"transcripts/{recording}.jsonl")
    prompts = filter(None, map(replayer.prompt_of, replayer.playable(path)))
    server = '[ "$1" = gateway ] && echo "[gateway] ready" && exec cat'
    # A recording has no model calls, and a preset must make one.
    call = f"PUPPET_START=\"chat('hi')\" {' '.join(PUPPET)} < /dev/null"
    program = script(tmp_path / "agent", f"{server}\n{call}\nexec {sys.executable} -I {replayer.__file__} {path}")
    attempt = await Attempt(*prompts, agent=preset(name, program=program))
    assert [reply.strip() for reply in attempt.replies] == replies
    assert [item["kind"] for item in attempt.trace.info.get("permissions", [])] == permissions
