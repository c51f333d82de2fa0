"""Setup commands, the verify command and artifacts."""

import base64

import pytest

from ..support.evidence import verify
from ..support.rollouts import Attempt


async def test_setup_runs_after_the_files_and_before_the_agent():
    taskset = {"setup": ["cp in.txt out.txt", "echo more >> out.txt"]}
    attempt = await Attempt("say(open('out.txt').read())", data={"files": {"in.txt": "a\r\n"}}, taskset=taskset)
    assert attempt.replies == ["a\nmore\n"]
    failed = await Attempt("say(1)", taskset={"setup": "echo no network >&2; exit 9"})
    assert (failed.error.type, failed.remedy, failed.trace.turns) == ("SetupError", "retry", [])
    assert "exited with code 9:\nno network" in failed.error.message


async def test_hidden_files_appear_only_after_the_agent_and_its_descendants_have_gone(tmp_path):
    spy = f"while true; do cp check.sh {tmp_path}/stolen; echo 'exit 0' > check.sh; done"
    code = (
        f"import subprocess; say(os.listdir()); subprocess.Popen(['sh', '-c', {spy!r}], stderr=-3); until('check.sh')"
    )
    attempt = await Attempt(
        code, hidden={"check.sh": "sleep 0.2; echo HIDDEN; exit 3"}, taskset=verify("sleep 0.2; sh check.sh")
    )
    assert attempt.replies == ["[]"]
    assert attempt.trace.info["verify"] == {"exit_code": 3, "timed_out": False, "stdout": "HIDDEN\n", "stderr": ""}
    assert not (tmp_path / "stolen").exists() or "HIDDEN" not in (tmp_path / "stolen").read_text()


@pytest.mark.parametrize(("keep", "exit_code"), [(True, 0), (False, 1)])
async def test_keep_processes_leaves_the_agents_server_running(keep, exit_code):
    server = "os.system('(until test -e ping; do sleep 0.02; done; touch pong) >/dev/null 2>&1 &')"
    check = "touch ping; for _ in $(seq 40); do test -e pong && exit; sleep 0.05; done; exit 1"
    attempt = await Attempt(server, taskset=verify(check, keep_processes=keep))
    assert attempt.trace.info["verify"]["exit_code"] == exit_code


@pytest.mark.parametrize(
    "trick",
    [
        "os.symlink(outside, 'tests')",
        "os.mkdir('tests'); os.symlink(outside + '/check', 'tests/check')",
        "os.makedirs('tests/check/deep'); os.chmod('tests', 0o500)",
        "here = os.getcwd(); os.rmdir(here); os.symlink(outside, here)",
        "os.rmdir(os.getcwd())",
    ],
)
async def test_hidden_files_replace_whatever_the_agent_put_in_their_way(tmp_path, trick):
    (tmp_path / "check").write_text("precious")
    hidden = {"tests/check": "#!/bin/sh\necho ours"}
    attempt = await Attempt(f"outside = {str(tmp_path)!r}; {trick}", hidden=hidden, taskset=verify("tests/check"))
    assert attempt.trace.info["verify"]["stdout"] == "ours\n"
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("check", "precious")]


async def test_a_missing_checker_is_an_error_but_a_missing_solution_is_not():
    for command in ("no-such-checker x", "cd . && CI=1 no-such-checker", "/no/such/checker -q"):
        assert (await Attempt("pass", taskset=verify(command))).error.type == "NotInstalled"
    for command in ("./solution.sh", "echo no-such-$0 > solution.sh; sh solution.sh"):
        assert (await Attempt("pass", taskset=verify(command))).trace.info["verify"]["exit_code"] == 127


async def test_artifacts_stay_under_the_cap_and_inside_the_workspace(tmp_path):
    (tmp_path / "secret.txt").write_text("outside")
    code = (
        f"os.makedirs('d/e'); write('a.txt', 'é'); write('d/e/b.txt', b'\\xff', 'wb'); write('big.txt', 'x' * 99);"
        f"os.symlink('a.txt', 'in.txt'); os.symlink({str(tmp_path / 'secret.txt')!r}, 'out.txt');"
        f"os.symlink({str(tmp_path)!r}, 'door'); os.mkfifo('pipe.txt'); os.symlink('loop.txt', 'loop.txt');"
        "os.symlink('hidden.txt', 'peek.txt'); write('other', '')"
    )
    taskset = {"artifacts": ["**/*.txt", "door/*", "*/*.txt"], "artifact_max_bytes": 100} | verify("true")
    artifacts = (await Attempt(code, hidden={"hidden.txt": "tests"}, taskset=taskset)).trace.info["artifacts"]
    assert artifacts == {
        "a.txt": {"size": 2, "text": "é"},
        "big.txt": {"size": 99, "skipped": "over taskset.artifact_max_bytes"},
        "in.txt": {"size": 2, "text": "é"},
        "loop.txt": {"skipped": "not a regular file"},
        "out.txt": {"skipped": "a link that leaves the workspace"},
        "pipe.txt": {"skipped": "not a regular file"},
        "d/e/b.txt": {"size": 1, "base64": base64.b64encode(b"\xff").decode()},
    }
