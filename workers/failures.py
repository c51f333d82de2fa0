"""The ways an attempt can fail. A class's name is the error's `type` in the trace."""

import traceback
from typing import ClassVar, Literal

from ..schemas.job import Remedy
from ..schemas.messages import Error

MAX_MESSAGE_CHARACTERS = 8000


class Failure(Exception):
    remedy: ClassVar[Remedy] = "none"

    def __init__(self, message: str, status_code: int | None = None, body: str = "") -> None:
        super().__init__(message)
        self.status_code = status_code
        self.body = body
        """The provider's own answer, which the agent may know how to act on."""


class BoxError(Failure):
    """The box did not start, or died."""

    remedy = "retry"


class SetupError(Failure):
    """A setup command failed, or the session did not open in time."""

    remedy = "retry"


class NotInstalled(Failure):
    """The worker lacks the agent, a plugin, a program or a variable."""

    remedy = "stop"


class AgentCrashed(Failure):
    """The agent exited, or answered with an error, while it had work to do."""


class AgentDidNotStart(Failure):
    """It crashed before it was given a task, as when its script's path is wrong."""

    remedy = "stop"


class ProtocolError(Failure):
    """The agent broke the protocol."""


class LimitExceeded(Failure):
    """The agent sent more than we record."""


class ProviderUnavailable(Failure):
    """A 429, a 5xx, a network error or silence."""

    remedy = "retry"


class ProviderDenied(Failure):
    """A bad key or an unknown model."""

    remedy = "stop"


class ProviderRejected(Failure):
    """The provider refused this request."""


class NoTokenIds(Failure):
    """The seat is to be trained, and its server or its agent's API gives no token ids."""

    remedy = "stop"


class ContextExceeded(ProviderRejected):
    """The conversation no longer fits the model. For an agent this is a spent budget, not an error."""


class ToolServerUnavailable(Failure):
    """An HTTP MCP server could not be reached, or answered 429 or 5xx."""

    remedy = "retry"


class ToolServerDenied(Failure):
    """An MCP server does not start, or has another address or key."""

    remedy = "stop"


class Unsupported(Failure):
    """The agent or the box cannot take this task."""

    remedy = "stop"


class FlowError(Failure):
    """The flow between the seats did not come to an end that can be judged."""


class RewardError(Failure):
    """A reward gave no usable number."""


def as_error(problem: BaseException, stage: Literal["session", "scoring"] | None = None) -> Error:
    """An exception's record. Only an unforeseen one needs its traceback."""
    foreseen = isinstance(problem, Failure)
    return Error(
        type=type(problem).__name__,
        message=str(problem)[:MAX_MESSAGE_CHARACTERS],
        stage=stage,
        status_code=problem.status_code if foreseen else None,
        traceback=None if foreseen else "".join(traceback.format_exception(problem))[-MAX_MESSAGE_CHARACTERS:],
    )
