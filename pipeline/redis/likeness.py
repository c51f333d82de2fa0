"""Tells whether rollouts failed alike on their first model call. If a run's first rollouts all do, it stops early."""

import hashlib
import re
from collections.abc import Sequence

from ...schemas.trace import WireTrace

_LABELLED_ID = re.compile(r"(?:\b|_|(?<=[a-z]))(?:I[dD]|(?<![a-z])id)\b[\s\\\"':=]+[\w+/=.-]+")
_WORD = re.compile(r"[\w+/=-]+")
# Numbers and request ids: a word with a digit, with a capital after a small letter, of hex digits, or named as an id.
_VARYING = re.compile(r"\d|[a-z][A-Z]|^[a-fA-F-]{6,}$|^(?:req|request|trace|msg|resp|chatcmpl|gen)[_-]")


def first_call_likeness(seats: Sequence[WireTrace]) -> str | None:
    """Return a digest of a failed rollout's error, without its numbers and ids.

    Returns None unless the error is that of a model call, in a seat whose model answered no call.
    """
    error = seats[0].errors[-1]
    for seat in seats:
        failures = [call.error.type for call in seat.calls if call.error]
        if error.type in failures and len(failures) == len(seat.calls):
            words = [word for word in _WORD.findall(_LABELLED_ID.sub(" ", error.message)) if not _VARYING.search(word)]
            return hashlib.sha256(ascii([error.type, error.status_code, words]).encode()).hexdigest()
    return None
