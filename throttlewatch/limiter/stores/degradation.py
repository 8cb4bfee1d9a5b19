"""Why limits are weaker than the policy file asks, for the log and for heartbeats."""

import logging
from time import monotonic
from typing import NamedTuple

from throttlewatch.events import clip

log = logging.getLogger("throttlewatch.limiter")

LOSS_SECONDS = 60
"""How long lost counters are reported, which is long enough for `limiter-degraded` to fire."""


class StoreFault(NamedTuple):
    cause: str
    """It has `{}` for a detail."""
    next_step: str
    seconds: float = 0.5
    """How long one report of it lasts."""


class Degradation:
    def __init__(self) -> None:
        self._reported: dict[StoreFault, tuple[object, float]] = {}

    def report(self, fault: StoreFault, detail: object) -> None:
        """It is logged once, for as long as it keeps being reported."""
        is_new = fault not in self._reported
        self._reported[fault] = str(detail), monotonic() + fault.seconds
        if is_new:
            log.warning("%s.", _text(fault, detail))

    def take(self) -> list[str]:
        """What lasts, or has been reported since the last call. Each is a cause, then `Next step:` and its fix."""
        reported, now = self._reported.copy(), monotonic()
        for fault, entry in reported.items():
            if entry[1] <= now and self._reported.get(fault) is entry:
                self._reported.pop(fault, None)
        return [_text(fault, detail) for fault, (detail, _) in reported.items()]


def _text(fault: StoreFault, detail: object) -> str:
    return f"{fault.cause.format(clip(str(detail), 400))}. Next step: {fault.next_step}"
