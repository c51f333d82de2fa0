"""Connects to S3, or to a server with its API, and says what its errors mean."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from datetime import timedelta

from obstore import exceptions
from obstore.store import S3Store

from ...configs.errors import UsageError
from .base import Changed

REQUEST_SECONDS = 30
_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_REMEDIES = {
    "NoSuchBucket": "there is no such bucket; create it, or check its name and AWS_ENDPOINT_URL",
    "InvalidAccessKeyId": f"the store does not know the key; {_KEYS}",
    "SignatureDoesNotMatch": f"the secret key is wrong; {_KEYS}",
    "ExpiredToken": "the session's token has expired; renew AWS_SESSION_TOKEN, and start the command again",
    "AccessDenied": "access is denied; the key must be allowed to list and get objects, and to put and delete results",
    "AuthorizationHeaderMalformed": "the bucket is in another region; set AWS_REGION",
    "NotImplemented": "the store lacks conditional writes, which keep one writer from overwriting another's results",
}


class StoreRefused(UsageError):
    """The store answered, and will answer the same until a user mends the cause."""


def connect(bucket: str, seconds: int = REQUEST_SECONDS) -> S3Store:
    """Return a client whose requests may each take that long. It is set up by the AWS_* variables."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    if variables.get("AWS_PROFILE") and not variables.get("AWS_ACCESS_KEY_ID"):
        raise UsageError("AWS_PROFILE is not read; run: eval $(aws configure export-credentials --format env)")
    return _client(bucket, seconds, tuple(variables.items()))


@functools.lru_cache(maxsize=16)
def _client(bucket: str, seconds: int, variables: tuple[tuple[str, str], ...]) -> S3Store:
    is_plain = any(name.startswith("AWS_ENDPOINT") and value.startswith("http://") for name, value in variables)
    with explaining(f"s3://{bucket}"):
        return S3Store(
            bucket,
            client_options={"timeout": timedelta(seconds=seconds), "allow_http": is_plain},
            # A sink tries again by itself and says so, and a command should not keep its user waiting.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=REQUEST_SECONDS)},
        )


@contextlib.contextmanager
def explaining(url: str) -> Iterator[None]:
    """Turn the library's errors into ours. They keep no part of the store's answer, which may quote a credential."""
    try:
        yield
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise Changed(f"another rollstream has just written {url}") from None
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = str(error).partition("\n\nDebug source")[0]
        code = (found := re.search(r"<Code>(\w+)</Code>", text)) and found[1]
        if isinstance(error, FileNotFoundError) and code != "NoSuchBucket":
            raise FileNotFoundError(f"there is no {url}") from None
        if isinstance(error, exceptions.PermissionDeniedError) and code not in _REMEDIES:
            code = "AccessDenied"
        if code in _REMEDIES:
            raise StoreRefused(f"{url}: {_REMEDIES[code]}") from None
        if "incorrectly configured region" in text:
            raise StoreRefused(f"{url}: {_REMEDIES['AuthorizationHeaderMalformed']}") from None
        cause = f"{text.partition('<')[0].strip()[:300]} {code or ''}".strip()
        raise OSError(f"{url} failed ({cause}); check the store, AWS_ENDPOINT_URL and the key") from None
