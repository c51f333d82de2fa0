"""A model that works through a task of many shell commands, and holds its answer at one of them."""

import json
import re
import threading

from .provider import Call, Reply
from .world import wait_for

SHELLS = {"bash": "command", "Bash": "command", "exec_command": "cmd"}


class LongTask:
    """It learns the workspace's path from `pwd`, and names it in every later command. Its last turn is the reply."""

    def __init__(self, turns, held_turn, timed_turn=None):
        """The command of `timed_turn` also prints the time."""
        self.timed_turn = timed_turn
        self.turns, self.held_turn = turns, held_turn
        self.held, self.release = [], threading.Event()
        self.paid = 0

    @property
    def settings(self):
        """Those of a run whose reward is 1 only if each command ran once, in the box that is judged."""
        verify = {"command": f'test "$(cat steps.txt)" = "$(seq 2 {self.turns - 1})"'}
        return {"taskset": {"verify": verify}, "rewards": {"correct": {"fn": "verify"}}, "gateway": {"journal": True}}

    def __call__(self, conversation):
        self.paid += 1
        outputs = [message.text for message in conversation.messages if message.role == "tool"]
        if (turn := len(outputs) + 1) == self.held_turn and not self.release.is_set():
            self.held.append(turn)
            self.release.wait()
        workspace = outputs and re.search(r"/\S*", outputs[0])[0]
        if turn == self.turns:
            return Reply(f"The steps are in {workspace}/steps.txt", reasoning="That was all.")
        shell = next(tool.name for tool in conversation.tools if tool.name in SHELLS)
        command = f"echo {turn} >> {workspace}/steps.txt; pwd" if outputs else "pwd"
        command += "; date +%N" if turn == self.timed_turn else ""
        return Reply(f"Step {turn}.", [Call(shell, {SHELLS[shell]: command})], f"I work in {workspace}.")


def as_unbroken(trace):
    """What of a trace must not depend on the attempt, with one name for the box and for each call's id."""
    calls = [{key: call.get(key) for key in ("node", "finish_reason", "error")} for call in trace["calls"]]
    text = json.dumps([trace["nodes"], trace["turns"], trace["reward"], trace["stop_condition"], calls])
    text = re.sub(r"/[\w/.-]*" + trace["agent"]["runtime"]["id"], "BOX", text)
    return json.loads(re.sub(r'"(id|tool_call_id)": "[^"]*"', r'"\1": ""', text))


def interrupt(fleet, task, sessions, signal):
    """Submit the run, signal its worker when that many sessions are held, and let another worker finish it."""
    fleet.run("submit", "run.toml")
    first = fleet.worker("session", "--drain", 0.2)
    fleet.workers("scorer", "sink")
    try:
        wait_for(lambda: len(task.held) == sessions, "the held turn", 300)
        first.send_signal(signal)
        first.finish()
    finally:
        task.release.set()
    fleet.worker("session")
    wait_for(lambda: fleet.count("done"), "the run to be done", 300)
    return list(fleet.traces().values())
