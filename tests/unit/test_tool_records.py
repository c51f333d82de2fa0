"""`info.tool_calls`: what it keeps of an agent's reports, and what it leaves to the nodes."""

import json

import pytest

from rollstream.configs.harness import MetadataConfig
from rollstream.schemas.messages import Message, Node, ToolCall
from rollstream.workers.failures import LimitExceeded
from rollstream.workers.harnesses.transcript import Transcript
from rollstream.workers.recording import MAX_RECORDED_BYTES, NoEvents

LONG = "\n".join(f"line {number} of the file" for number in range(300))


def text(output):
    return [{"type": "content", "content": {"type": "text", "text": output}}]


def diff(old, new):
    return [{"type": "diff", "path": "/a", "oldText": old, "newText": new}]


def transcript_of(*updates):
    """A text among the updates starts a new turn."""
    transcript = Transcript(NoEvents(), MetadataConfig(), None)
    for update in ("first", *updates):
        if isinstance(update, str):
            transcript.close_turn("end_turn")
            transcript.open_turn(update)
        else:
            transcript.add_update({"sessionUpdate": "tool_call_update", "toolCallId": "c"} | update)
    return transcript


def records(*updates, results=(), arguments="{}"):
    """The records, if the model made one call with the id "c" for each result. It got no result for a None."""
    messages = []
    for result in results:
        messages.append(Message(role="assistant", tool_calls=[ToolCall(id="c", name="tool", arguments=arguments)]))
        messages += [] if result is None else [Message(role="tool", tool_call_id="c", content=result)]
    nodes = [Node(parent=index - 1 if index else None, message=message) for index, message in enumerate(messages)]
    return transcript_of(*updates).info(nodes)["tool_calls"]


def test_the_last_title_and_status_and_the_diff_outlast_later_updates():
    transcript = transcript_of(
        {"sessionUpdate": "tool_call", "title": "Preparing", "kind": "edit", "status": "pending"},
        {"title": "Write a", "content": diff(None, "new")},
        {"title": None, "status": "failed", "content": text("no room")},
    )
    assert transcript.info(transcript.nodes())["tool_calls"] == [
        {"turn": 0, "tool_call_id": "c", "node": 1, "position": 0, "title": "Write a", "kind": "edit"}
        | {"status": "failed", "diffs": [{"path": "/a", "new_text": "new"}]}
    ]
    assert transcript.nodes()[2].message.content == "no room"


@pytest.mark.parametrize(
    ("reported_id", "output", "result"),
    [
        ("c", "hello\n", "hello"),
        ("c", "```console\nhello\n```", "hello"),
        ("0:c", "hello", "Output: hello"),
        ("shell__c", "a\nb", json.dumps({"output": "a\nb"})),
        ("made-up", f"terminal result\n- **output:** {LONG}\n- **exit_code:** 0", json.dumps({"output": LONG})),
    ],
)
def test_a_result_that_the_model_saw_is_not_stored_again(reported_id, output, result):
    [record] = records({"toolCallId": reported_id, "content": text(output)}, results=[result])
    assert record == {"turn": 0, "tool_call_id": reported_id, "node": 0, "position": 0}


@pytest.mark.parametrize("result", [None, "ok", LONG[:2000] + "[cut]"])
def test_a_result_that_the_model_did_not_see_whole_is_kept(result):
    [record] = records({"content": text(LONG)}, results=[result])
    assert (record["node"], record["output"]) == (0, LONG)


def test_calls_with_one_id_and_one_output_are_told_apart():
    call = {"sessionUpdate": "tool_call", "rawOutput": "same"}
    found = records(call, call, call, results=["same", "same", None])
    assert [(record["node"], record.get("output")) for record in found] == [(0, None), (2, None), (4, "same")]


def test_a_call_that_the_model_did_not_make_keeps_its_input_and_output():
    [record] = records({"toolCallId": "own", "rawInput": {"a": 1}, "rawOutput": {"b": 2}}, results=["other"])
    assert record == {"turn": 0, "tool_call_id": "own", "arguments": {"a": 1}, "output": {"b": 2}}


def test_a_report_with_its_own_id_and_a_changed_input_is_paired_only_if_that_is_unambiguous():
    def paired(*updates, results=(None,)):
        found = records(*updates, results=results, arguments='{"command": "ls"}')
        assert [it["arguments"] for it in found] == [it["rawInput"] for it in updates]
        return [it.get("node") for it in found]

    changed = {"toolCallId": "own", "rawInput": {"cmd": ["sh", "-c", "ls"], "cwd": "/"}, "rawOutput": "a.txt"}
    other = {"toolCallId": "other", "rawInput": {"cmd": "cd / && ls"}}
    assert (paired(other, changed), paired(other | {"title": "tool"})) == ([None, 0], [0])
    assert paired(other) == paired(changed, results=[None, None]) == paired(changed, results=["b.txt"]) == [None]
    assert paired(changed, changed | {"toolCallId": "twin"}) == [None, None]


def test_a_value_that_is_nested_too_deeply_for_a_trace_is_kept_as_text():
    nested = "[" * 300 + "]" * 300
    [record] = records({"rawOutput": json.loads(nested)})
    assert record["output"] == nested


def test_a_call_that_ends_in_a_later_turn_stays_one_call():
    found = records({"status": "in_progress"}, "second", {"status": "completed"}, "third", {"status": "failed"})
    assert [(record["turn"], record["status"]) for record in found] == [(0, "completed"), (2, "failed")]


def test_a_long_diff_keeps_the_lines_around_its_change():
    [record] = records({"content": diff(LONG, LONG.replace("line 100 ", "LINE 100 "))})
    old = "".join(f"line {number} of the file\n" for number in range(97, 104))
    assert record["diffs"] == [
        {"path": "/a", "old_text": old, "new_text": old.replace("line 100", "LINE 100"), "line": 98}
    ]


def test_a_long_new_text_is_left_to_the_argument_that_holds_it():
    update = {"content": diff(None, LONG), "rawOutput": {"newContent": LONG}}
    [record] = records(update, results=["written"], arguments=json.dumps({"content": LONG}))
    assert (record["diffs"], "output" in record) == ([{"path": "/a", "new_text_argument": "content"}], False)


def test_fields_of_the_wrong_type_are_ignored():
    [record] = records({"title": 1, "status": [], "content": [None, {"type": "diff", "oldText": 2}]}, {"content": 3})
    assert record == {"turn": 0, "tool_call_id": "c", "diffs": [{"path": ""}]}


def test_diffs_count_against_the_size_limit():
    content = diff(None, "x" * (MAX_RECORDED_BYTES // 8))
    with pytest.raises(LimitExceeded):
        transcript_of(*[{"sessionUpdate": "tool_call", "content": content}] * 8)
