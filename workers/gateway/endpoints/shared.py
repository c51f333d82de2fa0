"""The base of endpoints and accounts."""

import math
import time

IDLE_SECONDS = 5
"""After this long with no caller, an endpoint or an account is no longer kept in step."""


class Shared:
    """What callers share, and a worker keeps in step with the fleet while they use it."""

    callers = 0
    used_at = -math.inf

    @property
    def is_in_use(self) -> bool:
        return bool(self.callers) or time.monotonic() - self.used_at < IDLE_SECONDS
