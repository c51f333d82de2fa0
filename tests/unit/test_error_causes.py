"""Failures are one cause if the same thing went wrong, and different causes if not."""

import random
import string
import uuid

import pytest

from rollstream.pipeline.results import error_causes
from rollstream.pipeline.results.error_causes import ErrorCauses, cause_of, cause_of_rollout
from rollstream.schemas.messages import Error
from rollstream.schemas.trace import Turn

from ..support.rollouts import make_spec, make_trace

EXIT = "the agent exited with code 1; its stderr ends:\n"
PYTHON = EXIT + 'Traceback (most recent call last):\n  File "{path}", line {n}, in <module>\n    main()\n'
NODE = "\n    at TCPConnectWrap.afterConnect (node:net:{n}:16) {{\n  errno: -111\n}}\n\nNode.js v22.1.0"
RPC = 'the agent answered session/prompt with the error {{"code":-32603,"message":"Internal error'
IGNORED = (
    "\nException ignored in: <function A.__del__ at 0x{hex}>\nTraceback (most recent call last):\n"
    '  File "{path}", line {n}, in __del__\nRuntimeError: Event loop is closed'
)
GROUP = (
    '  + Exception Group Traceback (most recent call last):\n  |   File "{path}", line {n}, in main\n'
    "  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)\n  +-+------- 1 -------\n"
    '    | Traceback (most recent call last):\n    |   File "{path}", line {n}, in f\n    |     fail({word})\n'
    "    | OSError: TROUBLE\n    +--------------"
)
# The ways in which a log may hold its TROUBLE.
LOGS = [
    'time="{date}" level=info msg="no error yet"\ntime="{date}" level=error msg="TROUBLE" task={quoted}',
    "Error: 'TROUBLE'",
    "RuntimeError('TROUBLE')",
    "working on {text}\n  TROUBLE",
    "TROUBLE\nAgent failed, see log",
    "OSError: TROUBLE\nthe frobnicator failed to start",
    "ERROR TROUBLE (see INFO log)\n{date} - uvicorn.error - INFO - failed to say {word}",
    "Error: request failed\n\nCaused by:\n    0: error sending to {host}\n    1: TROUBLE",
    "TypeError: fetch failed\n    at f ({path}:{n}) {{\n  [cause]: Error: TROUBLE" + NODE,
    PYTHON.removeprefix(EXIT) + "OSError: TROUBLE" + IGNORED,
    GROUP,
]
# Each of these is a cause of its own, however its blanks are filled.
MESSAGES = [
    EXIT + "connection refused",
    EXIT + "out of memory",
    EXIT + "the licence has run out",
    EXIT + "the moon is in the wrong phase",
    EXIT + "{date} INFO working on {text}\n{date} ERROR no route to {host}:{n}\nshutting down after {n} {unit}",
    EXIT + "{date} WARN failed to load {text}\n\x1b[31mgave up after {n} {tries}\x1b[0m",
    EXIT + "cannot solve {text}",
    EXIT + "{text}: too hard",
    EXIT + "Error: connect ECONNREFUSED {ip}:{n}" + NODE,
    EXIT + "Error: getaddrinfo ENOTFOUND {host}" + NODE,
    EXIT + "panic: nil map\n\ngoroutine {n} [running]:\nmain.run(0x{hex})\n\t{path}:{n} +0x1d\nexit status 2",
    EXIT + "thread 'main' panicked at src/main.rs:{n}:5:\nindex out of bounds\nnote: run with `RUST_BACKTRACE=1`",
    EXIT + "thread 'main' panicked at src/main.rs:{n}:5:\ncapacity overflow\nnote: run with `RUST_BACKTRACE=1`",
    EXIT + "got 502 from {host}",
    EXIT + "got 504 from {host}",
    EXIT + "the names by length could not be read",
    PYTHON + "FileNotFoundError: [Errno 2] No such file or directory: '{path}'",
    PYTHON + "FileNotFoundError: [Errno 2] No such file or directory: 'git'",
    PYTHON + "FileNotFoundError: [Errno 2] No such file or directory: 'rg'",
    PYTHON + "KeyError: 'OPENAI_API_KEY'",
    PYTHON + "KeyError: 'choices'",
    PYTHON + "ValueError: {quoted} is not in list",
    EXIT + "parse error: {quoted}",
    PYTHON + "PermissionError: [Errno 13] Permission denied: '{path}'",
    PYTHON + "ModuleNotFoundError: No module named 'numpy'",
    PYTHON + "ModuleNotFoundError: No module named 'torch'",
    PYTHON + "Http2Error: stream {n} closed",
    PYTHON + "Http3Error: stream {n} closed",
    PYTHON + "ValueError: could not convert string to float: {quoted}",
    PYTHON + "openai.APIError: Error code: 400 - {{'error': {{'message': 'bad tool', 'request_id': '{word}'}}}}",
    PYTHON + "openai.APIError: Error code: 400 - {{'error': {{'message': 'bad image', 'request_id': '{word}'}}}}",
    PYTHON + "HTTPError: 502 Server Error: for url: http://{ip}:{n}/{word}",
    PYTHON + "HTTPError: 503 Server Error: for url: http://{ip}:{n}/{word}",
    "the agent exited with code 2; its stderr ends:\nconnection refused",
    "the agent exited with code 137; its stderr ends:\nout of memory",
    "the agent was killed by signal 9 (Killed); its stderr ends:\nthinking about {word}",
    "the agent was killed by signal 11 (Segmentation fault)",
    RPC + ': API Error: 400 mock refusal","data":{{"sessionId":"{uuid}"}}}}',
    RPC + ': API Error: 403 mock refusal","data":{{"sessionId":"{uuid}"}}}}',
    RPC + '","data":{{"details":"\'NoneType\' object has no attribute \'startswith\'"}}}}',
    'the provider answered 429: {{"error":{{"message":"Limit reached in org-{word}. Try again in {n} {unit}."}}}}',
    'the provider answered 500: {{"error":{{"message":"Try again"}},"request_id":"req_{word}"}}',
    'the provider answered 503: {{"error":{{"message":"Try again"}},"request_id":"req_{word}"}}',
    'the provider answered 400: {{\n  "error": {{\n    "message": "messages.{n}: empty text",\n    "x": 1\n  }}\n}}',
    'the provider answered 400: {{\n  "error": {{\n    "message": "tools.{n}: bad name",\n    "x": 1\n  }}\n}}',
    "the provider answered 502: <html>\n<title>Bad gateway</title>\nRay ID: {hex} at {date}\n</html>",
    "the connection to http://{host}:{n}/v1 failed (ClientConnectorError: Cannot connect to host {host}:{n})",
    "worker {word} died, froze or lost Redis while it held this rollout",
    "rewards.correct: the judge's verdict is unreadable: {quoted}",
    "rewards.style: the judge's verdict is unreadable: {quoted}",
    "the setup command {quoted} exited with code 100:\nE: Unable to lock {path}",
]
TEXTS = ["What is the capital of Peru?", "Sort these names by length", "banana", "Who wrote Emma, and when was that?"]


def filled(message, draw):
    word, text = "".join(draw.choices(string.ascii_letters, k=12)), draw.choice(TEXTS)
    blanks = {
        "n": draw.choice([1, 2, 404, 500, draw.randrange(65536)]),
        "word": word,
        "hex": f"{draw.getrandbits(64):016x}",
        "uuid": uuid.UUID(int=draw.getrandbits(128)),
        "path": f"/tmp/rollstream-{word}/workspace/{draw.choice(['a.py', 'notes'])}",
        "ip": f"10.0.{draw.randrange(256)}.1",
        "host": draw.choice(["alpha.example.com", "beta.internal", "localhost"]),
        "date": draw.choice(["Mon Jan 4 10:00:01 2027", "Tue Feb 2 09:10:11 2027"]),
        "unit": draw.choice(["ms", "s", "seconds"]),
        "tries": draw.choice(["attempt", "attempts"]),
        "text": text[: draw.choice([25, 100])],
        "quoted": repr(draw.choice(["it's not known", 'say "no"', word])),
    }
    return cause_of("AgentCrashed", message.format(**blanks), [text])


def test_messages_are_one_cause_exactly_if_they_differ_only_in_details():
    draw, seen = random.Random(1), {}
    for message in MESSAGES:
        causes = {filled(message, draw) for _ in range(12)}
        assert len(causes) == 1, [cause.summary for cause in causes]
        assert seen.setdefault(causes.pop(), message) == message
    assert cause_of("KeyError", "it failed") != cause_of("ValueError", "it failed")


def test_the_summary_is_the_line_that_says_what_went_wrong():
    message = (EXIT + "starting\nError: connect ECONNREFUSED 10.0.0.1:80" + NODE).format(n=1)
    summary = "the agent exited with code 1: Error: connect ECONNREFUSED 10.0.0.1:80"
    assert cause_of("AgentCrashed", message).summary == summary


@pytest.mark.parametrize("log", LOGS)
def test_the_trouble_is_named_and_told_apart_wherever_a_log_has_it(log):
    draw, causes = random.Random(1), set()
    for trouble in ("connection refused", "out of memory", "the licence has run out") * 3:
        causes.add(cause := filled(EXIT + log.replace("TROUBLE", trouble), draw))
        assert trouble in cause.summary
    assert len(causes) == 3


def test_a_json_body_is_summed_up_by_its_message():
    summaries = {
        'answered 400: {"error":{"message":"Bad \\"tool\\"","type":"x"}}': 'answered 400: Bad "tool"',
        "code: 429 - {'error': {'message': 'Slow down', 'code': None}}": "code: 429 - Slow down",
        'error {"message":"Internal error","data":{"details":"no key"}}': "error Internal error: no key",
    }
    summaries |= {it: it for it in ('error {"message":"Internal error","data":"no key"}', 'error {"code":7}')}
    assert {message: cause_of("E", message).summary for message in summaries} == summaries


def test_a_stored_rollout_is_cleared_of_its_tasks_id_its_prompt_and_the_reply_that_a_reward_quotes():
    def stored(task, prompt, reply, message, stage):
        trace = make_trace(make_spec(), task, 0)
        trace.turns = [Turn(prompt=prompt, reply=reply)]
        trace.errors = [Error(type="Earlier", message="retried"), Error(type="E", message=message, stage=stage)]
        return cause_of_rollout(trace.to_json() + b"\n")

    rows = [("peru", TEXTS[0], "It is Lima, I think"), ("emma", TEXTS[3], "Austen")]
    assert len({stored(*row, "task {} failed on {} with {}".format(*row), "scoring") for row in rows}) == 1
    errors = ["connection refused", "permission denied"]
    assert len({stored("t", f"say {error}", error, EXIT + error, "session") for error in errors}) == 2
    assert len({stored("t", error, "", EXIT + error, "session") for error in errors}) == 2


@pytest.mark.parametrize("unit", ["a", "a ", "'", " 'a", "a/", "a.", "\n", "aBC", "(", "id ", "1", "{\\"])
def test_a_huge_message_has_a_cause_and_a_short_summary(unit):
    for start in ("", EXIT):
        assert len(cause_of("E", start + unit * 1_000_000, [unit * 100_000]).summary) <= 300


def test_causes_past_the_bounds_are_counted_together(monkeypatch):
    monkeypatch.setattr(error_causes, "MAX_KEPT", 30)
    causes = ErrorCauses()
    for index, code in enumerate([*range(100), 7, 7, 3]):
        message = f"the agent exited with code {code}"
        causes.add(cause_of("AgentCrashed", message), f"task-{index}", message)
    first, second, *_, other = entries = [entry.figures() for entry in causes.commonest()]
    assert [(it["count"], it["rollout"]) for it in (first, second)] == [(3, "task-7"), (2, "task-3")]
    assert (len(entries), sum(it["count"] for it in entries), other["cause"]) == (21, 103, "other")
    assert other["summary"].startswith("at least 11 rarer causes")
