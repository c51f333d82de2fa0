"""Streamed text on its way to the events stream."""

import json

from hypothesis import given
from hypothesis import strategies as st

from rollstream.workers.redaction import Redactor
from rollstream.workers.session.events import EventBuffer


@given(st.lists(st.sampled_from(["rs-secret", "rs-", "r", "secret", " ", "\ud83d\ude00"])), st.randoms())
def test_streamed_text_is_whole_and_redacted_however_it_is_cut(pieces, random):
    text, buffer = "".join(pieces), EventBuffer(Redactor(["rs-secret"]), lambda: None)
    position = 0
    while position < len(text):
        start, position = position, position + random.randint(1, 5)
        buffer.emit_text("agent_message_chunk", text[start:position])
        buffer.pending()
    streamed = "".join(json.loads(event.data)["content"]["text"] for event in buffer.pending(last=True))
    assert streamed == text.replace("rs-secret", "[redacted]").replace("\ud83d\ude00", "😀")
