"""Writes down decisions on the request path, as cheaply as it can. The emitter turns them into events later."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime

from throttlewatch.events import Rejection, clip
from throttlewatch.limiter import keys
from throttlewatch.limiter.model import NO_REQUEST, Claim, Visit
from throttlewatch.limiter.policy import Policy
from throttlewatch.limiter.tally import CLOSED, DISCARD, Tally

MAX_BACKLOG = 250_000
"""Rejections that may wait for the emitter, which normally takes them five times a second."""

_MOST_OPEN_KEYS = 100_000
_DETAIL_HEADERS = ("x-forwarded-for", "user-agent", "x-request-id")


class Recorder:
    """All methods but `record` and `take` are called with the limiter's lock held."""

    def __init__(
        self,
        service: str,
        lock: threading.Lock,
        clock: Callable[[], float],
        *,
        keeps: bool,
        max_backlog: float,
        on_activity: Callable[[], None],
    ) -> None:
        """`on_activity` is called before the first request after a start, a stop or a fork, and at times later."""
        self._service, self._lock, self._clock = service, lock, clock
        self._keeps, self._max_backlog, self._on_activity = keeps, max_backlog if keeps else 0, on_activity
        self.tally = CLOSED
        """Every request once, as a policy's `tally` has that policy's."""
        self._open: list[tuple[Policy | Recorder, Tally]] = []
        self._rejections: list[Rejection] = []
        self.dropped = 0
        self._millisecond, self._timestamp = -1.0, datetime.min.replace(tzinfo=UTC)

    def open(self, owner: "Policy | Recorder", now: float) -> Tally:
        self._on_activity()
        if self._keeps:
            second = now // 1
            owner.tally = Tally(second, second + 1)
            self._open.append((owner, owner.tally))
        else:
            owner.tally = DISCARD
        return owner.tally

    def record(self, visit: Visit, refusing: Claim | None, status: int) -> None:
        """Count a request's claims, and write a rejection for `refusing` and for each log-only policy that refuses."""
        if self.tally is DISCARD:
            return
        with self._lock:
            now, endpoint, traffic = self._clock(), visit.endpoint, self.tally
            if not traffic.start <= now < traffic.end and (traffic := self.open(self, now)) is DISCARD:
                return
            whole = visit.outer or visit
            if whole is visit:
                traffic.requests[endpoint] += 1
            for claim in visit.claims:
                policy = claim.policy
                tally = policy.tally
                if not tally.start <= now < tally.end:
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
                        self._reject(visit, claim, status, now, (tally, traffic))
                elif not policy.enforced and (claim.wait_us or claim.oversize):
                    rows = (tally,) if whole.would_reject else (tally, traffic)
                    whole.would_reject = True
                    self._reject(visit, claim, policy.status if claim.wait_us else 413, now, rows)

    def _reject(self, visit: Visit, claim: Claim, status: int, now: float, rows: tuple[Tally, ...]) -> None:
        policy, request = claim.policy, visit.request
        row = visit.endpoint, policy.enforced
        for tally in rows:
            tally.refused[row] = tally.refused.get(row, 0) + 1
        event = self.rejection(policy, claim.key, claim.wait_us / 1e6 or None, now)
        if event is None:
            return
        event.endpoint, event.status = visit.endpoint, status
        if request is NO_REQUEST:
            return
        details = [request.forwarded_for, request.user_agent, request.request_id]
        if visit.header is not None:
            details = [visit.header(visit.raw, name) for name in _DETAIL_HEADERS]
        event.forwarded_for, event.user_agent, event.request_id = map(clip, details)
        event.client, event.client_kind = keys.client_of(request, visit.address)
        event.method, event.path, event.ip = clip(request.method, 32), clip(request.path), visit.address.text
        if request.user:
            event.user = clip(request.user.strip())
        if request.target is not None:
            event.target = clip(keys.fold(request.target))

    def rejection(self, policy: Policy, key: str, retry_after: float | None, now: float) -> Rejection | None:
        """Write a rejection of which only the key is known, unless the backlog is full."""
        if len(self._rejections) >= self._max_backlog:
            self.dropped += 1
            return None
        millisecond = now * 1000 // 1
        if millisecond != self._millisecond:
            self._millisecond, self._timestamp = millisecond, datetime.fromtimestamp(millisecond / 1000, UTC)
        if not key.isascii():
            key = clip(key)
        kind = policy.key_kind
        # By position, as keywords take twice as long. The emitter sets `source` and `seq`.
        event = Rejection(
            1, "", 0, self._timestamp, self._service, policy.name, policy.enforced, policy.endpoint, key,
            policy.status, key, retry_after, "", "", "", "client", kind, "", "", "", "", "", policy.algorithm,
            policy.limit,
        )  # fmt: skip
        if policy.spell is not None:
            _name_by_key(event)
        self._rejections.append(event)
        return event

    def take(self, final: bool) -> tuple[float, list[Rejection], list[tuple["Policy | Recorder", Tally]]]:
        """The time, the rejections so far, and the tallies of every other second than this one."""
        with self._lock:
            now = self._clock()
            rejections, self._rejections = self._rejections, []
            opened, self._open, closed = self._open, [], []
            for entry in opened:
                owner, tally = entry
                flooded = len(tally.hits) + len(tally.asked) > _MOST_OPEN_KEYS
                if tally.start <= now < tally.end and not final and not flooded:
                    self._open.append(entry)
                    continue
                closed.append(entry)
                if owner.tally is tally:
                    owner.tally = CLOSED
        return now, rejections, closed

    def forget(self) -> None:
        """Drop what another process, the parent, will send."""
        self._open, self._rejections, self.dropped = [], [], 0


def _name_by_key(event: Rejection) -> None:
    """Where the key is an address, a user or a target, say so."""
    if event.key_kind == "target":
        event.target = event.key
    elif event.key_kind == "user":
        event.user, event.client_kind = event.key, "user"
    elif event.key_kind == "ip":
        event.ip, event.client_kind = event.key.partition("/")[0], "ip"
    elif event.key_kind == "api_key":
        event.client_kind = "api_key"
