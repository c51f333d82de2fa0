"""The makers' clients and the `bash` agent against a real server, in each of its three APIs."""

import pytest

from ..support.clients import CLIENTS
from ..support.llama_cpp import CONTEXT_TOKENS, llama_server
from ..support.rollouts import BASH, Attempt

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("api", ["chat", "responses", "messages"])]


@pytest.fixture
def seat(api, tmp_path):
    with llama_server(tmp_path) as url:
        yield {"model": "bigram", "client": {"base_url": url, "api": api}, "sampling": {"max_tokens": 200}}


@pytest.mark.parametrize("agent", CLIENTS)
async def test_a_tool_call_and_its_result(open_route, seat, agent, api):
    if agent == api:
        pytest.skip("nothing is translated")
    for stream in (True, False):
        route, origin = await open_route(**seat)
        client = CLIENTS[agent](origin, route.secret, stream)
        client.user("Run something.")
        first = await client.ask(choice="required")
        assert ([call[1:] for call in first.calls], first.ending) == ([("bash", {"command": ""})], "tool_calls")
        client.results(first.calls, ["nothing"])
        second = await client.ask()
        assert (second.text, second.ending, second.usage[2]) == ("ok", "stop", 3)
        assert second.usage[0] > first.usage[0] + first.usage[2] > 100
        assert [node.parent for node in route.tree.nodes] == [None, 0, 1, 2, 3]


async def test_a_full_context_is_judged(seat):
    attempt = await Attempt("Hello.", "x" * CONTEXT_TOKENS, agent=seat | BASH)
    assert (attempt.replies, attempt.trace.stop_condition) == (["ok", ""], "context_length")


async def test_an_output_limit_is_judged(seat, api):
    attempt = await Attempt("Hello.", agent=seat | BASH | {"sampling": {"max_tokens": 1}})
    # In its Responses API, this server calls every answer completed.
    assert (attempt.replies, attempt.trace.calls[0].finish_reason) == (
        ["o"],
        "stop" if api == "responses" else "length",
    )
