"""Turns what the recorder wrote down into numbered events, and hands them to a sink. No request waits for this."""

import itertools
import logging
import os
import secrets
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime

from throttlewatch.events import ALL_POLICIES, Event, Heartbeat, Rejection, Sink, Snapshot
from throttlewatch.limiter.policies.matching import Plan
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.reporting.demand import DemandMeter
from throttlewatch.limiter.reporting.recorder import Owner, Recorder
from throttlewatch.limiter.reporting.tally import Tally
from throttlewatch.limiter.stores.memory import MemoryStore

log = logging.getLogger("throttlewatch.limiter")

REFUND_SECONDS = 5
"""How long the demand on a failures-only policy waits for refunds."""

_REQUESTS, _REJECTED = range(2)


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
        self._awaiting_refunds: list[tuple[Owner, Tally]] = []
        self._vouched_until: int | None = None
        self._lost_rejections = self._lost_snapshots = 0
        self._failing = False

    def flush(self, policies: Collection[Policy], *, serving: bool = True, final: bool = False) -> None:
        """Send the rejections so far and the intervals that have ended; with `final`, everything, and end the run.

        The first heartbeat goes at once if the process is `serving`, and else when an interval ends.
        """
        with self.lock:
            taken = self._recorder.take(final)
            for batch in self._recorder.rejections(taken, self.source, self._seq):
                self._send(batch)
            now, current = taken.now, int(taken.now // self._seconds) * self._seconds
            self._count(taken.tallies)
            events: list[Event] = list(self._snapshots(None if final else current))
            events += self._demand(taken.tallies, policies, now, final)
            if self._vouched_until is None and not serving:
                self._vouched_until = current
            if self._heartbeats and (final or current != self._vouched_until):
                self._vouched_until = current
                events.append(self._heartbeat(now if final else current, final))
            self._send(events)
            if final:
                sink, self._recorder.dropped = self.sink, 0
                self.new_run()
                if sink is not None:
                    sink.close()

    def _count(self, tallies: list[tuple[Owner, Tally]]) -> None:
        rows, seconds = self._rows, self._seconds
        hits: defaultdict[tuple[float, Owner], list[int]] = defaultdict(lambda: [0, 0])
        for owner, tally in tallies:
            interval = tally.start // seconds
            if tally.hits or tally.forgotten_hits:
                counts = hits[interval, owner]
                counts[_REQUESTS] += len(tally.hits) + tally.forgotten_hits
                counts[_REJECTED] += tally.rejected_hits
            if type(owner) is not Plan:
                start, name = int(interval) * seconds, owner.name if isinstance(owner, Policy) else ALL_POLICIES
                for column, by_endpoint in enumerate((tally.requests, tally.rejected, tally.would_reject)):
                    for endpoint, count in by_endpoint.items():
                        rows[start, name, endpoint][column] += count
        for (interval, owner), counts in hits.items():
            for name in (ALL_POLICIES, *[policy.name for policy, _ in _charges(owner)]):
                row = rows[int(interval) * seconds, name, getattr(owner, "endpoint", "")]
                row[_REQUESTS] += counts[_REQUESTS]
                row[_REJECTED] += counts[_REJECTED]

    def _snapshots(self, open_interval: int | None) -> Iterator[Snapshot]:
        for row in sorted(row for row in self._rows if row[0] != open_interval):
            start, policy, endpoint = row
            requests, rejected, would_reject = self._rows.pop(row)
            yield Snapshot(
                1, self.source, next(self._seq), datetime.fromtimestamp(start, UTC), self._service, self._seconds,
                policy, endpoint, requests, rejected, would_reject,
            )  # fmt: skip

    def _demand(
        self, tallies: list[tuple[Owner, Tally]], policies: Collection[Policy], now: float, final: bool
    ) -> list[Event]:
        entries, self._awaiting_refunds = self._awaiting_refunds, []
        # A meter takes one second of all its endpoints much faster than each by itself.
        seconds: defaultdict[tuple[float, Policy, int], list[Tally]] = defaultdict(list)
        for owner, tally in entries + tallies:
            if type(owner) is Policy and owner.refundable and not final and 0 <= now - tally.start < REFUND_SECONDS + 1:
                self._awaiting_refunds.append((owner, tally))
                continue
            for policy, cost in _charges(owner):
                seconds[tally.start, policy, cost].append(tally)
        for (second, policy, cost), together in seconds.items():
            meter = self._meters.get(policy.terms)
            if meter is None:
                meter = self._meters[policy.terms] = policy.demand_meter(self._service)
            if hits := Counter(itertools.chain.from_iterable([tally.hits for tally in together])):
                meter.add(int(second), hits if cost == 1 else {key: n * cost for key, n in hits.items()})
            for tally in together:
                if tally.asked:
                    meter.add(int(second), tally.asked)
        in_force = {policy.terms: policy for policy in policies}
        events: list[Event] = []
        for terms, meter in list(self._meters.items()):
            current = in_force.get(terms)
            until = now - (REFUND_SECONDS if current and current.refundable else 0)
            events += meter.collect(until, self.source, self._seq, final=final or not current)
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

    def _send(self, events: Sequence[Event]) -> None:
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


def _charges(owner: Owner) -> list[tuple[Policy, int]]:
    """The policies, with their costs, whose demand is in a tally. A variant's would not be in its policy's terms."""
    if isinstance(owner, Plan):
        return owner.lane
    return [(owner, 1)] if isinstance(owner, Policy) and not owner.variant else []
