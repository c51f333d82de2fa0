"""Moves work and results between the stages. Only this package knows how Redis is laid out."""

from typing import TYPE_CHECKING

from ..configs.lazy_imports import lazy_exports

if TYPE_CHECKING:
    from .redis.feed_client import FeedLost as FeedLost
    from .results.folder import read_episodes as read_episodes
    from .training.blocking import Feed as Feed
    from .training.blocking import Run as Run
    from .training.feed import AsyncFeed as AsyncFeed
    from .training.feed import EntriesGone as EntriesGone
    from .training.groups import Group as Group
    from .training.run import AsyncRun as AsyncRun
    from .training.trl import TrlRollouts as TrlRollouts

_MODULES = {
    "AsyncFeed": ".training.feed",
    "AsyncRun": ".training.run",
    "EntriesGone": ".training.feed",
    "Feed": ".training.blocking",
    "FeedLost": ".redis.feed_client",
    "Group": ".training.groups",
    "Run": ".training.blocking",
    "TrlRollouts": ".training.trl",
    "read_episodes": ".results.folder",
}
__all__ = sorted(_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
