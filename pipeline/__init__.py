"""Moves work and results between the stages. Only this package knows how Redis is laid out."""

from typing import TYPE_CHECKING

from ..configs.lazy_imports import lazy_exports

if TYPE_CHECKING:
    from .redis.feed_client import FeedLost as FeedLost
    from .results.folder import read_episodes as read_episodes
    from .trainers.trl import TrlRollouts as TrlRollouts
    from .training.blocking import Feed as Feed
    from .training.blocking import Mixture as Mixture
    from .training.blocking import Run as Run
    from .training.feed import AsyncFeed as AsyncFeed
    from .training.feed import EntriesGone as EntriesGone
    from .training.groups import Group as Group
    from .training.mixture import AsyncMixture as AsyncMixture
    from .training.mixture import Source as Source
    from .training.run import AsyncRun as AsyncRun

_MODULES = {
    "AsyncFeed": ".training.feed",
    "AsyncMixture": ".training.mixture",
    "AsyncRun": ".training.run",
    "EntriesGone": ".training.feed",
    "Feed": ".training.blocking",
    "FeedLost": ".redis.feed_client",
    "Group": ".training.groups",
    "Mixture": ".training.blocking",
    "Run": ".training.blocking",
    "Source": ".training.mixture",
    "TrlRollouts": ".trainers.trl",
    "read_episodes": ".results.folder",
}
__all__ = sorted(_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
