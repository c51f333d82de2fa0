"""The ways an attempt can fail. A class's name is the error's `type` in the trace."""

import traceback
from typing import ClassVar, Literal

from ..schemas.job import Remedy
from ..schemas.messages import Error

MAX_MESSAGE_CHARACTERS = 8000


class Failure(Exception):
    """An expected way for an attempt to fail. The trace records its class name and message, with no traceback.

    A harness or runtime raises the subclass that fits, or defines its own. The message should name the cause and the
    remedy. A failed attempt has no reward. Any other exception is recorded too, with its traceback.
    """

    remedy: ClassVar[Remedy] = "none"
    """What happens to the rollout after this failure.

    - "retry": it runs again, up to `retries.max_retries` times.
    - "rerun": it runs again without using a retry, because it was held up by no fault of its own.
    - "none": it ends as an error.
    - "stop": it ends as an error, and the run stops early if its first rollouts all fail with this remedy.
    - "halt": it gets no result, and the run stops at once. The same command goes on with it.
    """

    def __init__(self, message: str, status_code: int | None = None, body: str = "") -> None:
        super().__init__(message)
        self.status_code = status_code
        """The HTTP status, if the failure came from an HTTP response."""
        self.body = body
        """The body of the provider's error response. The gateway forwards it, since the agent may act on it."""


class BoxError(Failure):
    """The box did not start, or died."""

    remedy = "retry"


class BoxDenied(Failure):
    """The provider of remote boxes refused the key, the account has no credit, or its quota stayed used up."""

    remedy = "halt"


class BoxLimitMet(Failure):
    """The box met its own limit on memory, processes or disk, and then the agent died or the tests could not run."""


class ArtifactLost(Failure):
    """An artifact that a separate verifier needs is too large, or cannot be read."""


class SetupError(Failure):
    """A setup command failed, or the session did not open in time."""

    remedy = "retry"


class NotInstalled(Failure):
    """The worker lacks the agent, a plugin, a program or a variable."""

    remedy = "stop"


class AgentCrashed(Failure):
    """The agent exited, or answered with an error, while it had work to do."""


class AgentDidNotStart(Failure):
    """The agent crashed before it was given a task, for example because the path of its script is wrong."""

    remedy = "stop"


class AgentNotAuthenticated(AgentCrashed):
    """The agent demands ACP authentication, or could not sign in by the config's `auth_method`."""

    remedy = "stop"


class ProtocolError(Failure):
    """The agent broke the protocol."""


class LimitExceeded(Failure):
    """The agent's output, its metadata or its conversation with the model exceeded a size limit."""


class WorkerFull(LimitExceeded):
    """A worker's rollouts together recorded more than it may hold, and this one had more than an even share."""

    remedy = "retry"


class ProviderUnavailable(Failure):
    """The model's provider answered 429 or 5xx, could not be reached, timed out or sent a broken answer."""

    remedy = "retry"
    retry_after: float | None = 0
    """The least number of seconds before the call is made again, or None if it must not be."""
    aborted_by: Literal["server", "pause"] | None = None
    """Who ended the call on purpose, as is done for a weight sync."""


class AgentGaveUp(ProviderUnavailable):
    """The agent gave up on a model call that an outage, a limit or a pause held."""

    remedy = "rerun"


class RunStopped(Failure):
    """The run may make no more model calls: its key or credit is gone, its cap is reached, or an outage is too long."""

    remedy = "rerun"


class ProviderDenied(Failure):
    """The provider refused the key, has no quota left for it, or does not know the model or the URL."""

    remedy = "stop"


class ProviderRejected(Failure):
    """The provider refused this request."""


class NoModelCall(Failure):
    """A preset's agent made no call through the gateway, so what it left is not the work of the seat's model."""

    remedy = "stop"


class NoTokenIds(Failure):
    """The seat has `client.type = "train"`, but its model server or its agent's API gives no token ids."""

    remedy = "stop"


class ContextExceeded(ProviderRejected):
    """The conversation no longer fits the model. For an agent this is a spent budget, not an error."""


class ToolServerUnavailable(Failure):
    """An HTTP MCP server could not be reached, or answered 429 or 5xx."""

    remedy = "retry"


class ToolServerDenied(Failure):
    """An MCP server does not start, or its configured URL or key is wrong."""

    remedy = "stop"


class Unsupported(Failure):
    """The task needs a feature that the agent or the box does not support."""

    remedy = "stop"


class FlowError(Failure):
    """The flow, which gives the seats their turns, did not reach a result that can be judged."""


class RewardError(Failure):
    """A reward gave no usable number."""


def as_error(problem: BaseException, stage: Literal["session", "scoring"] | None = None) -> Error:
    """Return the trace's record of an exception. It has a traceback only if the exception is not a Failure."""
    expected = isinstance(problem, Failure)
    return Error(
        type=type(problem).__name__,
        message=str(problem)[:MAX_MESSAGE_CHARACTERS],
        stage=stage,
        status_code=problem.status_code if expected else None,
        traceback=None if expected else "".join(traceback.format_exception(problem))[-MAX_MESSAGE_CHARACTERS:],
    )
