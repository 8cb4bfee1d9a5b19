"""The SQL that turns one policy's reports, worker by worker and minute by minute, into each key's peak.

A period can straddle two reports, so time is cut into spans that each hold a period, and a *window* is two spans side
by side, known by the second at its `centre`. Within a window, the peaks of workers that ran together are added up.
Those of a worker and its successor are not: across a restart, the totals by minute say what was asked.
"""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.config.durations import MONTH_SECONDS

IN_RANGE = "ts >= {start:DateTime64(3, 'UTC')} AND ts < {end:DateTime64(3, 'UTC')}"
KEY_LENGTH = 80
"""A report clips a longer key."""
HANDOVER_SECONDS = 120
"""How long a worker and its successor may both run, and still be taken for one."""

# Peaks can be compared while these stay the same. A bucket's burst depends on its rate too.
MEASURE = "(algorithm, period, key_kind, if(algorithm = 'token_bucket', `limit`, 0))"
_ONE_POLICY = f"""{IN_RANGE} AND service = {{service:String}} AND policy = {{policy:String}}
    AND plan = {{plan:String}} AND {MEASURE} = ({{algorithm:String}}, {{period:Float64}}, {{key_kind:String}},
                     if({{algorithm:String}} = 'token_bucket', {{limit:UInt64}}, 0))"""
# An idle worker reports no demand, but its heartbeats show that it runs.
_LIVES = """
    SELECT source, intDiv(toInt64(min(earliest)), 60) * 60 AS first_seen,
           intDiv(toInt64(max(latest)), 60) * 60 AS last_seen
    FROM (
        SELECT source, min(ts) AS earliest, max(ts) AS latest FROM demand GROUP BY source
        UNION ALL SELECT source, min(ts), max(ts) FROM heartbeats GROUP BY source
    ) GROUP BY source"""
_HAS_HANDOVER = f"max(started) + {HANDOVER_SECONDS} >= min(stopped)"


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
    plan: str = ""

    @property
    def is_monthly(self) -> bool:
        return self.period == MONTH_SECONDS

    @property
    def measure(self) -> "ReportedPolicy":
        """Without what its peaks do not depend on."""
        return replace(self, limit=self.limit * (self.algorithm == "token_bucket"), burst=0, enforced=True)

    @property
    def allowance(self) -> int:
        """What a key's peak is held against."""
        return self.burst if self.algorithm == "token_bucket" else self.limit

    @property
    def span_seconds(self) -> int:
        """Whole minutes that hold a period."""
        return 31 * 86_400 if self.is_monthly else 60 * max(1, math.ceil(self.period / 60))

    @property
    def refill_per_minute(self) -> float:
        """0 unless it is a token bucket."""
        return 60 * self.limit / self.period if self.algorithm == "token_bucket" and self.period else 0


@dataclass(frozen=True)
class Hour:
    """The windows whose centre is in one hour. `digest` changes with anything that their peaks depend on."""

    start: int
    digest: int
    listed_keys: int
    requests: int
    minutes: int
    first_second: int
    last_second: int
    workers: int
    floor: int
    sample_bits: int


def reported_policies(
    store: EventStore,
    start: datetime,
    end: datetime,
    *,
    past_terms: bool = False,
    where: str = "true",
    plans: bool = False,
) -> list[ReportedPolicy]:
    """Each as last reported in the range. With `past_terms`, once for each way in which it has been measured.

    With `plans`, also once for each plan that it lists, and for callers with a contract.
    """
    rows = store.query(
        f"""SELECT service, policy, untuple(argMax((algorithm, `limit`, period, burst, key_kind, enforced), (ts, seq))),
            plan
        FROM demand WHERE {IN_RANGE} AND {where} AND {"true" if plans else "plan = ''"}
        GROUP BY service, policy, plan{f", {MEASURE}" if past_terms else ""} ORDER BY service, policy, plan""",
        {"start": start, "end": end},
    )
    return [ReportedPolicy(*row) for row in rows]


def has_replayed_demand(store: EventStore, start: datetime, end: datetime) -> bool:
    sql = f"SELECT 1 FROM demand WHERE {IN_RANGE} AND origin != 'live' LIMIT 1"
    return bool(store.query(sql, {"start": start, "end": end}))


@dataclass(frozen=True)
class PolicyReports:
    """One policy's reports in one range of time. Its SQL takes `parameters`."""

    store: EventStore
    terms: ReportedPolicy
    start: datetime
    end: datetime

    @property
    def parameters(self) -> dict[str, Any]:
        return {**vars(self.terms), "start": self.start, "end": self.end}

    def hours(self) -> list[Hour]:
        """In order. It reads no keys."""
        if self.terms.span_seconds == 60:
            workers, floor = _together("1"), _together("highest")
        else:
            running = "greatest(1, countIf(started < centre AND stopped >= centre))"
            workers, floor = f"if({_HAS_HANDOVER}, {running}, count())", "sum(highest)"
        rows = self.store.query(
            f"""SELECT intDiv(centre, 3600) * 3600 AS hour, sum(digest_2), sum(listed_2), sum(requests_2), sum(minutes),
                   min(first_2), max(last_2), max(workers), max(floor), max(bits_2)
            FROM (
                SELECT centre, sum(digest_1) AS digest_2, sum(listed_1) AS listed_2, sum(requests_1) AS requests_2,
                       length(arrayDistinct(groupArrayArray(seconds))) AS minutes, min(first_1) AS first_2,
                       max(last_1) AS last_2, {workers} AS workers, {floor} AS floor, max(bits_1) AS bits_2
                FROM (
                    SELECT centre, source, started, stopped, turn, max(cutoff) AS highest, sum(listed) AS listed_1,
                           sum(cityHash64(source, seq, stored_at, listed, centre, started, stopped)) AS digest_1,
                           sumIf(requests, is_own) AS requests_1, groupArrayIf(second, is_own) AS seconds,
                           min(second) AS first_1, max(second) AS last_1, max(sample_bits) AS bits_1
                    FROM ({self._in_windows()}) GROUP BY centre, source, started, stopped, turn
                ) GROUP BY centre
            ) GROUP BY hour ORDER BY hour""",
            self.parameters,
        )
        return [Hour(*row) for row in rows]

    def peaks_sql(self, centres: list[tuple[int, int]] | None = None, key_test: str = "") -> str:
        """For each `key` and window: the bounds of its peak, and what it asked in the window's later span.

        `latest_high` leaves out the earlier span where that can be done. `centres` are ranges of seconds, and
        `key_test` is a condition on `key`.
        """
        terms, span = self.terms, self.terms.span_seconds
        reports, windows = [f"arrayExists(key -> {key_test}, keys)" if key_test else "true"], key_test or "true"
        if centres:
            reports.append(
                _within("ts", [(max(0, first - span), last + span) for first, last in centres], "toDateTime")
            )
            windows += f" AND {_within('centre', centres, 'toInt64')}"
        if span == 60:
            by_source = "sumIf(total, is_own) AS own_total, max(is_own) AS was_listed"
            by_window = f"""{_together("highest")} AS together, sum(own_total) AS requests, requests AS busiest,
                toUInt64(max(was_listed)) AS minutes,
                if(minutes > 0, [(toUInt32(centre / 60), toUInt32(centre / 60), requests)], []) AS charges"""
        else:
            by_source = "sumMap([toUInt32(second / 60)], [total]) AS totals"
            by_window = f"""if({_HAS_HANDOVER}, one_worker, all_workers) AS together,
                sumMap(totals.1, totals.2) AS by_minute,
                arrayFilter(charge -> charge.1 >= centre / 60,
                            arrayZip(by_minute.1, by_minute.1, by_minute.2)) AS charges,
                arraySum(charges.3) AS requests, arrayMax(charges.3) AS busiest, length(charges) AS minutes"""
        is_window = terms.algorithm in ("sliding_window", "fixed_window") and terms.period
        in_period = f"if(all_workers > together, least(all_workers, {self._most_in_a_period()}), 0)" if is_window else 0
        if terms.is_monthly:  # It opens at the same moment for every worker, so their sum is the true peak.
            certain = "all_workers"
        elif is_window and terms.algorithm == "sliding_window":
            certain = f"greatest(one_worker, {self._share_of_busiest()}, {in_period})"
        else:
            certain = "one_worker"
        return f"""
            SELECT key, centre, toUInt64({certain}) AS low, toUInt64(greatest(low, together, {in_period})) AS high,
                   if(count_of_workers = 1, own_peak, high) AS latest_high, busiest, requests, minutes, charges
            FROM (
                SELECT key, centre, count() AS count_of_workers, max(own_highest) AS own_peak,
                       max(highest) AS one_worker, sum(highest) AS all_workers, {by_window}
                FROM (
                    SELECT key, centre, source, any(first_minute) AS started, any(last_minute) AS stopped,
                           any(its_turn) AS turn, max(peak) AS highest, maxIf(peak, is_own) AS own_highest,
                           {by_source}
                    FROM (
                        SELECT key, peak, total, centre, source, second, is_own,
                               started AS first_minute, stopped AS last_minute, turn AS its_turn
                        FROM ({self._in_windows(" AND ".join(reports))})
                        ARRAY JOIN keys AS key, peaks AS peak, asked AS total WHERE {windows}
                    ) GROUP BY key, centre, source
                ) GROUP BY key, centre
            )"""

    def _in_windows(self, condition: str = "true") -> str:
        """Each report, once for each window that holds it, with the part that its worker plays there.

        `turn` is -1 for a worker that stops in or soon after the window, 1 for one that has just started, and else 0.
        `started` and `stopped` are cut off beyond that reach, so that they stay the same while the worker runs on.
        """
        span = self.terms.span_seconds
        reach = span + HANDOVER_SECONDS
        if self.terms.is_monthly:
            ahead, centre = "[0]", "toInt64(toDateTime(toStartOfMonth(ts, 'UTC'), 'UTC'))"
        else:
            ahead, centre = "[0, 1]", f"(intDiv(second, {span}) + ahead) * {span}"
        is_new, is_ending = f"started >= centre - {reach}", f"stopped < centre + {reach}"
        return f"""
            SELECT *, toInt64(ts) AS second, {centre} AS centre, ahead = 0 AS is_own,
                   greatest(first_seen, centre - {reach + 60}) AS started,
                   least(last_seen, centre + {reach}) AS stopped,
                   multiIf(stopped < centre, -1, started >= centre - {span}, 1, ({is_new}) - ({is_ending})) AS turn
            FROM (
                SELECT * FROM (
                    SELECT source, seq, ts, stored_at, requests, cutoff, sample_bits, keys, peaks, asked,
                           keys.size0 AS listed
                    FROM demand WHERE {_ONE_POLICY} AND {condition}
                ) AS reports ANY LEFT JOIN ({_LIVES}) AS lives USING source
            ) ARRAY JOIN {ahead} AS ahead"""

    def _share_of_busiest(self) -> str:
        """The least that some period within the busiest minute must have held."""
        return f"toUInt64(ceil(busiest / {math.ceil(60 / self.terms.period)}))"

    def _most_in_a_period(self) -> str:
        """By the totals of all workers in the whole minutes that fit into a period."""
        if self.terms.span_seconds == 60:
            return self._share_of_busiest()
        enters = "arrayMap((minute, total) -> (toInt64(minute), toInt64(total)), by_minute.1, by_minute.2)"
        leaves = f"arrayMap(step -> (step.1 + {int(self.terms.period // 60)}, -step.2), {enters})"
        return f"toUInt64(arrayMax(arrayCumSum(arraySort(arrayConcat({enters}, {leaves})).2)))"


def _together(value: str) -> str:
    """The sum over the workers before a handover or over those after it, whichever is more."""
    return f"greatest(sumIf({value}, turn <= 0), sumIf({value}, turn >= 0))"


def _within(column: str, ranges: list[tuple[int, int]], cast: str) -> str:
    return f"({' OR '.join(f'({column} >= {cast}({first}) AND {column} < {cast}({last}))' for first, last in ranges)})"
