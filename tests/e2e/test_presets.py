"""`rollstream harness`, without any third party's program."""

import json
import re
import sys

import pytest

from ..support.presets import preset, script
from ..support.world import PUPPET, wait_for


@pytest.fixture
def host(project):
    """A host with an empty cache, whose node is Python and whose npm installs the puppet as Codex."""
    tools = project.path / "tools"
    script(tools / "node", f'echo "${{NODE_VERSION:-24.16.0}} {sys.executable}"')
    script(
        tools / "npm",
        '[ "$1" = config ] && echo "${OWN_CUTOFF:-null}" && exit\n'
        f'echo "$@" >> {project.path}/installs; until [ -e {project.path}/gate ]; do sleep 0.05; done\n'
        f'[ -z "$BROKEN" ] || {{ echo "no such package"; exit 1; }}\n'
        f"mkdir -p node_modules/.bin; cp {PUPPET[-1]} node_modules/.bin/codex-acp",
    )
    project.env |= {"PATH": f"{tools}:/usr/bin:/bin", "ROLLSTREAM_CACHE": str(project.path / "cache")}
    return project


def listed(host):
    return {row["id"]: row for row in json.loads(host.run("harness", "list", "--json").stdout)}


@pytest.mark.slow
def test_installs_at_once_do_the_work_once_and_a_run_then_finds_it(host):
    host.config(["say(chat('ok'))"], agent=preset("codex", env={"PUPPET_GREET": "send(id=receive()['id'], result={})"}))
    assert "rollstream harness install codex" in host.run("run", "run.toml", code=2).stderr
    installs = [host.start("harness", "install", "codex") for _ in range(3)]
    for install in installs:
        install.wait_to_say("Installing")
    assert listed(host)["codex"]["installed"] == "no"
    host.open_gate()
    assert [install.finish() for install in installs] == [0, 0, 0]
    [call] = (host.path / "installs").read_text().splitlines()
    assert "--ignore-scripts" in call and call.endswith("codex-acp@2.13.0")
    rows = listed(host)
    assert (rows["codex"]["installed"], rows["pi"]["installed"], rows["pool"]["tested"]) == ("yes", "no", "untested")
    host.run("run", "run.toml")


@pytest.mark.parametrize("own_cutoff", ["", "Wed Dec 23 2026"])
def test_npm_resolves_as_of_the_presets_date_unless_the_user_has_a_cutoff_and_is_then_told(host, own_cutoff):
    host.open_gate()
    said = host.run("harness", "install", "codex", OWN_CUTOFF=own_cutoff).stderr
    is_pinned = bool(re.search(r" --before=\d{4}-\d\d-\d\dT00:00:00Z ", (host.path / "installs").read_text()))
    assert (is_pinned, "may differ from the tested ones" in said) == (not own_cutoff, bool(own_cutoff))


def test_an_install_that_was_killed_is_done_again_once_its_npm_has_ended(host):
    killed = host.start("harness", "install", "codex")
    wait_for((host.path / "installs").exists)
    killed.kill()
    second = host.start("harness", "install", "codex")
    second.wait_to_say("Installing")
    host.open_gate()
    assert (second.finish(), "now installed" in second.output) == (0, True)


@pytest.mark.parametrize(
    ("name", "env", "words"),
    [
        ("codex", {"BROKEN": "1"}, "no such package"),
        ("codex", {"NODE_VERSION": "20.20.2"}, "needs Node.js 22.19 or later, with npm, and PATH has 20.20.2"),
        ("codx", {}, "did you mean 'codex'"),
        ("rlm", {}, "put 'rlm' on PATH"),
    ],
)
def test_an_install_that_cannot_be_done_says_why(host, name, env, words):
    host.open_gate()
    assert words in host.run("harness", "install", name, code=2, **env).stderr
    assert not list(host.path.glob("cache/agents/*/installed"))


def test_check_reports_each_step(project):
    report = json.loads(project.run("harness", "check", "bash", "--json").stdout)
    assert [(step["step"], step["ok"]) for step in report["steps"]] == [
        (step, True) for step in ("session", "model", "tool call", "first turn", "second turn", "cancel")
    ]
    assert (report["protocol"]["messages"] > 5, report["protocol"]["departures"]) == (True, [])


@pytest.mark.parametrize(
    ("command", "code"),
    [pytest.param(["doctor"], 0, marks=pytest.mark.slow), (["harness", "check"], 1)],
    ids=["doctor", "check"],
)
def test_departures_from_the_protocol_are_named_without_secrets_or_control_codes(project, command, code):
    start = "raw('using ' + os.environ['AGENT_KEY'])"
    new = "update('plan', entries=[], **{'\\x1b[2J': 1}); exec = lambda *_: None"
    harness = {"env": {"PUPPET_START": start, "PUPPET_NEW": new}, "forward_env": ["AGENT_KEY"]}
    project.config(["ok"], agent={"harness": harness})
    said = project.run(*command, "run.toml", code=code, AGENT_KEY="a-secret-of-mine").stdout
    assert re.search(r"^warning .*depart from ACP", said, re.M), said
    assert "belongs on stderr: 'using [redacted]'" in said
    assert "params.update.\\u001b[2J is not a field of ACP" in said


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        # It forgets, has no tools, and does not read while it waits for the model.
        ("exec = lambda prompt, _: prompt and say(chat(prompt))", [True, True, False, True, False, False]),
        ("exec = lambda prompt, _: prompt and say('hi')", [True, False, False, True, False, False]),
        ("sys.exit('no config')", [False, None, None, None, None, None]),
    ],
)
@pytest.mark.slow
def test_check_finds_what_an_agent_of_ones_own_lacks(project, code, expected):
    project.config([], agent={"harness": {"env": {"PUPPET_START": code}}})
    report = json.loads(project.run("harness", "check", "run.toml", "--json", code=1).stdout)
    assert [step["ok"] for step in report["steps"]] == expected
    assert ("no config" in str(report["errors"])) == (not expected[0])


def test_check_refuses_an_env_that_is_no_table(project):
    project.write("run.toml", "[[env]]")
    assert "env must be a table" in project.run("harness", "check", "run.toml", code=2).stderr
