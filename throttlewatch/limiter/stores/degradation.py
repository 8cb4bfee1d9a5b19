"""Why limits are weaker than the policy file asks, for the log and for heartbeats."""

import logging
from time import monotonic

log = logging.getLogger("throttlewatch.limiter")

LOSS_SECONDS = 60
"""How long lost counters are reported, which is long enough for `limiter-degraded` to fire."""


class Degradation:
    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def report(self, message: str, detail: object, seconds: float = 0.5) -> None:
        """A `message`, which has a `%s` for the detail, is logged once for as long as it keeps being reported."""
        is_new = message not in self._until
        self._until[message] = monotonic() + seconds
        if is_new:
            log.error(message, detail)

    def take(self) -> bool:
        """Whether anything lasts, or has been reported since the last call."""
        reported, now = self._until.copy(), monotonic()
        self._until = {message: until for message, until in reported.items() if until > now}
        return bool(reported)
