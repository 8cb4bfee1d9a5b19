"""Turns what the recorder wrote down into numbered events, and hands them to a sink. No request waits for this."""

import itertools
import logging
import operator
import os
import secrets
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from throttlewatch.events import GATE_PREFIX, NO_STORE, Attempt, Event, Heartbeat, Rejection, Sink, Snapshot, Usage
from throttlewatch.limiter.policies.policy import Policy, PolicyRate
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.reporting import describing
from throttlewatch.limiter.reporting.demand import DemandMeter
from throttlewatch.limiter.reporting.recorder import Recorder
from throttlewatch.limiter.reporting.tally import Tally, new_counts
from throttlewatch.limiter.reporting.usage import usage_events
from throttlewatch.limiter.reporting.versions import VersionReporter
from throttlewatch.limiter.stores.protocol import Store

log = logging.getLogger("throttlewatch.limiter")

REFUND_SECONDS = 5
"""How long the demand on a failures-only policy waits for refunds."""


class Emitter:
    """A run has one source and one sink, and lasts from the first flush to `close` or a fork."""

    def __init__(
        self,
        config: LimiterConfig,
        recorder: Recorder,
        store: Store,
        open_sink: Callable[[], Sink],
        misconfigurations: Callable[[], list[str]] = list,
        is_gate: Callable[[], bool] = bool,
        *,
        simulated_source: str | None = None,
    ) -> None:
        """A simulation names its source. It sends no heartbeats, and an error of its sink is raised."""
        self._service, self._seconds = config.service, config.snapshot_seconds
        self._recorder, self._store, self._open_sink = recorder, store, open_sink
        self._misconfigurations, self._is_gate = misconfigurations, is_gate
        self._live = simulated_source is None
        self.versions = VersionReporter(config)
        self.lock = threading.Lock()
        self.new_run(simulated_source)

    @property
    def source(self) -> str:
        return GATE_PREFIX + self._source if self._is_gate() else self._source

    def new_run(self, source: str | None = None) -> None:
        self._source = source or secrets.token_hex(12)
        self.sink: Sink | None = None
        self._seq: Iterator[int] = itertools.count(1)
        self._rows: defaultdict[tuple[int, str, str], list[int]] = defaultdict(new_counts)
        self._meters: dict[tuple[object, ...], DemandMeter] = {}
        self._awaiting_refunds: list[tuple[int, PolicyRate, Mapping[str, int]]] = []
        self._vouched_until: int | None = None
        self._lost: Counter[type[Event]] = Counter()
        self._failing = False
        self.versions.new_run()

    def flush(self, policies: Collection[Policy], *, serving: bool = True, final: bool = False) -> None:
        """Send the rejections so far and the intervals that have ended; with `final`, everything, and end the run.

        The first heartbeat goes at once if the process is `serving`, and else when an interval ends.
        """
        with self.lock:
            taken = self._recorder.take(final)
            for batch in describing.numbered(taken.backlog, self._service, self.source, self._seq):
                self._send(batch)
            for attempt in taken.attempts:
                attempt.source, attempt.seq = self.source, next(self._seq)
            self._send(taken.attempts)
            now, current = taken.now, int(taken.now // self._seconds) * self._seconds
            self._count(taken.tallies)
            events: list[Event] = list(self._snapshots(None if final else current))
            events += usage_events(taken.tallies, self._service, self.source, self._seq)
            events += self._demand(taken.tallies, policies, now, final)
            if self._vouched_until is None and not serving:
                self._vouched_until = current
            if self._live or taken.tallies:  # A simulation's clock means nothing before its first request.
                self.versions.begin(min([now, *(tally.second for tally in taken.tallies)]))
            if serving or final or current != self._vouched_until:
                events += self.versions.due(self.source, self._seq, now, final)
            if self._live and (final or current != self._vouched_until):
                self._vouched_until = current
                events.append(self._heartbeat(now if final else current, final, bool(policies), serving))
            self._send(events)
            if final:
                sink = self.sink
                self._recorder.dropped = self._recorder.attempts.dropped = 0
                self.new_run()
                if sink is not None:
                    sink.close()

    def _count(self, tallies: list[Tally]) -> None:
        for tally in tallies:
            tally.count_shortcuts()
            start = tally.second - tally.second % self._seconds
            for (policy, endpoint), counts in tally.counts.items():
                row = self._rows[start, policy, endpoint]
                row[:] = map(operator.add, row, counts)

    def _snapshots(self, open_interval: int | None) -> Iterator[Snapshot]:
        for row in sorted(row for row in self._rows if row[0] != open_interval):
            start, policy, endpoint = row
            if any(counts := self._rows.pop(row)):
                ts, seq = datetime.fromtimestamp(start, UTC), next(self._seq)
                yield Snapshot(1, self.source, seq, ts, self._service, self._seconds, policy, endpoint, *counts)

    def _demand(self, tallies: list[Tally], policies: Collection[Policy], now: float, final: bool) -> list[Event]:
        waiting, self._awaiting_refunds = self._awaiting_refunds, []
        for second, rate, asked in itertools.chain(waiting, *map(_asked, tallies)):
            if rate.variant:  # Its demand would not be in its policy's terms.
                continue
            if rate.policy.refundable and not final and 0 <= now - second < REFUND_SECONDS + 1:
                self._awaiting_refunds.append((second, rate, asked))
                continue
            if (name := (rate.policy.name, *rate.terms.values())) not in self._meters:
                self._meters[name] = DemandMeter(self._service, rate.policy.name, **rate.terms)
            self._meters[name].add(second, asked)
        in_force = {
            (policy.name, *rate.terms.values()): policy
            for policy in (policies if self._meters else ())
            for rate in (policy.rate, policy.contracts, *policy.by_plan.values())
        }
        events: list[Event] = []
        for terms, meter in list(self._meters.items()):
            current = in_force.get(terms)
            until = now - (REFUND_SECONDS if current and current.refundable else 0)
            events += meter.collect(until, self.source, self._seq, final=final or not current)
            if not current:
                del self._meters[terms]
        return events

    def _heartbeat(self, complete_until: float, final: bool, counts: bool, serving: bool) -> Heartbeat:
        dropped_rejections, dropped_snapshots = self.sink.dropped() if self.sink is not None else (0, 0)
        moment, faults = datetime.fromtimestamp(complete_until, UTC), self._store.faults()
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
            store=self._store.name if counts else NO_STORE,
            degraded=bool(faults),
            dropped_rejections=dropped_rejections + self._lost[Rejection] + self._recorder.dropped,
            dropped_snapshots=dropped_snapshots + self._lost[Snapshot] + self._lost[Usage],
            dropped_attempts=self._lost[Attempt] + self._recorder.attempts.dropped,
            misconfigurations=self._misconfigurations(),
            store_faults=faults,
            gate=self._is_gate(),
            quotas_since=self._store.quotas_since_ms() if serving else 0,
        )

    def _send(self, events: Sequence[Event]) -> None:
        if not events:
            return
        try:
            if self.sink is None:
                self.sink = self._open_sink()
            self.sink.send(events)
        except Exception:
            if not self._live:
                raise  # A simulation's caller is waiting, and must not store part of a result.
            self._lost.update(map(type, events))
            if not self._failing:
                log.exception("Events cannot be sent. They are counted as dropped.")
            self._failing = True
        else:
            self._failing = False


def _asked(tally: Tally) -> Iterator[tuple[int, PolicyRate, Mapping[str, int]]]:
    """A second's cost by key, for each rate."""
    # A meter takes one second of all its endpoints much faster than each by itself.
    together: defaultdict[tuple[PolicyRate, int], list[list[str]]] = defaultdict(list)
    for shortcut, keys in tally.keys.items():
        for rate, cost in shortcut.charges:
            together[rate.base, cost].append(keys)
    by_rate: dict[PolicyRate, dict[str, int]] = dict(tally.asked)
    counted: dict[tuple[int, ...], Counter[str]] = {}  # Policies often share their endpoints.
    for (rate, cost), lists in together.items():
        if (asked := counted.get(name := tuple(map(id, lists)))) is None:
            asked = counted[name] = Counter(itertools.chain(*lists) if len(lists) > 1 else lists[0])
        if cost != 1 or rate in by_rate:
            asked = Counter({key: n * cost for key, n in asked.items()})
            asked.update(by_rate.get(rate))
        by_rate[rate] = asked
    return ((tally.second, rate, asked) for rate, asked in by_rate.items())
