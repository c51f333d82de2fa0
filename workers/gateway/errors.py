"""Turns a provider's error response into the Failure that says what to do about it."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping

from ..failures import ContextExceeded, Failure, ProviderDenied, ProviderRejected, ProviderUnavailable
from ..redaction import head

_CONTEXT_EXCEEDED = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|(prompt|input)( is)? too long"
    r"|maximum model length|exceeds the max_model_len"
    r"|(exceeds?|(longer|greater) than)\b[^.]{0,40}\bcontext (length|window|size|limit)"
    r"|exceeds the maximum number of tokens allowed|maximum prompt length|range of input length|model token limit"
    r"|context window exceeds|prompt token count of \d+ exceeds|reduce the length of the messages",
    re.IGNORECASE,
)
_DENIED = re.compile(
    r"model_not_found|invalid_api_key|insufficient_quota|(invalid|unknown) model|api key not valid"
    r"|credit balance is too low",
    re.IGNORECASE,
)
ABOUT_MAX_TOKENS = re.compile(r"max_(completion_|output_|new_)?tokens|(in|for) the completion|\d+ output tokens")
"""Matches an error that blames the limit on output tokens."""


def classify(status: int, body: str) -> Failure:
    """Return the Failure for an error response. Only ProviderUnavailable is retried."""
    message = f"the provider answered {status}: {head(body.strip(), 2000)}"
    if status in (401, 402, 403, 404) or (status < 500 and _DENIED.search(body)):
        return ProviderDenied(f"{message} (check the key, the model's name and the base_url)", status, body)
    if status != 429 and _CONTEXT_EXCEEDED.search(body):
        return ContextExceeded(message, status, body)
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return ProviderUnavailable(message, status, body)
    return ProviderRejected(message, status, body)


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
