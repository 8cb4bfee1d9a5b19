"""The queries behind limit advice."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.events import BLOCKED

DEFAULT_SPAN = timedelta(days=7)
NAMED_KEYS = 200

_IN_RANGE = "ts >= {start:DateTime64(3, 'UTC')} AND ts < {end:DateTime64(3, 'UTC')}"
# Peaks can be compared while these stay the same. A bucket's burst depends on its rate too.
_MEASURE = "(algorithm, period, key_kind, if(algorithm = 'token_bucket', `limit`, 0))"
_ONE_POLICY = f"""{_IN_RANGE} AND service = {{service:String}} AND policy = {{policy:String}}
    AND {_MEASURE} = ({{algorithm:String}}, {{period:Float64}}, {{key_kind:String}},
                      if({{algorithm:String}} = 'token_bucket', {{limit:UInt64}}, 0))"""
# A period can straddle two stretches of time, so each report counts in its own stretch and in the next.
_PEAK_WINDOW = "arrayJoin([0, 1]) + intDiv(toUInt32(ts), 60 * greatest(1, toUInt32(ceil(period / 60))))"
_PEAK_MONTH = "toYYYYMM(ts, 'UTC')"


@dataclass(frozen=True)
class ReportedPolicy:
    """A policy as its limiter last reported it."""

    service: str
    policy: str
    algorithm: str
    limit: int
    period: float
    burst: int
    key_kind: str
    enforced: bool

    @property
    def is_monthly(self) -> bool:
        return self.period == MONTH_SECONDS


@dataclass(frozen=True)
class DemandCoverage:
    """How much was seen. A key that no report lists peaked at `floor` at most."""

    requests: int
    minutes: int
    span_seconds: int
    workers: int
    floor: int
    sample_bits: int


@dataclass(frozen=True)
class KeyPeaks:
    """`count` keys whose peak, over all workers, lies from `low` to `high`. The heaviest come singly, with a name."""

    name: str | None
    low: int
    high: int
    count: int
    busiest_minute: int
    requests: int
    minutes: int


class TuningQueries:
    """Questions about one range of time: by default, the week up to the latest snapshot or report of demand."""

    def __init__(self, store: EventStore, start: datetime | None = None, end: datetime | None = None) -> None:
        self._store = store
        latest = store.value("SELECT greatest((SELECT max(ts) FROM demand), (SELECT max(ts) FROM snapshots))")
        self.has_data = latest.timestamp() > 0
        end = end or (latest if self.has_data else datetime.now(UTC)) + timedelta(minutes=1)
        self.start, self.end = start or end - DEFAULT_SPAN, end

    def _ask(self, sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        return self._store.query(sql, {"start": self.start, "end": self.end, **parameters})

    def policies(self) -> list[ReportedPolicy]:
        rows = self._ask(f"""
            SELECT service, policy, algorithm, `limit`, period, burst, key_kind, enforced FROM demand WHERE {_IN_RANGE}
            ORDER BY service, policy, ts DESC, seq DESC LIMIT 1 BY service, policy""")
        return [ReportedPolicy(*row) for row in rows]

    def coverage(self, terms: ReportedPolicy) -> DemandCoverage:
        [(requests, minutes, span_seconds, sample_bits)] = self._ask(
            f"""SELECT sum(requests), uniqExact(ts), dateDiff('second', min(ts), max(ts)) + 60, max(sample_bits)
            FROM demand WHERE {_ONE_POLICY}""",
            **vars(terms),
        )
        [(workers, floor)] = self._ask(
            f"""SELECT max(workers), max(floor) FROM (
                SELECT count() AS workers, sum(highest) AS floor FROM (
                    SELECT {_PEAK_MONTH if terms.is_monthly else _PEAK_WINDOW} AS stretch, source,
                           max(cutoff) AS highest
                    FROM demand WHERE {_ONE_POLICY} GROUP BY stretch, source
                ) GROUP BY stretch)""",
            **vars(terms),
        )
        return DemandCoverage(requests, minutes, span_seconds, workers, floor, sample_bits)

    def keys(self, terms: ReportedPolicy, coverage: DemandCoverage) -> list[KeyPeaks]:
        """Heaviest first. At or under the floor, each sampled key stands for all that the sample leaves out."""
        reports = f"demand ARRAY JOIN keys AS key, peaks AS peak, asked AS total WHERE {_ONE_POLICY}"
        step = 2**coverage.sample_bits
        window = _PEAK_MONTH if terms.is_monthly else _PEAK_WINDOW if coverage.workers > 1 else 0
        # A month opens at the same moment for every worker, so their sum is the true peak.
        certain_peak = "summed_peak" if terms.is_monthly else "one_worker_peak"
        rows = self._ask(
            f"""
            WITH peaks_by_key AS (
                SELECT key, max(one_worker) AS one_worker_peak, max(all_workers) AS summed_peak FROM (
                    SELECT key, max(highest) AS one_worker, sum(highest) AS all_workers FROM (
                        SELECT key, source, {window} + 0 AS stretch,
                               max(peak) AS highest
                        FROM {reports} GROUP BY key, source, stretch
                    ) GROUP BY key, stretch
                ) GROUP BY key
            ), totals_by_key AS (
                SELECT key, max(in_minute) AS busiest, sum(in_minute) AS in_all, count() AS minutes,
                       {_least_peak(terms) if coverage.workers > 1 else 0} AS least_peak
                FROM (SELECT key, ts, sum(total) AS in_minute FROM {reports} GROUP BY key, ts) GROUP BY key
            ), ranked AS (
                SELECT *,
                       greatest({certain_peak}, toUInt64(ceil(least_peak - 1e-6))) AS low,
                       greatest(summed_peak, low) AS high,
                       multiIf(high > {coverage.floor}, 1, CRC32(key) % {step} = 0, {step}, 0) AS weight,
                       row_number() OVER (ORDER BY high DESC, in_all DESC, key) AS place
                FROM peaks_by_key JOIN totals_by_key USING key
            )
            SELECT if(place <= {NAMED_KEYS} AND weight <= 1, key, NULL) AS name, low, high,
                   sum(if(name IS NULL, weight, 1)), max(busiest), sum(in_all), max(minutes)
            FROM ranked WHERE weight > 0 OR place <= {NAMED_KEYS} GROUP BY name, low, high ORDER BY min(place)""",
            **vars(terms),
        )
        return [KeyPeaks(*row) for row in rows]

    def refusals(self) -> dict[tuple[str, str], int]:
        """Rejections, log-only ones too, by service and policy."""
        rows = self._ask(
            f"SELECT service, policy, sum(rejected + would_reject) FROM snapshots WHERE {_IN_RANGE} GROUP BY ALL"
        )
        return {(service, policy): count for service, policy, count in rows}

    def separate_counters(self) -> list[tuple[str, int, int]]:
        """For each service, as a rule in its last ten minutes: how many stores it counted in, on how many hosts."""
        return self._ask(f"""
            SELECT service, quantileExactLow(0.5)(stores), quantileExactLow(0.5)(hosts) FROM (
                SELECT service, toStartOfMinute(ts) AS minute, uniqExact(host) AS hosts,
                       uniqExact(store, multiIf(store = 'memory', source, store = 'host', host, '')) AS stores
                FROM heartbeats WHERE {_IN_RANGE} AND NOT final AND store != ''
                GROUP BY service, minute ORDER BY minute DESC LIMIT 10 BY service
            ) GROUP BY service ORDER BY service""")

    def shared_addresses(self, least_users: int) -> list[tuple[str, str, str, int]]:
        """Service, policy, address and users, where a per-address policy refused that many signed-in users."""
        return self._ask(
            f"""SELECT service, policy, key, uniqExact(user) AS users FROM rejections
            WHERE {_IN_RANGE} AND key_kind = 'ip' AND user != ''
            GROUP BY service, policy, key HAVING users >= {{least:UInt32}} ORDER BY users DESC, key LIMIT 20""",
            least=least_users,
        )

    def unlimited_endpoints(self) -> list[tuple[str, str, int, float]]:
        """Service, endpoint, requests and their share of the service's, where no policy matched any request."""
        return self._ask(f"""
            SELECT service, endpoint, total, share FROM (
                SELECT service, endpoint, countIf(policy NOT IN ('*', '{BLOCKED}')) AS limited,
                       sum(requests * multiIf(policy = '*', 1, policy = '{BLOCKED}', -1, 0)) AS total,
                       total / sum(total) OVER (PARTITION BY service) AS share
                FROM snapshots WHERE {_IN_RANGE} AND origin != 'import' GROUP BY service, endpoint
            ) WHERE limited = 0 AND total > 0 ORDER BY total DESC, endpoint LIMIT 20""")


def _least_peak(terms: ReportedPolicy) -> str:
    """What a key's totals by minute say of its peak, however the requests were spread over workers."""
    if terms.algorithm == "token_bucket" and terms.period:
        refill = 60 * terms.limit / terms.period
        # The state is the bucket's debt, the minute that it was last charged, and the deepest debt so far.
        debt = f"greatest(0, greatest(0, state.1 - (next.1 - state.2 - 1) * {refill}) + next.2 - {refill})"
        return f"""arrayFold((state, next) -> ({debt}, next.1, greatest(state.3, {debt})),
            arraySort(groupArray((toUInt32(ts) / 60, toFloat64(in_minute)))), (0., 0., 0.)).3"""
    if terms.algorithm == "sliding_window" and terms.period:
        return f"busiest / {-(-60 // terms.period)}"
    return "0"
