"""The shipped MCP example."""

import pytest


@pytest.mark.slow
def test_the_shipped_example_is_answered_by_its_mcp_server(project):
    project.run("run", "mcp")
    assert [trace["reward"] for trace in project.traces("mcp").values()] == [1, 1]
