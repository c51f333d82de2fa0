"""How work and results move. Only this package knows Redis."""

from typing import TYPE_CHECKING

from ..configs.exports import lazy_exports

if TYPE_CHECKING:
    from .assembly import Group as Group
    from .blocking import Feed as Feed
    from .blocking import Run as Run
    from .feed import AsyncFeed as AsyncFeed
    from .feed import EntriesGone as EntriesGone
    from .feed import FeedLost as FeedLost
    from .folder import read_episodes as read_episodes
    from .open_run import AsyncRun as AsyncRun
    from .trl import TrlRollouts as TrlRollouts

_MODULES = {
    "AsyncFeed": ".feed",
    "AsyncRun": ".open_run",
    "EntriesGone": ".feed",
    "Feed": ".blocking",
    "FeedLost": ".feed",
    "Group": ".assembly",
    "Run": ".blocking",
    "TrlRollouts": ".trl",
    "read_episodes": ".folder",
}
__all__ = sorted(_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
