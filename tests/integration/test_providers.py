"""The `bash` agent and the judge against each maker's strict profile."""

import json

import pytest

from ..support.provider import PROFILES, Call, Cut, ErrorInside, HttpError, Reply
from ..support.providers import assert_usage_is_as_served, in_order, strict
from ..support.rollouts import BASH, Attempt

ENDPOINTS = [
    (name, api, model)
    for name, profile in PROFILES.items()
    for api in profile.apis
    for model in (profile.models if api == next(iter(profile.apis)) or name == "openai" else profile.models[:1])
    # These models take tools only through Responses.
    if (api, model) != ("chat", "gpt-5.6")
]
ONE_OF_EACH_API = [("openrouter", "chat"), ("openai", "responses"), ("anthropic", "messages")]
BOTH = Reply("I will make both.", [Call("bash", {"command": f"touch {it}; echo {it}"}) for it in "ab"], "Two files.")


def makes_two_files(conversation):
    last = conversation.messages[-1]
    if last.role == "tool":
        results = [message.text.strip() for message in conversation.messages[-2:]]
        return Reply(f"Made {' and '.join(results)}.", reasoning="It worked.")
    return BOTH if last.text == "make" else Reply("You are welcome.", reasoning="Be polite.")


@pytest.mark.parametrize(("profile", "api", "model"), ENDPOINTS)
async def test_the_bash_agent_does_a_task_of_parallel_tool_calls(profile, api, model):
    with strict(profile, makes_two_files, api, model) as provider:
        verify = {"command": "test -e a -a -e b"}
        attempt = await Attempt("make", "thanks", agent=provider.seat | BASH, taskset={"verify": verify})
    trace = attempt.trace
    assert (attempt.replies, trace.info["verify"]["exit_code"]) == (["Made a and b.", "You are welcome."], 0)
    # A model that does not reason refuses the request for encrypted reasoning, once.
    assert (len(provider.refusals), provider.losses) == (int((api, model) == ("responses", "gpt-4.1")), [])
    assert_usage_is_as_served(trace.calls, provider)
    assert [call.finish_reason for call in trace.calls] == ["tool_calls", "stop", "stop"]
    assert {call.translated_from for call in trace.calls} == {None if api == "chat" else "/chat/completions"}
    assert [node.parent for node in trace.nodes] == [None, *range(7)], "each message once"
    assert provider.key.encode() not in attempt.line


@pytest.mark.parametrize(("profile", "api"), [("anthropic", "messages"), ("openai", "responses")])
async def test_signed_reasoning_goes_back_although_the_agent_has_none_of_it(profile, api):
    script = in_order(Reply(calls=BOTH.calls, reasoning="Two files.", redacted=True), "Done.")
    with strict(profile, script, api) as provider:
        attempt = await Attempt("make", agent=provider.seat | BASH | {"sampling": {"reasoning_effort": "high"}})
    assert (attempt.replies, provider.refusals, provider.losses) == (["Done."], [], [])
    assert ("signature" if api == "messages" else "encrypted_content") in json.dumps(provider.requests[1].body)
    assert attempt.trace.nodes[2].message.reasoning_content == "Two files."


@pytest.mark.parametrize("profile", ["sglang", "ollama", "vllm", "gemini", "anthropic"])
async def test_broken_arguments_are_the_models_mistake_and_do_not_spoil_the_history(profile):
    broken = '{"command": "ls' if profile != "anthropic" else {"comand": "ls"}
    with strict(profile, in_order(Reply(calls=[Call("bash", broken)]), "Sorry.")) as provider:
        attempt = await Attempt("go", agent=provider.seat | BASH)
    assert (attempt.replies, provider.refusals) == (["Sorry."], [])
    assert "The only tool is bash" in provider.requests[1].conversation.messages[-1].text
    assert [node.parent for node in attempt.trace.nodes] == [None, 0, 1, 2, 3]


async def test_a_model_that_takes_tools_only_through_responses_stops_the_run_and_names_the_setting():
    with strict("openai", makes_two_files, "chat") as provider:
        attempt = await Attempt("make", agent=provider.seat | BASH)
    assert (attempt.remedy, 'Set client.api = "responses"' in attempt.error.message) == ("stop", True)


async def test_an_endpoint_that_lacks_the_agents_api_stops_the_run_and_names_the_setting():
    with strict("anthropic", makes_two_files) as provider:
        del provider.seat["client"]["api"]
        attempt = await Attempt("make", agent=provider.seat | BASH)
    assert (attempt.remedy, "set client.api" in attempt.error.message) == ("stop", True)


@pytest.mark.parametrize(
    ("profile", "model", "written", "refusals"),
    [
        ("openai", "gpt-5.4", "max_tokens", 1),
        ("openai", "gpt-5.4", "max_completion_tokens", 0),
        ("ollama", None, "max_tokens", 0),
    ],
)
async def test_the_output_limit_has_the_users_name_until_that_is_refused(profile, model, written, refusals):
    code = "chat('a', max_completion_tokens=5); say(chat('b', max_tokens=5))"
    with strict(profile, lambda conversation: str(conversation.max_tokens), "chat", model) as provider:
        attempt = await Attempt(code, agent=provider.seat | {"sampling": {written: 77}})
    assert (attempt.replies, len(provider.refusals), provider.losses) == (["77"], refusals, [])


async def test_a_setting_that_the_model_refuses_is_not_dropped():
    with strict("anthropic", makes_two_files, model="claude-opus-5-5") as provider:
        attempt = await Attempt("make", agent=provider.seat | BASH | {"sampling": {"temperature": 0.3}})
    assert (attempt.error.type, "temperature" in attempt.error.message) == ("ProviderRejected", True)


@pytest.mark.parametrize(("profile", "api"), ONE_OF_EACH_API)
@pytest.mark.parametrize(
    "fault",
    [
        ErrorInside("overloaded"),
        ErrorInside("rate_limit", after=Reply("The answer is 7, or")),
        Cut(Reply("The answer is 7, or"), 1),
        Cut(Reply("The answer is 7, or"), -4, clean=True),
        Cut(BOTH, -4),
        Reply("The answer is 7, or", ending="network_error"),
    ],
    ids=["error first", "error later", "cut first", "cut later", "cut in the calls", "unknown reason"],
)
async def test_a_broken_call_is_made_again_and_leaves_nothing_in_the_reply(profile, api, fault):
    with strict(profile, in_order(fault, "42"), api) as provider:
        attempt = await Attempt("go", agent=provider.seat | BASH, taskset={"verify": {"command": "test ! -e a"}})
    assert (attempt.replies, len(provider.requests), provider.refusals) == (["42"], 2, [])
    assert attempt.trace.info["verify"]["exit_code"] == 0
    assert [node.message.content for node in attempt.trace.nodes if node.sampled] == ["42"]


@pytest.mark.parametrize(("retries", "requests"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("after", [None, Reply("The answer is 7, or")], ids=["by the gateway", "by the agent"])
async def test_gateway_retries_bounds_the_calls(retries, requests, after):
    with strict("openrouter", lambda _: ErrorInside(after=after)) as provider:
        attempt = await Attempt("go", agent=provider.seat | BASH, gateway={"retries": retries})
    assert (attempt.error.type, attempt.remedy, len(provider.requests)) == ("ProviderUnavailable", "retry", requests)


@pytest.mark.parametrize(("profile", "api"), [(name, api) for name in PROFILES for api in PROFILES[name].apis])
async def test_each_makers_full_context_is_judged(profile, api):
    model = "gpt-5.4" if profile == "openai" else None
    with strict(profile, in_order(BOTH, HttpError("context")), api, model) as provider:
        attempt = await Attempt("make", agent=provider.seat | BASH)
    assert (attempt.trace.is_completed, attempt.trace.stop_condition) == (True, "context_length")


@pytest.mark.parametrize("profile", ["openai", "anthropic", "deepseek", "openrouter"])
async def test_each_makers_empty_credit_stops_the_run(profile):
    with strict(profile, lambda _: HttpError("credit")) as provider:
        attempt = await Attempt("chat('hi')", agent=provider.seat)
    assert (attempt.error.type, len(provider.requests)) == ("ProviderDenied", 1)
