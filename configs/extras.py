"""Names the install command of an optional library that is missing."""

import importlib.util

from .errors import UsageError


def require_extra(module: str, extra: str, what: str) -> None:
    """Raise UsageError unless `module`, which the extra installs, can be imported. It is not imported here."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{what} needs the extra `{extra}`; in rollstream's folder, run: pip install '.[{extra}]'")
