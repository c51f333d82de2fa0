from rollstream.schemas.messages import Usage
from rollstream.workers.gateway.apis.chat import Completion
from rollstream.workers.gateway.endpoints.meter import Meter, Sent


def answered(fresh, cached, output):
    answer = Completion()
    answer.usage = Usage(prompt_tokens=fresh, cached_input_tokens=cached, completion_tokens=output)
    return answer


def test_an_answer_that_was_never_read_is_estimated_from_the_requests_of_its_kind():
    meter = Meter()
    meter.learn(Sent(1000), answered(75, 25, 8))
    meter.learn(Sent(1000, is_repeat=True), answered(10, 90, 8))
    estimates = [meter.usage_of(Sent(2000, is_repeat), Completion(), was_cut=True) for is_repeat in (False, True)]
    assert estimates == [(answered(150, 50, 8).usage, True), (answered(20, 180, 8).usage, True)]


def test_a_request_that_was_refused_costs_nothing():
    assert Meter().usage_of(Sent(1000), Completion(), was_cut=False) == (None, False)
