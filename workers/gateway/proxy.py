"""Finds the worker's HTTP proxy for a URL, and keeps the proxy's password out of error messages."""

import re
import urllib.request
from functools import cache
from urllib.parse import urlsplit

from ..redaction import REDACTED


@cache
def proxy_for(base_url: str) -> str | None:
    # Cached here, because aiohttp's `trust_env` would look the proxy up in a thread for every request.
    url = urlsplit(base_url)
    if url.hostname in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(url.netloc):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    # Users often leave the scheme out, because curl assumes http.
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def describe_error(error: Exception) -> str:
    """Return a connection error's type and text. aiohttp may quote the proxy's URL, so its credentials are removed."""
    return re.sub(r"(?<=://).*@", f"{REDACTED}@", f"{type(error).__name__}: {error}")
