"""What `harness check` and `doctor` say of an agent's messages."""

import json
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.workers.harnesses import protocol_check
from rollstream.workers.harnesses.protocol_check import MAX_DEPARTURES, ProtocolCheck
from rollstream.workers.harnesses.transcript import KNOWN_UPDATES

from ..support.damage import damaged
from ..support.world import shared

UNANSWERED = {1: "initialize", 2: "session/new", 3: "session/prompt"}
TEXT = {"type": "text", "text": "hi"}


def update(kind, /, **fields):
    return {"method": "session/update", "params": {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}}


def tool_call(**fields):
    return update("tool_call", toolCallId="t", title="ls", **fields)


def departures(*messages):
    check = ProtocolCheck()
    for message in messages:
        line = message if isinstance(message, bytes) else json.dumps({"jsonrpc": "2.0"} | message).encode()
        check.add_line(line, UNANSWERED)
    assert check.messages == len(messages)
    return check.departures


VALID = [
    update("agent_message_chunk", content=TEXT, messageId=None, _meta={"mine": {"anything": [1]}}),
    update("available_commands_update", availableCommands=[{"name": "a", "description": "b", "input": {"hint": "c"}}]),
    tool_call(kind="execute", content=[{"type": "content", "content": TEXT}], rawInput={"any": ["shape"]}),
    {"id": 1, "result": {"protocolVersion": 1, "agentCapabilities": {"promptCapabilities": {"image": True}}}},
    {"id": 3, "result": {"stopReason": "end_turn"}},
    {"id": 3, "error": {"code": -32603, "message": "it broke", "data": [1]}},
    {"method": "_my/extension", "params": 7},
    {
        "id": "p",
        "method": "session/request_permission",
        "params": {"sessionId": "s", "toolCall": {"toolCallId": "t"}, "options": []},
    },
]


def test_valid_messages_draw_no_remark():
    assert departures(*VALID) == {}


@pytest.mark.parametrize(
    ("message", "said"),
    [
        (b"Loading...", "belongs on stderr: 'Loading...'"),
        ({"jsonrpc": None, "method": "_x"}, 'lacks "jsonrpc"'),
        ({"id": 9, "result": {}}, "not that of a request"),
        ({"id": 2}, "session/new: the response must have either"),
        ({"id": 2, "result": {}}, "session/new: result.sessionId is missing"),
        ({"id": 3, "result": {"stopReason": "done"}}, "result.stopReason: Input should be 'end_turn'"),
        ({"id": 3, "error": {"code": 1}}, "error.message is missing"),
        ({"method": "my/method"}, "ACP has no such method"),
        ({"id": 5, "method": "fs/read_text_file"}, "needs a client capability"),
        (VALID[0] | {"id": 5}, "a notification has no id"),
        (VALID[-1] | {"id": None}, "a request needs an id"),
        (update("telepathy"), "'telepathy', which ACP does not have"),
        (update("tool_call", toolCallId="t"), "title is missing"),
        (update("agent_message_chunk", content="hi"), "agent_message_chunk.content"),
        # The SDK reads each of these without an error.
        (tool_call(status="done"), "update.status has the value 'done'"),
        (tool_call(locations=[{"line": 1}]), "update.locations has an item that is not valid"),
        (tool_call(colour="red"), "update.colour is not a field of ACP"),
        (tool_call(_meta=[1]), "update._meta has the value [1]"),
        ({"id": 2, "result": {"session_id": "s"}}, "result.session_id is not a field of ACP"),
        ({"id": 1, "result": {"protocolVersion": "1"}}, "protocolVersion has the value '1'"),
    ],
)
def test_each_departure_is_named(message, said):
    [(departure, count)] = departures(message, message).items()
    assert (said in departure, count) == (True, 2), departure


def test_a_flood_of_different_departures_is_counted_and_not_kept():
    found = departures(*(b"line %d" % number for number in range(500)))
    assert (len(found), found.total()) == (MAX_DEPARTURES + 1, 500)


@given(data=st.data(), message=st.sampled_from(VALID))
def test_any_damaged_message_gives_short_remarks_and_no_crash(data, message):
    line = json.dumps(damaged(data, {"jsonrpc": "2.0"} | message)).encode()
    assert all(0 < len(departure) < 1000 for departure in departures(line))


def test_we_know_the_update_kinds_and_the_methods_of_the_sdk():
    import acp

    kinds = typing.get_args(acp.schema.SessionNotification.model_fields["update"].annotation)
    assert {kind.model_fields["session_update"].default for kind in kinds} == KNOWN_UPDATES
    tables = protocol_check.REQUESTS | protocol_check.NOTIFICATIONS | protocol_check.RESULTS
    assert tables.keys() <= {*acp.CLIENT_METHODS.values(), *acp.AGENT_METHODS.values(), "$/cancel_request"}
    assert [model for model in tables.values() if not hasattr(acp.schema, model)] == []


@pytest.mark.parametrize(
    ("recording", "expected"),
    [("claude", []), ("opencode", []), ("prime-agent", []), ("pi", ["result.models"]), ("codex", ["result.models"])],
)
def test_real_agents_recordings_depart_only_where_they_really_do(recording, expected):
    check, methods = ProtocolCheck(), {}
    for record in map(json.loads, shared(f"transcripts/{recording}.jsonl").read_text().splitlines()):
        message = record["msg"]
        if record["dir"] == "in":
            check.add_line(json.dumps(message).encode(), methods)
        elif "method" in message:
            methods[message.get("id")] = message["method"]
    assert (check.messages > 30, [departure.split()[1] for departure in check.departures]) == (True, expected)
