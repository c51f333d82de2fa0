"""The order in which `show` and the dashboard tell a trace."""

from rollstream.cli import trace_view
from rollstream.schemas import WireTrace


def test_every_node_is_told_once_and_the_replys_conversation_first():
    def node(parent, role, content, **more):
        return {"parent": parent, "sampled": role == "assistant", "message": {"role": role, "content": content, **more}}

    calls = [{"id": "same", "name": "ls", "arguments": "{}"}] * 2
    nodes = [node(None, "user", "title?"), node(0, "assistant", "Title"), node(None, "user", "<ask>one</ask>")]
    nodes += [
        node(2, "assistant", "", tool_calls=calls),
        *(node(3 + n, "tool", n * "x", tool_call_id="same") for n in (0, 1)),
    ]
    nodes += [node(5, "assistant", "done"), node(6, "user", "two"), node(2, "assistant", "another try")]
    turns = [{"prompt": "one"}, {"prompt": "two", "reply": "done"}]
    main, title, retried = trace_view.branches(WireTrace(task={}, agent={"config": {}}, nodes=nodes, turns=turns))
    assert [(step.node, step.turn) for step in main.steps] == [(2, 1), (3, None), (6, None), (7, 2)]
    assert [result.content for _, result in main.steps[1].tools] == ["", "x"]
    assert [(it.fork, [step.node for step in it.steps]) for it in (title, retried)] == [(None, [0, 1]), (2, [8])]
