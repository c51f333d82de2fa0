"""An agent's reports of its tool calls, in the trace and in `show`."""

from ..support.model import bash_call
from ..support.rollouts import BASH

EDIT = (
    "update('tool_call', toolCallId='call_1', title='Preparing', kind='edit', status='pending')\n"
    "update('tool_call_update', toolCallId='call_1', title='Edit a.txt', status='failed', content=["
    "dict(type='diff', path='a.txt', oldText='same\\nold', newText='same\\n' + os.environ['OPENAI_API_KEY']),"
    "dict(type='content', content=dict(type='text', text='disk ' + 'full'))])"
)


def test_a_report_is_kept_redacted_and_shown_whether_or_not_the_gateway_saw_the_call(project, model):
    model.answer = lambda _: bash_call("edit")
    project.config([EDIT, f"chat('go')\n{EDIT}"], agent=model.seat)
    project.run("run", "run.toml")
    for rollout, trace in project.traces().items():
        [report] = trace["info"]["tool_calls"]
        assert (report["title"], report["status"], bool(trace["calls"])) == ("Edit a.txt", "failed", rollout == "1-0")
        shown = project.run("show", "runs/run", rollout).stdout
        assert f"{'result that the model never saw' if trace['calls'] else 'result'}: disk full" in shown
        assert "disk full\ndiff of a.txt:\n  |  same\n  | -old\n  | +[redacted]\nstatus: failed" in shown
        assert "\ntitle: Edit a.txt\n" in shown


def test_only_the_result_that_no_request_carried_is_stored_beside_the_nodes(project, model):
    model.answer = lambda _: bash_call("n=$((n + 1000)); seq $n $((n + 500))")
    project.config(["Count."], agent=model.seat | BASH | {"max_turns": 2})
    project.run("run", "run.toml")
    trace = project.traces()["0-0"]
    seen, last = trace["info"]["tool_calls"]
    assert (seen["status"], "output" in seen, "1500" in str(trace["nodes"])) == ("completed", False, True)
    assert (last["node"], "2500" in last["output"], "2500" in str(trace["nodes"])) == (
        len(trace["nodes"]) - 1,
        True,
        False,
    )
