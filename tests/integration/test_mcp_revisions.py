"""MCP servers of revision 2026-07-28, and JSON-RPC errors from servers of any revision."""

import json
import sys
from pathlib import Path

import pytest

from ..support.director import Director
from ..support.model import Raw
from ..support.redis_server import free_port
from ..support.rollouts import BASH, Attempt
from ..support.world import accepts, wait_for

SERVER = str(Path(__file__).parents[1] / "support/stateless_server.py")
JSON = {"Content-Type": "application/json"}
TAKES_HTTP = {"harness": {"env": {"PUPPET_OFFERS": '{"mcpCapabilities": {"http": true}}'}}}


def sending(*methods, session=False):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers |= {"Mcp-Session-Id": "s"} if session else {}
    return (
        "import http.client; url = received[1]['params']['mcpServers'][0]['url'].split('/', 3)\n"
        f"for method in {methods}:\n"
        "    body = json.dumps(dict(jsonrpc='2.0', id=7, method=method)); to = http.client.HTTPConnection(url[2])\n"
        f"    to.request('POST', '/' + url[3], body, {headers}); say(to.getresponse().read().decode())"
    )


def error(status, code, request_id=7):
    return Raw(status, json.dumps({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": "no"}}), JSON)


def result(**fields):
    return Raw(200, json.dumps({"jsonrpc": "2.0", "id": 7, "result": fields}), JSON)


async def test_the_sdks_server_of_the_new_revision_alone_works_over_http(project, model):
    project.start(SERVER, port := free_port(), program=sys.executable)
    wait_for(lambda: accepts(port), "the MCP server")
    Director(model)
    taskset = {"mcp_servers": {"far": {"url": f"http://127.0.0.1:{port}/mcp"}}}
    names = ["Ann", " 世界\n"]
    prompts = [f"[[tool:far_greet {json.dumps({'name': name})}]]" for name in names]
    attempt = await Attempt(*prompts, agent=model.seat | BASH, taskset=taskset)
    assert attempt.replies == [f"Got Hello, {name}" for name in names]
    older = await Attempt(sending("initialize"), agent=TAKES_HTTP, taskset=taskset)
    assert (older.error.type, "revision of MCP" in older.error.message) == ("ToolServerDenied", True)
    assert "api_key_var" not in older.error.message


@pytest.mark.slow
async def test_the_sdks_server_of_the_new_revision_alone_works_over_stdio(model):
    Director(model)
    taskset = {"mcp_servers": {"near": {"command": ["{python}", SERVER]}}}
    attempt = await Attempt('[[tool:near_greet {"name": "Ann"}]]', agent=model.seat | BASH, taskset=taskset)
    assert attempt.replies == ["Got Hello, Ann"]


@pytest.mark.parametrize(
    ("answers", "session", "failure"),
    [
        ({"resources/list": error(404, -32601)}, False, None),
        ({"resources/list": error(404, -32601)}, True, None),
        ({"tools/list": error(404, -32601)}, False, None),
        ({"tools/call": error(500, -32603)}, False, None),
        ({"tools/list": result(tools=["x" * 99_000]), "initialize": error(400, -32022)}, False, None),
        ({"initialize": error(400, -32022), "server/discover": result(), "tools/list": result()}, False, None),
        ({"tools/list": result(), "subscriptions/listen": Raw(503, "no")}, False, None),
        ({"initialize": error(200, -32022), "ping": result()}, False, "ToolServerDenied"),
        ({"initialize": result(), "tools/list": error(400, -32602)}, False, "ToolServerDenied"),
        ({"tools/call": error(401, -32001)}, False, "ToolServerDenied"),
        ({"tools/call": Raw(404, '{"error": {"code": 404}}', JSON)}, False, "ToolServerDenied"),
        ({"tools/call": error(404, -32600, None)}, True, "ToolServerUnavailable"),
        ({"tools/call": error(500, -32603, None)}, False, "ToolServerUnavailable"),
        ({"tools/call": error(503, -32603)}, False, "ToolServerUnavailable"),
    ],
)
async def test_a_json_rpc_error_is_a_failure_only_if_the_agent_lost_the_tools(model, answers, session, failure):
    model.answer = lambda request: answers[request["method"]]
    taskset = {"mcp_servers": {"far": {"url": model.url}}}
    trace = (await Attempt(sending(*answers, session=session), agent=TAKES_HTTP, taskset=taskset)).trace
    assert [it.type for it in trace.errors] == ([failure] if failure else [])
    assert trace.last_reply == "".join(answer.body for answer in answers.values())


async def test_the_bash_agent_returns_a_servers_state_and_leaves_out_a_tool_with_an_invalid_header(model):
    director = Director(model)
    wrong = {"properties": {"ratio": {"type": "number", "x-mcp-header": "Ratio"}}}
    results = {
        "server/discover": {"supportedVersions": ["2026-07-28"]},
        "tools/list": {"tools": [{"name": "wrong", "inputSchema": wrong}, {"name": "slow", "inputSchema": {}}]},
        "tools/call": {"resultType": "input_required", "requestState": "half done"},
    }

    def answer(request):
        if "jsonrpc" not in request:
            return director.answer(request)
        if request["method"] == "initialize":
            return Raw(400, "Mcp-Method is missing")
        state = request["params"].get("requestState")
        given = {"content": [{"type": "text", "text": state}]} if state else results[request["method"]]
        return Raw(200, json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": given}), JSON)

    model.answer = answer
    taskset = {"mcp_servers": {"far": {"url": model.url}}}
    attempt = await Attempt("[[tool:far_slow {}]]", agent=model.seat | BASH, taskset=taskset)
    assert (attempt.replies, [tool["name"] for tool in attempt.trace.tools]) == (
        ["Got half done"],
        ["bash", "far_slow"],
    )
