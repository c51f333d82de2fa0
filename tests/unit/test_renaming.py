import json

from hypothesis import given
from hypothesis import strategies as st

from rollstream.workers.gateway.renaming import Renaming

PAIRS = [("/tmp/new/box-a/work", "/tmp/older/box-b/work"), ("/tmp/new/box-a", "/tmp/older/box-b")]
TEXTS = st.lists(st.sampled_from([*sum(PAIRS, ()), "/", "/tmp/new/", "/wo", "é", '"', "\n", " x"])).map("".join)
EVENTS = {
    "chat": lambda index, text: {
        "choices": [{"delta": {"tool_calls": [{"index": index, "function": {"arguments": text}}]}}]
    },
    "messages": lambda index, text: {"index": index, "delta": {"type": "input_json_delta", "partial_json": text}},
    "responses": lambda index, text: {"type": "response.output_text.delta", "output_index": index, "delta": text},
}


def in_use():
    renaming = Renaming(PAIRS)
    assert renaming.request(b"cd /tmp/new/box-a/work") == b"cd /tmp/older/box-b/work"
    return renaming


def cut_up(text, cuts):
    ends = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


async def given_out(chunks):
    for chunk in chunks:
        yield chunk


def text_in(event):
    while isinstance(event, dict | list):
        event = list(event.values())[-1] if isinstance(event, dict) else event[0]
    return event


@given(TEXTS)
def test_renaming_twice_gives_the_text_back(text):
    assert in_use().request(in_use().request(text.encode())) == text.encode()


@given(st.sampled_from(list(EVENTS)), TEXTS, TEXTS, st.lists(st.integers(0, 999), max_size=40))
async def test_two_texts_are_renamed_alike_wherever_their_events_and_bytes_are_cut(api, first, second, cuts):
    pairs = zip(cut_up(first, cuts), cut_up(second, cuts), strict=True)
    events = [EVENTS[api](index, piece) for pair in pairs for index, piece in enumerate(pair)]
    stream = "".join(f"data: {json.dumps(event)}\n\n: ping\n\n" for event in events).encode()
    renamed = b"".join([it async for it in in_use().stream(given_out(cut_up(stream, cuts)))])
    pieces = [text_in(json.loads(line[5:])) for line in renamed.split(b"\n") if line.startswith(b"data:")]
    assert ["".join(pieces[at::2]).encode() for at in (0, 1)] == [
        in_use().request(it.encode()) for it in (first, second)
    ]


async def test_events_are_held_back_only_while_a_name_may_be_unfinished():
    pieces = ["See ", "/tmp/ol", "der/box-b/work", " and /"]
    chunks = [*(f"data: {json.dumps(EVENTS['responses'](0, it))}\n\n".encode() for it in pieces), b"data: [DONE]\n\n"]
    assert [it.count(b"data:") async for it in in_use().stream(given_out(chunks))][:5] == [1, 0, 2, 0, 2]
