"""Each shortcut that is taken for speed gives the same result as the full computation."""

import asyncio
import json
import re
from unittest.mock import patch

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.pipeline.tasks.answers import marks, numbers
from rollstream.schemas import WireTrace
from rollstream.schemas.encoding import decode, encode
from rollstream.schemas.messages import Message
from rollstream.workers.gateway.apis.known import CHAT
from rollstream.workers.gateway.history import History
from rollstream.workers.gateway.opaque import OpaqueStore
from rollstream.workers.gateway.server import APIS
from rollstream.workers.gateway.tree import MessageTree
from rollstream.workers.recording import SizeLimit
from rollstream.workers.rollout import start_limiter
from rollstream.workers.scorer.lazy_trace import LazyTrace

from ..support.world import eventually

MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]), "content": st.sampled_from(["a", "b", '"}],', "\ud800"])}
)
CHANGES = st.tuples(st.sampled_from(sorted(APIS)), st.integers(0, 9), st.lists(MESSAGES, max_size=3), st.booleans())


@given(st.lists(CHANGES, max_size=8))
def test_requests_that_grow_shrink_and_fork_are_read_as_if_each_were_the_first(changes):
    history, quick, plain, messages = History(), MessageTree(SizeLimit("")), MessageTree(SizeLimit("")), []
    for path, kept, added, is_spaced in changes:
        api, messages = APIS[path], messages[:kept] + added
        body = json.dumps({"model": "m", "messages": messages, "input": messages}, indent=is_spaced or None).encode()
        request = history.decode(body)
        assert request == decode(body)
        assert decode(history.encode(request | {"model": "other"})) == decode(encode(request | {"model": "other"}))
        assert quick.add_prompt(history.read(api, request), None) == plain.add(api.read_prompt(request))
        assert history.neutral_messages() == api.read_messages(request)
    assert quick.nodes == plain.nodes


PIECES = ["so the farmer has these, ", "and that's it. " * 5, "negative ", "to the power of ", "root of ", "log ", "x "]
PIECES += ["sqrt(", "(", ")", "{", "\\text{", "}", "12 ", "3", "-", "+ ", "= ", "$", "\n", "m^2 ", "CO2", "  "]
PIECES += ["ANSWER: ", "Antwort ist ", "Respuesta es ", "resposta: ", "RISPOSTA: ", "Réponse: ", "Ответ: ", "ans:"]
PIECES += ["答案是", "答えは", "正解は", "정답은 "]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_skipping_prose_never_changes_the_number_that_is_read(reply):
    quick = numbers.given_number(reply), marks.marks_in(reply)
    slowly = {"_without_far_prose": str, "_NO_NOTATION": re.compile("(?!)")}
    with patch.multiple(numbers, **slowly), patch.object(marks, "_PARTS_OF_WORDS", ("",)):
        assert (numbers.given_number(reply), marks.marks_in(reply)) == quick


@given(st.lists(st.tuples(st.sampled_from([0, 1, 99, 99]), st.text("ab", max_size=3), st.booleans()), max_size=8))
def test_reasoning_is_put_back_as_if_each_request_were_the_first(changes):
    def store_of(answers):
        store = OpaqueStore()
        for answer in answers:
            store.keep(*answer)
        return store

    def answer(text):
        return Message(role="assistant", content=text), ({"reasoning": f"thought {len(answers)}"}, [])

    answers, messages, history = [], [], History()
    for text in "ab":
        answers.append(answer(text))
    quick = store_of(answers)
    for kept, added, has_tools in changes:
        messages = messages[:kept] + [{"role": "assistant", "content": text} for text in added]
        history.read(CHAT, {"messages": messages})
        (fresh := History()).read(CHAT, {"messages": messages})
        assert quick.restore(CHAT, history, has_tools) == store_of(answers).restore(CHAT, fresh, has_tools)
        answers.append(answer(added[:1] or "a"))
        quick.keep(*answers[-1])


def is_refused(read, line):
    try:
        read(line)
    except ValueError:
        return True
    return False


def test_what_readers_would_refuse_is_refused_before_it_is_scored():
    members = [b'"errors": 1', b'"version": 4', b'"rollout": ']
    for depth in range(190, 210):
        nested = b'{"a":' * depth + b"1" + b"}" * depth
        members += [b'"tools": [%s]' % nested, b'"info": %s' % nested]
    lines = [b"[]", b"{}", *(b'{"task": {}, "agent": {"config": {}}, %s}' % member for member in members)]
    refused = [is_refused(WireTrace.model_validate_json, line) for line in lines]
    assert [is_refused(LazyTrace.of, line) for line in lines] == refused
    assert set(refused[5:]) == {True, False}


@pytest.mark.parametrize("relief", ["one ends", "the CPU has room", "they are stuck"])
async def test_on_a_busy_machine_agents_start_a_few_at_a_time(monkeypatch, relief):
    looks, inside, leave = [], [], asyncio.Event()
    monkeypatch.setattr(start_limiter.os, "cpu_count", lambda: 1)
    monkeypatch.setattr(psutil, "cpu_percent", lambda: looks.append(1) or 100)
    gate = start_limiter.StartLimiter()

    async def start():
        async with gate.slot() as waited:
            inside.append(waited)
            await leave.wait()

    first, _, cancelled, _ = starts = [asyncio.create_task(start()) for _ in range(4)]
    await eventually(lambda: len(looks) > 1)
    assert (len(inside), gate.waiting) == (2, 2)
    cancelled.cancel()
    if relief == "one ends":
        first.cancel()
    elif relief == "the CPU has room":
        monkeypatch.setattr(psutil, "cpu_percent", lambda: 10)
    else:
        monkeypatch.setattr(start_limiter, "STUCK_SECONDS", 0)
    await eventually(lambda: not gate.waiting)
    assert (len(inside), inside[-1] > start_limiter.POLL_SECONDS) == (3, True)
    leave.set()
    await asyncio.wait(starts)
