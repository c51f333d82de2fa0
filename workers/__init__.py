"""The session, scorer and sink workers, and the harnesses, runtimes and gateway that they use."""

from typing import TYPE_CHECKING

from ..configs.lazy_imports import lazy_exports

if TYPE_CHECKING:
    from .failures import AgentCrashed as AgentCrashed
    from .failures import BoxError as BoxError
    from .failures import Failure as Failure
    from .failures import NotInstalled as NotInstalled
    from .failures import Unsupported as Unsupported
    from .harnesses.acp import AcpHarness as AcpHarness
    from .harnesses.base import Harness as Harness
    from .harnesses.base import HarnessSession as HarnessSession
    from .harnesses.base import SessionContext as SessionContext
    from .harnesses.transcript import Transcript as Transcript
    from .host.process import LiveProcess as LiveProcess
    from .host.process import Process as Process
    from .local.run import run as run
    from .local.solo import Agent as Agent
    from .local.solo import make_agent as make_agent
    from .rollout.rollout import Rollout as Rollout
    from .rollout.seat import Seat as Seat
    from .runtimes.base import BoxPlan as BoxPlan
    from .runtimes.base import Finished as Finished
    from .runtimes.base import Needs as Needs
    from .runtimes.base import Runtime as Runtime
    from .runtimes.base import Service as Service

_MODULES = {
    "AgentCrashed": ".failures",
    "BoxError": ".failures",
    "Failure": ".failures",
    "NotInstalled": ".failures",
    "Unsupported": ".failures",
    "AcpHarness": ".harnesses.acp",
    "Harness": ".harnesses.base",
    "HarnessSession": ".harnesses.base",
    "SessionContext": ".harnesses.base",
    "Transcript": ".harnesses.transcript",
    "LiveProcess": ".host.process",
    "Process": ".host.process",
    "run": ".local.run",
    "Agent": ".local.solo",
    "make_agent": ".local.solo",
    "Rollout": ".rollout.rollout",
    "Seat": ".rollout.seat",
    "BoxPlan": ".runtimes.base",
    "Finished": ".runtimes.base",
    "Needs": ".runtimes.base",
    "Runtime": ".runtimes.base",
    "Service": ".runtimes.base",
}
__all__ = [*_MODULES, "prime_agent"]  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
