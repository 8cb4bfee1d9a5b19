"""How high every key peaked under one policy, and how much of its demand was seen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from throttlewatch.analytics.queries.demand.alerted import PastAlert, alerted_keys_sql, comparable
from throttlewatch.analytics.queries.demand.reports import Hour, PolicyReports
from throttlewatch.analytics.queries.demand.summaries import query_keys

NAMED_KEYS = 200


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
    alert: str = ""
    """The rule of an alert about them."""


def measure(reports: PolicyReports, past_alerts: Iterable[PastAlert] = ()) -> tuple[DemandCoverage, list[KeyPeaks]]:
    """Heaviest first. At or under the floor, each sampled key stands for all that the sample leaves out."""
    hours = reports.hours()
    coverage = _coverage(hours)
    step = 2**coverage.sample_bits
    with_rule, side = "SELECT *, '' AS rule FROM by_key", ""
    if alerted := alerted_keys_sql(reports, past_alerts):
        with_rule = f"SELECT * FROM by_key ANY LEFT JOIN ({alerted}) AS alerted ON {comparable('key')} = alerted_key"
        side = "PARTITION BY rule = ''"
    debt = _deepest_debt(reports.terms.refill_per_minute)
    # Sorting every key would take as long as all the rest, so only those that may be named are taken singly.
    alike = f"""
        SELECT greatest(low, {debt}) AS at_least, greatest(high, at_least) AS at_most, rule,
               multiIf(at_most > {coverage.floor}, 1, modulo(CRC32(key), {step}) = 0, {step}, 0) AS weight,
               count() AS size, sum(size) OVER ({side} ORDER BY at_most DESC RANGE UNBOUNDED PRECEDING)
                   - sum(size) OVER (PARTITION BY rule = '', at_most) < {NAMED_KEYS} AS is_near_top,
               groupArray(key) AS names, groupArray(busiest) AS busiests, groupArray(requests) AS totals,
               groupArray(minutes) AS times
        FROM ({with_rule}) GROUP BY at_least, at_most, rule, weight"""
    ranked = f"""
        SELECT at_least, at_most, rule, weight, if(is_near_top, 1, size) AS members, key, busiest, requests, minutes,
               row_number() OVER ({side} ORDER BY at_most DESC, requests DESC, key, at_least) AS place
        FROM ({alike}) ARRAY JOIN
            if(is_near_top, names, ['']) AS key, if(is_near_top, busiests, [arrayMax(busiests)]) AS busiest,
            if(is_near_top, totals, [arraySum(totals)]) AS requests,
            if(is_near_top, times, [arrayMax(times)]) AS minutes"""
    rows = query_keys(
        reports,
        hours,
        f"""SELECT if(place <= {NAMED_KEYS} AND weight <= 1, key, NULL) AS name, at_least, at_most,
               sum(if(name IS NULL, weight * members, 1)), max(busiest), sum(requests), max(minutes), rule
        FROM ({ranked}) WHERE weight > 0 OR place <= {NAMED_KEYS}
        GROUP BY name, at_least, at_most, rule ORDER BY at_most DESC, min(place), rule""",
    )
    return coverage, [KeyPeaks(*row) for row in rows]


def _coverage(hours: Sequence[Hour]) -> DemandCoverage:
    if not hours:
        return DemandCoverage(0, 0, 0, 0, 0, 0)
    return DemandCoverage(
        requests=sum(hour.requests for hour in hours),
        minutes=sum(hour.minutes for hour in hours),
        span_seconds=max(hour.last_second for hour in hours) - min(hour.first_second for hour in hours) + 60,
        workers=max(hour.workers for hour in hours),
        floor=max(hour.floor for hour in hours),
        sample_bits=max(hour.sample_bits for hour in hours),
    )


def _deepest_debt(refill_per_minute: float) -> str:
    """The burst that a bucket needs for a key's totals, however they were spread over workers and within minutes."""
    if not refill_per_minute:
        return "0"
    charges = "arraySort(charges)"
    steps = f"""arrayFlatten(arrayMap(
        (charge, previous) -> [(previous + 1 - charge.1) * {refill_per_minute},
                               charge.3 - (charge.2 + 1 - charge.1) * {refill_per_minute}],
        {charges}, arrayShiftRight({charges}.2, 1)))"""
    deepest = f"toUInt64(ceil(greatest(0, arrayMax(arrayCumSumNonNegative({steps})) - 1e-6)))"
    return f"if(busiest > {refill_per_minute}, {deepest}, 0)"
