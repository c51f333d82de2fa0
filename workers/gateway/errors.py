"""Turns a provider's error response into the Failure that says what to do about it."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping
from typing import Any

from ...schemas.encoding import decode
from ..failures import ContextExceeded, Failure, ProviderDenied, ProviderRejected, ProviderUnavailable
from ..redaction import head

_CONTEXT = r"context[ _](length|window|size|limit)"
_FULL_CONTEXT = re.compile(
    rf"{_CONTEXT}[^.]{{0,40}}(exceed|overflow|reached|is full|is (only )?\d)"
    rf"|(exceed|longer than|greater than|larger than|too (long|large) for|not fit)[^.]{{0,60}}{_CONTEXT}"
    r"|maximum (context|model|prompt|sequence) length|max_model_len|max_seq_len|model token limit"
    r"|(prompt|input)( is)? too long|too large for model with|exceeds the maximum number of tokens allowed"
    r"|range of input length|reduce the length of the messages|`inputs` (tokens \+|must have less)",
    re.IGNORECASE,
)
# These words are also used of other limits, which the second pattern names.
_TOO_LONG = re.compile(
    r"(prompt|input|conversation)[^.]{0,60}(too (long|large)|exceed[^.]{0,40}(max|limit))"
    r"|too many (input )?tokens|tokens?[ _]limit[ _](reached|exceeded)|exceed max message tokens",
    re.IGNORECASE,
)
_OTHER_LIMIT = re.compile(
    r"rate.limit|per (min|day)|\bTPM\b|please wait|quota|daily|monthly"
    r"|bytes|\d ?MB|array|string|(image|file|audio) (is|size|exceed)",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit balance is too low|billing_hard_limit_reached"
    r"|reached your specified .{0,30}usage limits",
    re.IGNORECASE,
)
_DENIED = re.compile(
    rf"model_not_found|invalid_api_key|(invalid|unknown) model|api key (not valid|expired)|{_NO_CREDIT.pattern}",
    re.IGNORECASE,
)
ABOUT_MAX_TOKENS = re.compile(r"max_(completion_|output_|new_)?tokens|(in|for) the completion|\d+ output tokens")
"""Matches an error that blames the limit on output tokens."""
_QUOTED_REQUEST = re.compile(r"""['"](input|role|content)['"]: ?|input_value=""")
_KEYS_OF_A_QUOTE = ("input", "request", "body", "messages", "prompt", "content", "failed_generation")


def own_words(error: Any) -> str:
    """Return what an error says itself. Some servers also quote the request, which may hold any words."""
    if isinstance(error, dict):
        return " ".join(f"{key}: {own_words(value)}" for key, value in error.items() if key not in _KEYS_OF_A_QUOTE)
    if isinstance(error, list):
        return " ".join(map(own_words, error))
    # OpenRouter puts the JSON of the error that it got into a string.
    with contextlib.suppress(ValueError, RecursionError):
        if str(error).lstrip().startswith(("{", "[")):
            return own_words(decode(error))
    return _QUOTED_REQUEST.split(str(error), 1)[0]


def classify(status: int, body: str) -> Failure:
    """Return the Failure for an error response. Only ProviderUnavailable is retried."""
    message, words = f"the provider answered {status}: {head(body.strip(), 2000)}", own_words(body)
    if status in (401, 402, 403, 404) or (status < 500 and _DENIED.search(words)):
        return ProviderDenied(f"{message} (check the key, the model's name and the base_url)", status, body)
    if status != 429 and (_FULL_CONTEXT.search(words) or (_TOO_LONG.search(words) and not _OTHER_LIMIT.search(words))):
        return ContextExceeded(message, status, body)
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return ProviderUnavailable(message, status, body)
    return ProviderRejected(message, status, body)


def is_about_credit(denial: Failure) -> bool:
    return denial.status_code == 402 or bool(_NO_CREDIT.search(own_words(denial.body)))


def is_about_tokens(refusal: Failure) -> bool:
    """Return whether a 429 names a limit on tokens."""
    return bool(re.search(r"token|\bI?TPM\b", own_words(refusal.body), re.IGNORECASE))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that an error response asks us to wait, or None if it does not say."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(headers.get("retry-after-ms", "")) / 1000)
    value = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None
