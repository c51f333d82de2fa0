"""A user's folder, and the commands run in it."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from .world import PATIENCE, PUPPET, ROLLSTREAM, wait_for


def merge(base, changes):
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if nested else value
    return {key: value for key, value in merged.items() if value is not None}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def puppet_seat(**changes):
    return merge({"harness": {"id": "acp", "command": PUPPET, "metadata": {"grace": 0}}}, changes)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


class Command:
    """A command in the background, with its output in a file."""

    def __init__(self, process, log):
        self.log, self.pid = log, process.pid
        self.poll, self.wait, self.send_signal = process.poll, process.wait, process.send_signal

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    @property
    def output(self):
        return self.log.read_text()

    def wait_to_say(self, text):
        wait_for(lambda: text in self.output or self.poll() is not None, repr(text))
        assert text in self.output

    def finish(self):
        return self.wait(PATIENCE)


class Project:
    def __init__(self, path, fork_server=None):
        """`fork_server` is a function that gives one. Without it, every command starts the installed program."""
        self.path, self._fork_server = path, fork_server
        self.env = {name: value for name, value in os.environ.items() if name != "REDIS_URL"}
        self.commands = []

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)
        return self.path / name

    def config(self, tasks, name="run", agent=None, **changes):
        """A config for the puppet, scored by `exact`. A task is its prompt, whose answer is "ok", or a row."""
        rows = [{"prompt": task, "answer": "ok"} if isinstance(task, str) else task for task in tasks]
        self.write(f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        base = {"taskset": {"path": f"{name}.jsonl"}, "rewards": {"correct": {"fn": "exact"}}}
        table = merge(base | {"env": {"agent": puppet_seat(**agent or {})}}, changes)
        return self.write_toml(f"{name}.toml", table)

    def write_toml(self, name, table):
        return self.write(name, "".join(f"{key} = {toml(value)}\n" for key, value in table.items()))

    def run(self, *args, code=0, cwd=None, patience=3 * PATIENCE, **env):
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            process = self._launch([ROLLSTREAM, *map(str, args)], cwd or self.path, env, stdout.name, stderr.name)
            try:
                process.wait(patience)
            finally:
                process.send_signal(signal.SIGKILL)
            result = subprocess.CompletedProcess(args, process.returncode, stdout.read(), stderr.read())
        result.output = result.stdout + result.stderr
        assert result.returncode == code, result.output
        assert code != 2 or "Traceback" not in result.stderr, result.output
        return result

    def start(self, *args, program=ROLLSTREAM, **env):
        log = self.path / f"command-{len(self.commands)}.log"
        log.write_text("")
        self.commands.append(Command(self._launch([program, *map(str, args)], self.path, env, log, log), log))
        return self.commands[-1]

    def _launch(self, argv, cwd, env, stdout, stderr):
        if self._fork_server and argv[0] == ROLLSTREAM and not env:
            return self._fork_server().start(argv, cwd, self.env, stdout, stderr)
        with Path(stdout).open("ab") as out, Path(stderr).open("ab") as err:
            return subprocess.Popen(argv, cwd=cwd, env=self.env | env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    def traces(self, name="run", out="runs"):
        """The run's traces by rollout id. It fails if the file has a rollout twice."""
        lines = read_jsonl(self.path / out / name / "traces.jsonl")
        by_id = {trace["rollout"]["id"]: trace for trace in lines}
        assert len(by_id) == len(lines)
        return by_id

    def summary(self, name="run", out="runs"):
        return json.loads((self.path / out / name / "summary.json").read_text())

    def counting(self, code="say('ok')"):
        """A prompt that records its launch, then runs the code."""
        return f"write({str(self.path / 'launches')!r}, 'x', 'a'); {code}"

    @property
    def launches(self):
        return len((self.path / "launches").read_text()) if (self.path / "launches").exists() else 0

    def gated(self, code="say('ok')"):
        """A counted prompt that waits for `open_gate`."""
        return self.counting(f"until({str(self.path / 'gate')!r}); {code}")

    def open_gate(self):
        self.write("gate", "")

    def close(self):
        for command in self.commands:
            command.kill()
            command.wait()


class Fleet(Project):
    """A project with a Redis, and workers as separate processes."""

    def __init__(self, path, server, fork_server=None):
        super().__init__(path, fork_server)
        self.redis = server
        self.lease = 30
        self.env["REDIS_URL"] = server.url

    def worker(self, stage, *args, lease=None, **env):
        return self.start("worker", stage, "--lease", lease or self.lease, *args, **env)

    def workers(self, *stages):
        return [self.worker(stage) for stage in stages or ("session", "scorer", "sink")]

    def status(self, name="run"):
        return json.loads(self.run("status", name, "--json").stdout)

    def count(self, field, name="run"):
        """A private counter, for waiting on without starting a process each time."""
        return int(self.redis.client.hget(f"rollstream:{name}:run", field) or 0)

    def finished(self, name="run", out="runs"):
        wait_for(lambda: self.count("done", name), f"run {name} to be done")
        return self.traces(name, out)

    def events(self, kind=None, name="run"):
        return [event for event in self.redis.entries(name, "events") if kind in (None, event["type"])]
