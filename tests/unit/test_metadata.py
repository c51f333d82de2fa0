"""Streamed text on its way to the events stream and to a reply."""

import json

from hypothesis import given
from hypothesis import strategies as st

from rollstream.configs.harness import MetadataConfig
from rollstream.workers.harnesses.transcript import Transcript
from rollstream.workers.recording import NoEvents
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


def test_late_text_does_not_undo_a_reply_that_the_seat_replaced():
    transcript = Transcript(NoEvents(), MetadataConfig(), None)
    transcript.open_turn("Is it?")
    transcript.add_text("API Error")
    transcript.close_turn("end_turn")
    transcript.turns[-1].reply = "yes"
    transcript.add_text(": 400")
    assert transcript.turns[-1].reply == "yes"
