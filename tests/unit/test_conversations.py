"""Rows that hold a conversation."""

import json

import pytest

from ..support.pictures import RED_URL
from ..support.task_files import jsonl, parquet, read, refusal


def said(role, content, **more):
    return {"role": role, "content": content, **more}


EARLIER = [said("user", "1+1?"), said("assistant", "2")]
CHAT = [said("system", "Be brief."), *EARLIER, said("user", "2+2?")]
SHARE_GPT = [
    {"from": who, "value": it["content"]} for who, it in zip(["system", "human", "gpt", "human"], CHAT, strict=True)
]
EVALS = [CHAT[0], said("system", "1+1?", name="example_user"), said("system", "2", name="example_assistant"), CHAT[3]]
PARTS = [said(it["role"], [{"type": "text", "text": it["content"]}]) for it in CHAT]


@pytest.mark.parametrize(
    ("row", "config"),
    [
        ({"input": CHAT}, {"messages": "input"}),
        ({"input": json.dumps(CHAT)}, {"messages": "{{ input }}"}),
        ({"the chat": SHARE_GPT}, {"messages": "the chat"}),
        ({"input": EVALS}, {"messages": "input"}),
        ({"messages": PARTS}, {}),
        ({"prompt": CHAT}, {}),
        ({"prompt": "unused", "chat": [*CHAT, said("assistant", "4")]}, {"messages": "chat[:-1]"}),
        ({"shots": EARLIER, "q": "2+2?"}, {"messages": "shots", "prompt": "{{ q }}", "system_prompt": "Be brief."}),
    ],
)
@pytest.mark.parametrize(("name", "write"), [("t.jsonl", jsonl), ("t.parquet", parquet)])
def test_a_conversation_gives_the_system_prompt_the_earlier_turns_and_the_prompt(row, config, name, write):
    data = read(name, write([row]), **config)[0].info.data
    assert (data.system_prompt, data.earlier_messages, data.prompt) == ("Be brief.", EARLIER, "2+2?")
    assert all(data[column] for column in row)


def test_the_last_message_may_have_pictures():
    parts = [{"type": "text", "text": "Colour?"}, {"type": "image_url", "image_url": {"url": RED_URL}}]
    [task] = read("t.jsonl", jsonl([{"messages": [said("user", parts)]}]))
    assert (task.info.data.prompt, task.images) == ("Colour?", [RED_URL])
    assert "only the last message" in refusal("t.jsonl", jsonl([{"messages": [said("user", parts), *CHAT[2:]]}]))


@pytest.mark.parametrize("given", ["2+2?", [said("system", "2+2?")], str([said("user", "2+2?")])])
def test_plain_text_or_a_lone_system_message_is_the_prompt(given):
    data = read("t.jsonl", jsonl([{"input": given}]), messages="input")[0].info.data
    assert (data.prompt, data.system_prompt) == ("2+2?", None)


def test_a_text_prompt_leaves_a_column_named_messages_alone():
    data = read("t.jsonl", jsonl([{"prompt": "a", "messages": CHAT}]))[0].info.data
    assert (data.prompt, data.system_prompt, data.earlier_messages) == ("a", None, [])


@pytest.mark.parametrize(
    ("messages", "config", "expected"),
    [
        (CHAT[:3], {}, "must end with a user message, which is the prompt; to leave out a last reply, write"),
        ([], {}, "must end with a user message"),
        ('[{"role": "user", ', {}, "must be a list such as"),
        (["a", "b"], {}, "must be a list such as"),
        ([said("tool", "x"), CHAT[3]], {}, "message 1 has the role 'tool'"),
        ([CHAT[1], said("assistant", "", tool_calls=[{}]), CHAT[3]], {}, "message 2 calls a tool"),
        ([*EARLIER, CHAT[0], CHAT[3]], {}, "message 3 is a system message in the middle"),
        ([said("user", [{"type": "input_audio"}])], {}, "the content of message 1 must be text"),
        ([said("user", " ")], {}, "the prompt is empty"),
        (CHAT, {"system_prompt": "Other."}, "the task has another system_prompt"),
    ],
)
def test_what_an_agent_could_not_be_given_is_refused(messages, config, expected):
    message = refusal("t.jsonl", jsonl([{"input": messages}]), messages="input", **config)
    assert "t.jsonl, line 1: " in message
    assert expected in message
