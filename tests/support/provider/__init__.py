"""A model provider on loopback that refuses what the real one refuses. It shares no code with rollstream.

    with StrictProvider("deepseek", lambda conversation: Reply("yes")) as provider:
        ...  # Call provider.base_url with provider.key and provider.model.
        assert provider.refusals == []

`apis/` reads and writes each API with no maker's rules, and `makers/` adds them. No maker's service was called: a rule
comes from the source that its comment names, and one with no source follows the errors that users commonly quote.
"""

from .makers import PROFILES
from .script import Call, Conversation, Cut, ErrorInside, HttpError, Message, Reply, Tool
from .server import StrictProvider
from .state import ApiError
from .usage import Usage

__all__ = [
    "PROFILES",
    "ApiError",
    "Call",
    "Conversation",
    "Cut",
    "ErrorInside",
    "HttpError",
    "Message",
    "Reply",
    "StrictProvider",
    "Tool",
    "Usage",
]
