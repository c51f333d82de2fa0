"""The order in which `show` and the dashboard tell a trace."""

import random

import pytest

from rollstream.cli.conversation import conversation
from rollstream.pipeline.results.exports.conversation import main_path
from rollstream.pipeline.results.exports.inspect_events import SeatEvents
from rollstream.schemas import WireTrace
from rollstream.schemas.messages import Message, ModelCall, ToolCall
from rollstream.workers.gateway.tree import MessageTree
from rollstream.workers.recording import SizeLimit


def node(parent, role, content, **more):
    return {"parent": parent, "sampled": role == "assistant", "message": {"role": role, "content": content, **more}}


def trace_of(nodes, turns=(), **more):
    return WireTrace(task={}, agent={"config": {}}, nodes=nodes, turns=list(turns), **more)


def outline(trace):
    return [(it.turn, it.branch, [step.node for step in it.steps]) for it in conversation(trace).sections]


def numbered(told):
    nodes = [step.node for step in told.steps] + [use.result_node for use in told.tools]
    return sorted([it for it in nodes if it is not None] + [copy.node for step in told.steps for copy in step.copies])


def test_calls_with_one_id_get_their_own_results_and_side_calls_stay_in_their_place():
    calls = [{"id": "same", "name": "ls", "arguments": "{}"}] * 2
    nodes = [node(None, "user", "title?"), node(0, "assistant", "Title"), node(None, "user", "<ask>one</ask>")]
    nodes += [node(2, "assistant", "", tool_calls=calls)]
    nodes += [node(3 + n, "tool", n * "x", tool_call_id="same") for n in (0, 1)]
    nodes += [node(5, "assistant", "done"), node(2, "assistant", "another try"), node(6, "user", "two")]
    trace = trace_of(nodes, [{"prompt": "one", "reply": "done"}, {"prompt": "two"}])
    assert outline(trace) == [(1, 1, [0, 1]), (None, None, [2, 3, 6]), (None, 2, [7]), (2, None, [8])]
    tools = conversation(trace).tools
    assert [(use.anchor, use.result.content) for use in tools] == [("call-same", ""), ("call-same.2", "x")]


def test_work_that_no_model_call_has_is_told_from_the_turns_and_the_reports():
    nodes = [node(None, "user", "Write a title"), node(0, "assistant", "Title")]
    reports = [{"turn": 1, "tool_call_id": "a", "title": "ls", "status": "completed", "output": "a.txt"}]
    told = conversation(
        trace_of(nodes, [{"prompt": "one", "reply": "1"}, {"prompt": "two"}], info={"tool_calls": reports})
    )
    main = [step.message.content or step.tools[0].reported_output for step in told.steps if not step.branch]
    assert main == ["one", "1", "two", "a.txt"]
    assert [it.is_open for it in told.sections if it.branch] == [True]


def test_an_export_follows_the_work_and_not_a_title_though_the_reply_is_no_message():
    nodes = [node(None, "user", "sum"), node(0, "assistant", "It is 4."), node(None, "user", "Name it: sum")]
    assert main_path(trace_of([*nodes, node(2, "assistant", "Title")], [{"prompt": "sum", "reply": "4"}])) == [0, 1]


def lone_calls(*pairs, reply=""):
    """A turn with the prompt "sum", in which each question and its answer is a conversation of its own."""
    nodes = []
    for question, answer in pairs:
        nodes += [node(None, "user", question), node(len(nodes), "assistant", answer)]
    return trace_of(nodes, [{"prompt": "sum", "reply": reply}])


@pytest.mark.parametrize("title", ["Write a title for this session: sum", "Titel: sum"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_title_is_not_the_conversation_of_an_agent_that_wraps_its_prompt_and_crashes(title, order):
    trace = lone_calls(*[("Follow the guidelines. " * 5 + "sum", "I will add them."), (title, "Sums")][::order])
    work = [0, 1] if order == 1 else [2, 3]
    assert main_path(trace) == [it.node for it in conversation(trace).steps if not it.branch] == work


def test_a_title_that_alone_quotes_the_prompt_is_not_exported_unless_it_is_the_reply():
    pairs = ("Add them up.", "4"), ("Write a title for this session: sum", "Sums")
    assert (main_path(lone_calls(*pairs)), main_path(lone_calls(pairs[1]))) == ([0, 1], [])
    assert main_path(lone_calls(*pairs, reply="Sums")) == [2, 3]


@pytest.mark.parametrize("form", ["Task: sum\nNotes: {}", "Notes: {}\nTask: sum", "sum{}"])
@pytest.mark.parametrize("reply", ["", "ok", "step 3"])
def test_a_prompt_that_is_rebuilt_at_each_step_is_the_main_conversation(form, reply):
    pairs = [(form.format(" seen" * (step + 1)), f"step {step}") for step in range(4)]
    trace = lone_calls(*pairs, ("Name it: sum", "Sums"), reply=reply)
    (turn, branch, nodes), title, *_ = outline(trace)
    assert (turn, branch, nodes, title) == (1, None, list(range(8)), (None, 1, [8, 9]))
    assert main_path(trace) == [6, 7]


def test_the_inspect_export_has_each_call_once_with_its_result_though_a_node_is_copied_or_shared():
    def events(nodes, answers, **more):
        made = SeatEvents(trace_of(nodes, calls=[{"node": it} for it in answers], **more), 0, 0, True).events()
        return [(it["event"], it.get("result"), bool(it.get("error")), "metadata" in it) for it in made]

    model, calls = ("model", None, False, False), [{"id": "a", "name": "ls", "arguments": "{}"}]
    nodes = [node(None, "user", "go"), node(0, "assistant", "", tool_calls=calls)]
    nodes += [node(0, "assistant", "(calling)", tool_calls=calls) | {"sampled": False}]
    nodes += [node(2, "tool", "a.txt", tool_call_id="a"), node(3, "assistant", "done")]
    info = {"tool_calls": [{"turn": 0, "tool_call_id": "a", "node": 2, "position": 0}]}
    assert events(nodes, [1, 4], info=info) == [model, ("tool", "a.txt", False, True), model]
    assert events([node(None, "user", "go"), node(0, "assistant", "done")], [1, 1, 1]) == [model] * 3


def recorded(seed, names_turns):
    """A trace of an agent that does random things to its history, and the answers of its work, with their turns."""
    dice, tree, calls, turns, work = random.Random(seed), MessageTree(SizeLimit("")), [], [], []
    history = [Message(role="system", content="Be brief.")]

    def ask(messages, text, **more):
        answer = Message(role="assistant", content=text, **more)
        index = tree.add([answer], tree.add_prompt(list(messages), None), sampled=True)
        calls.append(ModelCall(node=index, turn=len(turns) if names_turns else None))
        return answer

    def user(text):
        return Message(role="user", content=text)

    def meddle(prompt):
        deed, name = dice.randrange(9), f"side {len(calls)}."
        if deed == 0:
            ask([user(f"Title for: {prompt}")], name)
        elif deed == 1:
            history[0] = Message(role="system", content=f"It is {len(calls)} o'clock.")
        elif deed == 2 and len(history) > 2:
            ask([*history, user("Summarise.")], name)
            history[1:] = [user(f"{name} It began with {history[1].content}")]
        elif deed == 3:
            history[:] = [it.model_copy(update={"content": "[cut]"}) if it.role == "tool" else it for it in history]

    for _ in range(dice.randint(1, 5)):
        prompt = dice.choice(["go on", "go on", f"task {len(turns)}"])
        meddle(prompt)
        history[1:] = [*history[1:] * (dice.random() < 0.8), user(dice.choice(["{}", "<q>{}</q>"]).format(prompt))]
        for _ in range(dice.randrange(3)):
            call = ToolCall(id=f"call_{len(calls)}", name="ls", arguments="{}")
            work.append((len(turns) + 1, f"work {len(calls)}."))
            history += [
                ask(history, work[-1][1], tool_calls=[call]),
                Message(role="tool", tool_call_id=call.id, content="a"),
            ]
            meddle(prompt)
        work.append((len(turns) + 1, dice.choice(["done", f"reply {len(calls)}."])))
        history.append(ask(history, work[-1][1]))
        turns.append({"prompt": prompt, "reply": work[-1][1]})
    return trace_of(tree.nodes, turns, calls=calls), work


@pytest.mark.parametrize("names_turns", [True, False])
def test_whatever_an_agent_does_to_its_history_its_work_is_told_in_order_under_the_right_turns(names_turns):
    for seed in range(150):
        trace, work = recorded(seed, names_turns)
        told, turn, found = conversation(trace), 0, []
        for section in told.sections:
            turn = section.turn or turn
            found += [(turn, it.message.content) for it in section.steps if it.call and not section.branch]
        assert [it for it in found if not it[1].startswith("side")] == work, seed
        assert numbered(told) == list(range(len(trace.nodes))), seed
        assert all(use.result for use in told.tools), seed


def test_any_tree_is_told_with_each_node_once():
    for seed in range(300):
        dice, nodes = random.Random(seed), []
        for index in range(dice.randrange(12)):
            role = dice.choice(["system", "user", "assistant", "assistant", "tool"])
            calls = (
                [{"id": dice.choice("ab"), "name": "ls", "arguments": ""}] * dice.randrange(3) * (role == "assistant")
            )
            parent = dice.choice([None, index - 1, index - 1, index - 1, dice.randint(-1, 12)])
            nodes.append(
                node(parent, role, dice.choice(["", "x", "y"]), tool_calls=calls, tool_call_id=dice.choice("ab"))
            )
            nodes[-1]["sampled"] &= dice.random() < 0.7
        turns = [
            {"prompt": dice.choice(["", "x", "z"]), "reply": dice.choice(["", "y"])} for _ in range(dice.randrange(4))
        ]
        calls = [{"node": dice.randint(-1, 12), "turn": dice.choice([None, 0, 1, 9])} for _ in range(dice.randrange(4))]
        reports = [{"turn": dice.randint(-1, 4), "tool_call_id": "a", "node": dice.randrange(12), "position": 0}] * 2
        told = conversation(trace_of(nodes, turns, calls=calls, info={"tool_calls": reports}))
        assert numbered(told) == list(range(len(nodes))), seed
        assert [it.turn for it in told.sections if it.turn] == list(range(1, len(turns) + 1)), seed
        assert len({use.anchor for use in told.tools}) == len(told.tools), seed
        assert sum(bool(use.report) for use in told.tools) == 2, seed
