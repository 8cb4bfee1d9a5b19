"""Writes down decisions on the request path, as cheaply as it can. The emitter turns them into events later."""

import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice, repeat
from typing import Any, NamedTuple

from throttlewatch.events import Rejection, clip
from throttlewatch.limiter.model import NO_REQUEST, Claim, Visit
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.matching import Plan
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.limiter.reporting.tally import CLOSED, DISCARD, Tally

MAX_BACKLOG = 250_000
"""Rejections that may wait for the emitter, which normally takes them five times a second."""

_USUAL_BACKLOG = 20_000
_TURN = 200
_MOST_OPEN_KEYS = 100_000
_MOST_WAITING_TALLIES = 2000
_BATCH = 3000


class Taken(NamedTuple):
    now: float
    rejections: list[Rejection]
    """Without `source` and `seq`."""
    refused_hits: list[tuple[Policy, list[Any]]]
    tallies: list[tuple["Owner", Tally]]


class Recorder:
    """`open`, `stamp` and `make_room` are called with the limiter's lock held."""

    def __init__(
        self,
        service: str,
        lock: threading.Lock,
        clock: Callable[[], float],
        *,
        keeps: bool,
        simulated: bool,
        on_activity: Callable[[], None],
        on_backlog: Callable[[], None],
    ) -> None:
        """`on_activity` is called before the first request after a start, a stop or a fork, and at times later."""
        self._service, self._lock, self._clock = service, lock, clock
        self._keeps, self._simulated, self._on_activity = keeps, simulated, on_activity
        self._on_backlog = on_backlog
        self.tally = CLOSED
        """Every request once, as a policy's `tally` has that policy's."""
        self._open: list[tuple[Owner, Tally]] = []
        self._rejections: list[Rejection] = []
        self.room = self._reserve = 0
        """How many more rejections may be written before `make_room`."""
        self.dropped = 0
        self._renew_room()
        self.stamp(0.0)

    def _renew_room(self) -> None:
        if self._simulated:
            self.room = 2**29
        elif self._keeps:
            self.room = min(_USUAL_BACKLOG, MAX_BACKLOG)
            self._reserve = MAX_BACKLOG - self.room

    def make_room(self) -> bool:
        """For a rejection that took `room` below 0. If there is none, it is counted as dropped."""
        turn = min(_TURN, self._reserve)
        self.room, self._reserve = max(0, turn - 1), self._reserve - turn
        if not turn:
            self.dropped += 1
            return False
        # A thread that only refuses would leave the emitter waiting 5 ms for the interpreter after each system call.
        self._on_backlog()
        time.sleep(0)
        return True

    def open(self, owner: "Owner", now: float) -> Tally:
        self._on_activity()
        if not self._keeps:
            owner.tally = DISCARD
            return DISCARD
        if len(self._open) > _MOST_WAITING_TALLIES and not self._simulated:
            owner.tally.forget_keys()  # The emitter is stuck.
        second = now // 1
        owner.tally = tally = Tally(second, second + 1, type(owner) is Plan)
        self._open.append((owner, tally))
        return tally

    def stamp(self, now: float) -> None:
        """Set `timestamp`, which serves every rejection from `stamp_start` until `stamp_end`."""
        second = now // 1
        millisecond = min(999, (now - second + 5e-7) * 1000 // 1)
        self.stamp_start, self.stamp_end = second + millisecond / 1000, second + (millisecond + 1) / 1000
        self.timestamp = datetime.fromtimestamp(self.stamp_start, UTC)

    def record(self, visit: Visit, refusing: Claim | None, status: int) -> None:
        """Count a request's claims, and write a rejection for `refusing` and for each log-only policy that refuses."""
        if self.tally is DISCARD:
            return
        self._lock.acquire()
        try:
            now, endpoint, traffic = self._clock(), visit.endpoint, self.tally
            if (now >= traffic.end or now < traffic.start) and (traffic := self.open(self, now)) is DISCARD:
                return
            whole = visit.outer or visit
            if whole is visit:
                traffic.requests[endpoint] += 1
            for claim in visit.claims:
                policy = claim.policy
                tally = policy.tally
                if now >= tally.end or now < tally.start:
                    tally = self.open(policy, now)
                tally.requests[endpoint] += 1
                if not policy.concurrent:
                    tally.asked[claim.key] += claim.cost
                else:
                    in_flight = policy.limit - claim.remaining + bool(refusing or claim.wait_us)
                    tally.asked[claim.key] = max(tally.asked[claim.key], in_flight, claim.peak)
                if claim is refusing:
                    if not whole.refused:
                        whole.refused = True
                        tally.rejected[endpoint] += 1
                        traffic.rejected[endpoint] += 1
                        self._reject(visit, claim, status, now)
                elif not policy.enforced and (claim.wait_us or claim.oversize):
                    tally.would_reject[endpoint] += 1
                    traffic.would_reject[endpoint] += not whole.would_reject
                    whole.would_reject = True
                    self._reject(visit, claim, policy.status if claim.wait_us else 413, now)
        finally:
            self._lock.release()

    def _reject(self, visit: Visit, claim: Claim, status: int, now: float) -> None:
        self.room -= 1
        if self.room < 0 and not self.make_room():
            return
        if now >= self.stamp_end or now < self.stamp_start:
            self.stamp(now)
        policy, request, address = claim.policy, visit.request, visit.address
        key = claim.key if claim.key.isascii() else clip(claim.key)
        if request is NO_REQUEST:
            client, client_kind = key, _kind_of_key(policy)
            ip, user = key.partition("/")[0] if client_kind == "ip" else "", key if client_kind == "user" else ""
        else:
            client, client_kind = keys.client_of(request, address)
            ip, user = address.text, clip(request.user.strip()) if request.user else ""
        if (header := visit.header) is None:
            forwarded_for, agent, request_id = request.forwarded_for, request.user_agent, request.request_id
        else:
            forwarded_for, agent = header(visit.raw, "x-forwarded-for"), header(visit.raw, "user-agent")
            request_id = header(visit.raw, "x-request-id")
        target = key if policy.key_kind == "target" else clip(keys.fold(request.target)) if request.target else ""
        # By position, as keywords take twice as long.
        self._rejections.append(Rejection(
            1, "", 0, self.timestamp, self._service, policy.name, policy.enforced, visit.endpoint, client, status, key,
            claim.wait_us / 1e6 or None, clip(request.method, 32), clip(request.path), ip, client_kind,
            policy.key_kind, user, target, forwarded_for and clip(forwarded_for), agent and clip(agent),
            request_id and clip(request_id), policy.algorithm, policy.limit,
        ))  # fmt: skip

    def take(self, final: bool) -> Taken:
        """The rejections so far, and the tallies of every other second than this one."""
        with self._lock:
            taken = Taken(self._clock(), self._rejections, [], [])
            opened, self._open, self._rejections = self._open, [], []
            self._renew_room()
            for entry in opened:
                owner, tally = entry
                if tally.refused_hits and isinstance(owner, Policy):
                    taken.refused_hits.append((owner, tally.take_refused_hits()))
                is_current = tally.start <= taken.now < tally.end
                if is_current and not final and len(tally.hits) + len(tally.asked) <= _MOST_OPEN_KEYS:
                    self._open.append(entry)
                    continue
                taken.tallies.append(entry)
                if owner.tally is tally:
                    owner.tally = CLOSED
        return taken

    def rejections(self, taken: Taken, source: str, seq: Iterator[int]) -> Iterator[list[Rejection]]:
        """Numbered, in batches small enough to be built, encoded and freed within the processor's cache."""
        for start in range(0, len(taken.rejections), _BATCH):
            batch = taken.rejections[start : start + _BATCH]
            for rejection, number in zip(batch, seq, strict=False):
                rejection.source = source
                rejection.seq = number
            yield batch
        for policy, written in taken.refused_hits:
            kind, nothing = _kind_of_key(policy), repeat("")
            for start in range(0, len(written), 3 * _BATCH):
                names, waits, times = (written[start + column : start + 3 * _BATCH : 3] for column in range(3))
                if not "".join(names).isascii():
                    names = list(map(clip, names))
                numbers = list(islice(seq, len(names)))
                columns = (
                    repeat(1), repeat(source), numbers, times, repeat(self._service), repeat(policy.name),
                    repeat(True), repeat(policy.endpoint), names, repeat(policy.status), names, waits, nothing, nothing,
                    [name.partition("/")[0] for name in names] if kind == "ip" else nothing, repeat(kind),
                    repeat(policy.key_kind), names if kind == "user" else nothing,
                    names if policy.key_kind == "target" else nothing, nothing, nothing, nothing,
                    repeat(policy.algorithm), repeat(policy.limit),
                )  # fmt: skip
                yield list(map(Rejection, *columns))

    def forget(self) -> None:
        """Drop what another process, the parent, will send."""
        self._open, self._rejections, self.dropped = [], [], 0
        self._renew_room()


Owner = Policy | Plan | Recorder
"""What has a `tally`."""


def _kind_of_key(policy: Policy) -> str:
    """What `client` is when nothing but the key is known."""
    return policy.key_kind if policy.key_kind in ("ip", "user", "api_key") else "client"
