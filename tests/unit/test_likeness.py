"""Which errors count as alike, for stopping a run early."""

import pytest

from rollstream.pipeline.redis.likeness import first_call_likeness
from rollstream.schemas.messages import Error, ModelCall

from ..support.rollouts import make_trace


def likeness(message, kind="ProviderRejected"):
    trace = make_trace()
    trace.calls = [ModelCall(error=Error(type="ProviderRejected", message=message))]
    trace.errors = [Error(type=kind, message=message)]
    return first_call_likeness([trace])


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("you asked for {} tokens", ["9", "1,200", "3.5"]),
        ("refused at {}", ["2026-01-02T03:04:05Z", "1767323045"]),
        ("refused ({})", ["req_abc", "req_011CX", "deadbeef", "0af3-11ee", "qWzXrTpL"]),
        ("refused. Request ID: {}", ["abcxyz", "KLMNOP", "a7"]),
        ('{{"message": "refused", "request_id": "{}"}}', ["abcxyz", "x.y.z", "a7"]),
        ('{{"message": "refused", "requestId":"{}"}}', ["abcxyz", "a7"]),
    ],
)
def test_numbers_and_request_ids_make_no_difference(template, values):
    [digest] = {likeness(template.format(value)) for value in values}
    assert digest


def test_other_words_make_a_difference():
    messages = ["invalid image", "invalid schema", "密钥无效", "余额不足"]
    assert len({likeness(message) for message in messages}) == len(messages)


def test_a_failure_that_is_not_the_calls_has_no_likeness():
    assert likeness("refused", kind="AgentCrashed") is None
