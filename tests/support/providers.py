"""Seats and routes that use the strict provider."""

import contextlib
import os
from unittest import mock

from .provider import StrictProvider

KEY_VARIABLE = "STRICT_KEY"


@contextlib.contextmanager
def strict(profile, script, api=None, model=None):
    """Yields a provider that serves one API, with its key in the environment. Its `seat` is a config that uses it."""
    with (
        StrictProvider(profile, script, api and [api], model) as provider,
        mock.patch.dict(os.environ, {KEY_VARIABLE: provider.key}),
    ):
        client = {"base_url": provider.base_url, "api": provider.apis[0], "api_key_var": KEY_VARIABLE}
        if profile == "azure":
            client |= {"api_key_var": None, "headers": {"api-key": f"${{{KEY_VARIABLE}}}"}, "query": provider.query}
        provider.seat = {"model": provider.model, "client": client}
        yield provider


def in_order(*outcomes):
    """A script that gives these outcomes one after another, and then the last one again."""
    remaining = list(outcomes)
    return lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def counts(usage):
    """A trace's usage, or the provider's, as the same four numbers."""
    if hasattr(usage, "input"):
        return usage.input, usage.cached, usage.output, usage.reasoning
    return usage.input_tokens, usage.cached_input_tokens or 0, usage.completion_tokens, usage.reasoning_tokens or 0


def assert_usage_is_as_served(calls, provider):
    assert [counts(call.usage) for call in calls if not call.error] == list(map(counts, provider.served))
