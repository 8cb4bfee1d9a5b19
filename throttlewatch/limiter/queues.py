"""First-in, first-out waiting lines, one for each policy and key, within a process."""

import asyncio
import itertools
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue

from throttlewatch.limiter.algorithms import SECOND_US
from throttlewatch.limiter.policies.policy import Claim

_QueueKey = tuple[str, str]


def _line(claim: Claim) -> _QueueKey:
    return claim.rate.counter, claim.key


class Queues:
    """Lines are in order of arrival, so the oldest request heads all that it stands in, and none can deadlock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.lines: dict[_QueueKey, list[Ticket]] = {}
        self.arrivals = itertools.count()

    def wake(self, claims: Sequence[Claim]) -> None:
        """Tell the head of each claim's line that there may be room."""
        if self.lines:
            with self.lock:
                for claim in claims:
                    if line := self.lines.get(_line(claim)):
                        line[0].wake()


class Ticket:
    """One request's place. Ask the store, with `is_next` as the leave to charge, for as long as `pause` gives a time.

    Waits are on the real clock, whichever clock the limiter has.
    """

    def __init__(self, queues: Queues, claims: Sequence[Claim], poll_seconds: float) -> None:
        self._queues, self._claims, self._poll_seconds = queues, claims, poll_seconds
        self.number = next(queues.arrivals)
        self._arrived = time.monotonic()
        self._joined: list[_QueueKey] = []
        self._behind: list[Claim] = []
        self._woken: SimpleQueue[None] = SimpleQueue()  # An `Event` keeps its lock if a signal handler raises.
        self._sleeper: asyncio.Future[None] | None = None

    def is_next(self) -> bool:
        while not self._woken.empty():
            self._woken.get()
        with self._queues.lock:
            lines = self._queues.lines
            self._behind = [
                claim
                for claim in self._claims
                if claim.policy.enforced and (line := lines.get(_line(claim))) and line[0].number < self.number
            ]
        return not self._behind

    def pause(self) -> float | None:
        """After a refusal: how long to sleep before asking again, or None if the refusal stands."""
        for claim in self._behind:
            claim.wait_us = claim.wait_us or claim.rate.algorithm.period_us // claim.rate.limit or SECOND_US
        blocking = [claim for claim in self._claims if claim.wait_us and claim.policy.enforced]
        waited = time.monotonic() - self._arrived
        time_left = min(claim.policy.config.max_wait for claim in blocking) - waited
        certain_wait = max(0 if claim.policy.concurrent else claim.wait_us / SECOND_US for claim in blocking)
        hopeless = certain_wait > time_left and not any(claim.policy.refundable for claim in blocking)
        if time_left <= 0 or hopeless or any(each.rate.period and each.cost > each.rate.burst for each in blocking):
            return None
        with self._queues.lock:
            lines = self._queues.lines
            new = [claim for claim in blocking if _line(claim) not in self._joined]
            for claim in blocking:
                waiting = len(lines.get(_line(claim), ())) + (_line(claim) not in self._joined)
                claim.peak = max(claim.peak, claim.rate.limit - claim.remaining + waiting)
            if any(len(lines.get(_line(claim), ())) >= claim.policy.queue for claim in new):
                return None
            for claim in new:
                self._joined.append(name := _line(claim))
                lines[name] = sorted([*lines.get(name, ()), self], key=attrgetter("number"))
        if new:
            return 0  # Room may have come between the store's answer and joining, with nobody there to wake.
        if self._behind:
            return time_left
        freed_elsewhere = any(claim.policy.holds for claim in blocking)
        return min(time_left, certain_wait or time_left, self._poll_seconds if freed_elsewhere else time_left)

    async def sleep(self, seconds: float, blocking: bool) -> None:
        if blocking:
            with suppress(Empty):
                self._woken.get(timeout=seconds)
            return
        self._sleeper = asyncio.get_running_loop().create_future()
        if seconds and self._woken.empty():
            await asyncio.wait([self._sleeper], timeout=seconds)

    def wake(self) -> None:
        self._woken.put(None)
        if (sleeper := self._sleeper) is not None:
            with suppress(RuntimeError):  # Its loop has closed.
                sleeper.get_loop().call_soon_threadsafe(sleeper.cancel)

    def leave(self) -> None:
        """A second call finishes one that was interrupted."""
        with self._queues.lock:
            for name in self._joined:
                if line := [ticket for ticket in self._queues.lines.get(name, ()) if ticket is not self]:
                    self._queues.lines[name] = line
                    line[0].wake()
                else:
                    self._queues.lines.pop(name, None)
