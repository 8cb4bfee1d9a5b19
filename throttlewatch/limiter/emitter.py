"""Turns what the recorder wrote down into numbered events, and hands them to a sink. No request waits for this."""

import itertools
import logging
import os
import secrets
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime

from throttlewatch.events import ALL_POLICIES, Event, Heartbeat, Rejection, Sink, Snapshot
from throttlewatch.limiter.config import LimiterConfig
from throttlewatch.limiter.demand import DemandMeter
from throttlewatch.limiter.policy import Policy
from throttlewatch.limiter.recorder import Recorder
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.tally import Tally

log = logging.getLogger("throttlewatch.limiter")

REFUND_SECONDS = 5
"""How long the demand on a failures-only policy waits for refunds."""

_REQUESTS, _REJECTED, _WOULD_REJECT = range(3)


class Emitter:
    """A run has one source and one sink, and lasts from the first flush to `close` or a fork."""

    def __init__(
        self,
        config: LimiterConfig,
        recorder: Recorder,
        store: MemoryStore,
        open_sink: Callable[[], Sink],
        *,
        heartbeats: bool,
        source: str | None,
    ) -> None:
        self._service, self._seconds = config.service, config.snapshot_seconds
        self._recorder, self._store, self._open_sink, self._heartbeats = recorder, store, open_sink, heartbeats
        self.lock = threading.Lock()
        self.new_run(source)

    def new_run(self, source: str | None = None) -> None:
        self.source = source or secrets.token_hex(12)
        self.sink: Sink | None = None
        self._seq: Iterator[int] = itertools.count(1)
        self._rows: defaultdict[tuple[int, str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        self._meters: dict[tuple[object, ...], DemandMeter] = {}
        self._awaiting_refunds: list[tuple[Policy, Tally]] = []
        self._vouched_until: int | None = None
        self._lost_rejections = self._lost_snapshots = 0
        self._failing = False

    def flush(self, policies: Collection[Policy], *, final: bool = False) -> None:
        """Send the rejections so far and the intervals that have ended; with `final`, everything, and end the run."""
        with self.lock:
            now, rejections, tallies = self._recorder.take(final)
            source, seq = self.source, self._seq
            for rejection, number in zip(rejections, seq, strict=False):
                rejection.source = source
                rejection.seq = number
            current = int(now // self._seconds) * self._seconds
            for owner, tally in tallies:
                self._count(owner, tally)
            events: list[Event] = [*rejections, *self._snapshots(None if final else current)]
            if self._vouched_until is None and not tallies and not events:
                self._vouched_until = current
            due = self._heartbeats and (final or current != self._vouched_until)
            # Measuring demand can take a while, and a killed process should have sent its rejections by then.
            self._send(events)
            events = self._demand(tallies, policies, now, final)
            if due:
                self._vouched_until = current
                events.append(self._heartbeat(now if final else current, final))
            self._send(events)
            if final:
                sink, self._recorder.dropped = self.sink, 0
                self.new_run()
                if sink is not None:
                    sink.close()

    def _count(self, owner: Policy | Recorder, tally: Tally) -> None:
        rows, start = self._rows, int(tally.start // self._seconds) * self._seconds
        name = owner.name if isinstance(owner, Policy) else ALL_POLICIES
        for endpoint, count in tally.requests.items():
            rows[start, name, endpoint][_REQUESTS] += count
        for (endpoint, enforced), count in tally.refused.items():
            rows[start, name, endpoint][_REJECTED if enforced else _WOULD_REJECT] += count
        if tally.hits and isinstance(owner, Policy):
            for row in rows[start, name, owner.endpoint], rows[start, ALL_POLICIES, owner.endpoint]:
                row[_REQUESTS] += len(tally.hits)
                row[_REJECTED] += tally.refused_hits

    def _snapshots(self, open_interval: int | None) -> Iterator[Snapshot]:
        for row in sorted(row for row in self._rows if row[0] != open_interval):
            start, policy, endpoint = row
            requests, rejected, would_reject = self._rows.pop(row)
            yield Snapshot(
                1, self.source, next(self._seq), datetime.fromtimestamp(start, UTC), self._service, self._seconds,
                policy, endpoint, requests, rejected, would_reject,
            )  # fmt: skip

    def _demand(
        self, tallies: list[tuple[Policy | Recorder, Tally]], policies: Collection[Policy], now: float, final: bool
    ) -> list[Event]:
        entries, self._awaiting_refunds = self._awaiting_refunds, []
        entries += [(owner, tally) for owner, tally in tallies if isinstance(owner, Policy) and not owner.variant]
        for policy, tally in entries:
            if policy.refundable and not final and 0 <= now - tally.start < REFUND_SECONDS + 1:
                self._awaiting_refunds.append((policy, tally))
                continue
            asked: dict[str, int] = tally.asked
            if tally.hits:
                asked = hits = Counter(tally.hits)
                hits.update(tally.asked)
            meter = self._meters.get(policy.terms)
            if meter is None:
                meter = self._meters[policy.terms] = policy.demand_meter(self._service)
            meter.add(int(tally.start), asked)
        in_force = {policy.terms: policy for policy in policies}
        events: list[Event] = []
        for terms, meter in list(self._meters.items()):
            current = in_force.get(terms)
            until = now - (REFUND_SECONDS if current and current.refundable else 0)
            events += meter.collect(until, self.source, self._seq, final=final or not current, label=str)
            if not current:
                del self._meters[terms]
        return events

    def _heartbeat(self, complete_until: float, final: bool) -> Heartbeat:
        dropped_rejections, dropped_snapshots = self.sink.dropped() if self.sink is not None else (0, 0)
        moment = datetime.fromtimestamp(complete_until, UTC)
        return Heartbeat(
            v=1,
            source=self.source,
            seq=next(self._seq),
            ts=moment,
            service=self._service,
            complete_until=moment,
            seconds=self._seconds,
            final=final,
            host=socket.gethostname(),
            pid=os.getpid(),
            store=self._store.name,
            degraded=self._store.was_degraded(),
            dropped_rejections=dropped_rejections + self._lost_rejections + self._recorder.dropped,
            dropped_snapshots=dropped_snapshots + self._lost_snapshots,
        )

    def _send(self, events: list[Event]) -> None:
        if not events:
            return
        try:
            if self.sink is None:
                self.sink = self._open_sink()
            self.sink.send(events)
        except Exception:
            if not self._heartbeats:
                raise  # A simulation's caller is waiting, and must not store part of a result.
            self._lost_rejections += sum(isinstance(event, Rejection) for event in events)
            self._lost_snapshots += sum(isinstance(event, Snapshot) for event in events)
            if not self._failing:
                log.exception("Events cannot be sent. They are counted as dropped.")
            self._failing = True
        else:
            self._failing = False
