"""Writes down decisions on the request path, as cheaply as it can. The emitter turns them into events later."""

import sys
import threading
import time
from collections.abc import Callable
from math import floor
from typing import NamedTuple

from throttlewatch.events import ALL_POLICIES, BLOCKED, Attempt, Rejection
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.algorithms import SECOND_US, microseconds
from throttlewatch.limiter.holds import Asked, Hold
from throttlewatch.limiter.policies.hits import HitKey
from throttlewatch.limiter.policies.policy import Claim, Shortcut
from throttlewatch.limiter.reporting.attempts import Attempts
from throttlewatch.limiter.reporting.describing import Backlog, describe, describe_attempt, describe_other
from throttlewatch.limiter.reporting.tally import REJECTED, REQUESTS, WOULD_REJECT, Tally

MAX_BACKLOG = 250_000
"""Rejections that may wait for the emitter, which normally takes them five times a second."""

_USUAL_BACKLOG = 20_000
_TURN = 200
_MOST_OPEN_KEYS = 100_000
_MOST_WAITING_SECONDS = 120
_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)


class Taken(NamedTuple):
    now: float
    backlog: Backlog
    tallies: list[Tally]
    attempts: list[Attempt]


class Recorder:
    """`on_activity` is called at each second's first request, and `on_backlog` when the emitter should hurry. Without
    `on_backlog` nobody is in a hurry, and any amount may wait. Without `keeps`, nothing is kept for an emitter.
    """

    def __init__(
        self,
        service: str,
        clock: Callable[[], float],
        *,
        keeps: bool = True,
        on_activity: Callable[[], None] = lambda: None,
        on_backlog: Callable[[], None] | None = None,
    ) -> None:
        self._service, self._clock = service, clock
        self._keeps, self._on_activity, self._on_backlog = keeps, on_activity, on_backlog
        self.tally = Tally(0)
        self.forget()

    def forget(self) -> None:
        """Drop what another process, the parent, will send."""
        self.lock = threading.RLock()
        self.tally.close()
        self._tallies: list[Tally] = []
        self._new_backlog()
        self.dropped = 0
        self.attempts = Attempts()

    def _new_backlog(self) -> None:
        self._backlog: Backlog = []
        self._room = min(_USUAL_BACKLOG, MAX_BACKLOG) if self._keeps else 0
        self._reserve = MAX_BACKLOG - self._room

    def end_second(self) -> None:
        """Have the next request count as its second's first."""
        with self.lock:
            self.tally.close()

    def _present(self) -> tuple[int, Tally]:
        clock, tally = self._clock, self.tally
        now_us = floor(clock() * 1e6 + 0.5)  # `microseconds`, without the call.
        if not tally.start_us <= now_us < tally.end_us:
            tally.close()
            self._on_activity()
            if len(self._tallies) > _MOST_WAITING_SECONDS and self._on_backlog is not None:
                self._tallies[-1].forget_keys()  # The emitter is stuck.
            self.tally = tally = Tally(now_us)
            if self._keeps:
                self._tallies.append(tally)
        return now_us, tally

    def count(self, shortcut: Shortcut, key: str, now_us: int, refused: HitKey | None = None, wait_us: int = 0) -> None:
        """Note a request that a shortcut has admitted, or a `hit` that it has `refused`.

        Most need no lock: with no call between the look at the time and the append, no other thread can run there.
        """
        tally = shortcut.tally
        if tally.start_us <= now_us < tally.end_us and (refused is None or self._room > 0):
            if refused is not None:
                tally.refused[shortcut] += (key,)
                self._room -= 1
                self._backlog += refused, wait_us, now_us
            shortcut.tallied_keys.append(key)
            return
        with self.lock:
            now_us, tally = self._present()
            (keys := tally.keys.setdefault(shortcut, [])).append(key)
            if _HAS_GIL():
                shortcut.tally, shortcut.tallied_keys = tally, keys
            if refused is not None:
                self._add_rejection(refused, wait_us, now_us)
                tally.refused[shortcut].append(key)

    def _add_rejection(self, described: Rejection | HitKey, wait_us: int, now_us: int) -> None:
        self._room = room = self._room - 1
        if room >= 0 or self._make_room():
            self._backlog += described, wait_us, now_us

    def _make_room(self) -> bool:
        """If there is none, the rejection is counted as dropped."""
        if self._on_backlog is None or not self._keeps:
            self._room = _USUAL_BACKLOG if self._keeps else 0
            return self._keeps
        turn = min(_TURN, self._reserve)
        self._room, self._reserve = max(0, turn - 1), self._reserve - turn
        if not turn:
            self.dropped += 1
            return False
        # A thread that only refuses would leave the emitter waiting 5 ms for the interpreter after each system call.
        self._on_backlog()
        time.sleep(0)
        return True

    def record(self, admission: Admission, refusing: Claim | None, status: int) -> Asked:
        """Count a request's claims, and write a rejection for `refusing` and for each log-only policy that refuses.

        A request is refused once, however many of its admissions refuse it.
        """
        with self.lock:
            now_us, tally = self._present()
            if not self._keeps:
                return {}
            endpoint, whole = admission.endpoint, admission.outer or admission
            traffic = tally.counts[ALL_POLICIES, endpoint]
            traffic[REQUESTS] += whole is admission
            if admission.observed_as and status == 200:
                tally.counts[admission.observed_as, endpoint][REQUESTS] += 1
            for claim in admission.claims:
                policy = claim.policy
                counts, asked = tally.counts[policy.name, endpoint], tally.asked[claim.rate.base]
                counts[REQUESTS] += 1
                if not policy.concurrent:
                    asked[claim.key] += claim.cost
                    if claim.rate.is_quota and status == 200:
                        tally.usage[claim.rate, tally.second][0][claim.key] += claim.cost
                        claim.recorded_at_us = now_us
                else:
                    in_flight = claim.rate.limit - claim.remaining + bool(refusing or claim.wait_us)
                    asked[claim.key] = max(asked[claim.key], in_flight, claim.peak)
                if claim is refusing:
                    if not whole.refused:
                        self._reject(admission, claim, status, now_us)  # First, as it alone can be interrupted.
                        counts[REJECTED] += 1
                        traffic[REJECTED] += 1
                        if claim.rate.is_quota and claim.wait_us:
                            tally.usage[claim.rate, tally.second][1][claim.key] += 1
                elif not policy.enforced and (claim.wait_us or claim.oversize):
                    self._reject(admission, claim, policy.status if claim.wait_us else 413, now_us)
                    counts[WOULD_REJECT] += 1
                    traffic[WOULD_REJECT] += not whole.would_reject
                    whole.would_reject = True
            return tally.asked

    def correct(self, claim: Claim, change: int, asked: Asked) -> None:
        """An admitted request has cost this much more, or less. Call it with the lock held.

        `asked` is the demand that a failures-only policy has held back for refunds.
        """
        rate, key, (_, tally) = claim.rate, claim.key, self._present()
        if not claim.policy.refundable:
            tally.asked[rate.base][key] += change
        elif key in asked.get(rate.base, ()):
            asked[rate.base][key] += change
        if rate.is_quota:
            second = tally.second if change > 0 else (claim.recorded_at_us or claim.taken_at_us) // SECOND_US
            tally.usage[rate, second][0][key] += change

    def record_other(self, admission: Admission, policy: str, status: int, wait_us: int) -> None:
        """A request has been refused by a block, or by the application once the middleware had let it through."""
        whole, is_blocked = admission.outer or admission, policy == BLOCKED
        with self.lock:
            now_us, tally = self._present()
            traffic, counts = tally.counts[ALL_POLICIES, admission.endpoint], tally.counts[policy, admission.endpoint]
            traffic[REQUESTS] += is_blocked and whole is admission
            if not whole.refused:
                self._add_rejection(describe_other(self._service, admission, policy, status), wait_us, now_us)
                whole.refused = True
                traffic[REJECTED] += 1
                counts[REQUESTS] += is_blocked
                counts[REJECTED] += 1

    def record_attempts(self, admission: Admission, hold: Hold) -> None:
        if self._keeps:
            with self.lock:
                now_us, _ = self._present()
                for claim, outcome in hold.outcomes.items():
                    outcome.event = describe_attempt(self._service, admission, claim, now_us)
                    self.attempts.add(outcome.event, outcome, hold, admission)

    def record_ended(self, attempts: list[Attempt]) -> None:
        """Attempts whose outcome is known, wherever they were made."""
        if self._keeps and attempts:
            with self.lock:
                self._present()
                self.attempts.ended += attempts

    def _reject(self, admission: Admission, claim: Claim, status: int, now_us: int) -> None:
        self._add_rejection(describe(self._service, admission, claim.rate, claim.key, status), claim.wait_us, now_us)

    def take(self, final: bool) -> Taken:
        """The rejections so far, the attempts that have ended, and the tallies of every other second than this one."""
        with self.lock:
            now, tally = self._clock(), self.tally
            taken = Taken(now, self._backlog, self._tallies, self.attempts.take(now, final))
            self._tallies = []
            self._new_backlog()
            if tally.start_us <= microseconds(now) < tally.end_us and not final and tally.size() <= _MOST_OPEN_KEYS:
                self._tallies.append(taken.tallies.pop())
            else:
                tally.close()
        return taken
