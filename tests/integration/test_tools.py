"""MCP servers, permissions and pictures."""

import json

import pytest

from ..support.director import Director
from ..support.model import Raw
from ..support.pictures import RED_URL, pictures_in
from ..support.redis_server import free_port
from ..support.rollouts import BASH, Attempt
from ..support.tools import STDIO


async def test_the_bash_agent_calls_tools_over_http_and_hears_of_their_errors(model, stock_url):
    Director(model)
    prompts = ['[[tool:far_count_stock {"item": "nuts"}]]', "[[tool:far_count_stock {}]]", "[[sh:echo still here]]"]
    attempt = await Attempt(*prompts, agent=model.seat | BASH, taskset={"mcp_servers": {"far": {"url": stock_url}}})
    assert (attempt.replies[0], attempt.replies[2]) == ("Got 97", "Got still here\n")
    assert "Field required" in attempt.replies[1]
    assert [tool["name"] for tool in attempt.trace.tools] == ["bash", "far_count_stock"]


async def test_an_http_servers_key_stays_with_the_gateway(model, monkeypatch):
    monkeypatch.setenv("TOOL_KEY", "tool-key-12345")
    model.answer = lambda _: Raw(200, ["You sent tool-k", "ey-12345."])
    code = (
        "url = received[1]['params']['mcpServers'][0]['url']; path = '/' + url.split('/', 3)[3];"
        "say([call({}, path), call({}, path + '/../other')[0], call({}, '/mcp/wrong/far')[0], url, os.environ])"
    )
    agent = model.seat | {"harness": {"env": {"PUPPET_OFFERS": '{"mcpCapabilities": {"http": true}}'}}}
    servers = {"far": {"url": f"{model.url}/mcp", "api_key_var": "TOOL_KEY"}}
    attempt = await Attempt(code, agent=agent, taskset={"mcp_servers": servers})
    assert attempt.replies[0].startswith("[(200, 'You sent [redacted].'), 404, 404, 'http://127.0.0.1:")
    assert "/mcp/[redacted]/far" in attempt.replies[0]
    assert "TOOL_KEY" not in attempt.replies[0]
    assert (model.paths, model.headers[0]["Authorization"]) == (["/v1/mcp"], "Bearer tool-key-12345")


@pytest.mark.parametrize(
    ("server", "kind", "remedy", "words"),
    [
        ({"command": ["no-such-server"]}, "ToolServerDenied", "stop", "needs 'no-such-server'"),
        ({"command": ["{python}", "-c", "import nothing"]}, "ToolServerDenied", "stop", "No module named 'nothing'"),
        ({"url": "closed"}, "ToolServerUnavailable", "retry", "connection to the MCP server 'tools'"),
        ({"url": 503}, "ToolServerUnavailable", "retry", "answered 503"),
        ({"url": 400}, "ToolServerDenied", "stop", "answered 400"),
        ({"url": 200}, "ToolServerDenied", "stop", "check its url"),
        ({"url": 401}, "ToolServerDenied", "stop", "api_key_var"),
    ],
)
async def test_a_server_that_does_not_work_is_an_error_not_a_score(model, server, kind, remedy, words):
    if status := server.get("url"):
        model.answer = lambda _: Raw(status, "no")
        server = {"url": f"http://127.0.0.1:{free_port()}/mcp" if status == "closed" else model.url}
    attempt = await Attempt("hi", agent=model.seat | BASH, taskset={"mcp_servers": {"tools": server}})
    assert (attempt.error.type, attempt.remedy) == (kind, remedy)
    assert words in attempt.error.message


@pytest.mark.parametrize(
    ("method", "before"), [("fail", ""), ("initialize", "socket.setdefaulttimeout(0.3)"), ("tools/call", "")]
)
async def test_an_agent_whose_server_failed_or_hung_is_not_judged(model, method, before):
    model.answer = (lambda _: Raw(500, "no")) if method == "fail" else model.stay_silent
    code = (
        f"import socket; {before}\nurl = received[1]['params']['mcpServers'][0]['url']\n"
        f"try: call(dict(method={method!r}), '/' + url.split('/', 3)[3])\nexcept OSError: time.sleep(0.3)"
    )
    offers = {"env": {"PUPPET_OFFERS": '{"mcpCapabilities": {"http": true}}'}}
    agent = model.seat | {"harness": offers, "timeout": {"rollout": 2}}
    attempt = await Attempt(code, agent=agent, taskset={"mcp_servers": {"far": {"url": model.url}}})
    assert attempt.error.type == "ToolServerUnavailable"


async def test_stdio_servers_are_handed_over_with_an_absolute_path():
    script = 'echo \'{"jsonrpc": "2.0"}\'; cat'
    servers = {"echo": {"command": ["sh", "-c", script], "env": {"A": "1"}}}
    attempt = await Attempt("say(json.dumps(received[1]['params']['mcpServers']))", taskset={"mcp_servers": servers})
    [server] = json.loads(attempt.replies[0])
    assert server.pop("command").endswith("/bin/sh")
    assert server == {"name": "echo", "args": ["-c", script], "env": [{"name": "A", "value": "1"}]}


@pytest.mark.parametrize(
    "task",
    [
        {"images": [RED_URL]},
        {"taskset": {"mcp_servers": {"far": {"url": "http://127.0.0.1:9/mcp"}}}},
        {"taskset": {"mcp_servers": {"near": STDIO}}, "agent": {"harness": {"id": "command"}}},
    ],
)
async def test_an_agent_is_not_given_part_of_a_task(task):
    attempt = await Attempt("say('ok')", **task)
    assert (attempt.error.type, attempt.remedy, attempt.trace.turns) == ("Unsupported", "stop", [])


OPTIONS = [{"optionId": f"id-{kind}", "kind": kind} for kind in ("allow_always", "reject_once", "allow_once")]


async def test_the_policy_answers_by_kind_and_each_decision_is_recorded():
    def asking(call, options=OPTIONS):
        return f"say(ask('session/request_permission', toolCall={call}, options={options})['result']['outcome'])"

    attempt = await Attempt(
        asking({"toolCallId": "a", "kind": "read", "title": "Read"}),
        "update('tool_call', toolCallId='b', kind='execute', title='rm');" + asking({"toolCallId": "b"}),
        asking({"toolCallId": "c", "kind": "new kind"}, OPTIONS[:1]),
        "update('tool_call', toolCallId='d', kind='edit');"
        "update('tool_call_update', toolCallId='d', status='completed')",
        agent={"harness": {"permissions": {"default": "deny", "read": "allow"}}},
    )
    assert attempt.replies[:3] == [
        str({"outcome": "selected", "optionId": "id-allow_once"}),
        str({"outcome": "selected", "optionId": "id-reject_once"}),
        str({"outcome": "cancelled"}),
    ]
    assert attempt.trace.info["permissions"] == [
        {"turn": 0, "tool_call_id": "a", "kind": "read", "title": "Read", "decision": "allow"},
        {"turn": 1, "tool_call_id": "b", "kind": "execute", "title": "rm", "decision": "deny"},
        {"turn": 2, "tool_call_id": "c", "kind": "new kind", "decision": "deny"},
        {"turn": 3, "tool_call_id": "d", "kind": "edit", "decision": "not_asked"},
    ]


@pytest.mark.parametrize(("decision", "exit_code"), [("allow", 0), ("deny", 1)])
async def test_the_bash_agent_asks_when_there_is_a_policy(model, decision, exit_code):
    Director(model)
    agent = model.seat | {"harness": BASH["harness"] | {"permissions": {"execute": decision}}}
    info = (await Attempt("[[sh:touch made]]", agent=agent, taskset={"verify": {"command": "test -e made"}})).trace.info
    assert ([item["decision"] for item in info["permissions"]], info["verify"]["exit_code"]) == ([decision], exit_code)


async def test_pictures_go_with_the_first_prompt_to_the_model_and_the_trace(model):
    model.answer = lambda _: "red"
    attempt = await Attempt("Colour?", "Sure?", images=[RED_URL], agent=model.seat | BASH)
    assert model.requests[1]["messages"][1]["content"][1] == {"type": "image_url", "image_url": {"url": RED_URL}}
    assert (model.requests[1]["messages"][3]["content"], pictures_in(attempt.trace)) == ("Sure?", [RED_URL])


async def test_a_one_shot_program_finds_pictures_in_its_conversation():
    harness = {"id": "command", "command": ["sh", "-c", 'cat "$ROLLSTREAM_CONVERSATION"']}
    attempt = await Attempt("Colour?", images=[RED_URL], agent={"harness": harness})
    assert json.loads(attempt.replies[0])[0]["content"][1]["image_url"]["url"] == RED_URL
    assert pictures_in(attempt.trace) == [RED_URL]
