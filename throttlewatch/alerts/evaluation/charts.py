"""What a rule measured around one of its alerts."""

from typing import Literal

from throttlewatch.alerts.evaluation.breaches import Scanner, floor
from throttlewatch.alerts.evaluation.takeover import address_of, failed_accounts
from throttlewatch.alerts.records import Alert, Chart
from throttlewatch.alerts.rules.kinds import CountRule, DataRule, RatioRule, SqlRule, SurgeRule, TakeoverRule
from throttlewatch.analytics.queries.alerting.measures import minute_shares, sql_values
from throttlewatch.times import HOUR_MS, MINUTE_MS, SECOND_MS, to_milliseconds, to_time

POINTS = 360
SQL_POINTS = 40  # Each is a query.


def chart(scanner: Scanner, rule: DataRule, alert: Alert, now_ms: int) -> Chart:
    fired_at = to_milliseconds(alert.fired_at)
    margin = min(max(rule.window, 15 * MINUTE_MS), 6 * HOUR_MS)
    start = floor(fired_at - margin - (rule.window if isinstance(rule, RatioRule) else 0), MINUTE_MS)
    end = to_milliseconds(alert.resolved_at) + 10 * MINUTE_MS if alert.resolved_at else now_ms
    end = max(min(end, now_ms), fired_at) + 1
    values: list[float | None]
    thresholds: list[float | None] = []
    if isinstance(rule, RatioRule):
        times = range(start, floor(end, MINUTE_MS), MINUTE_MS)
        found = minute_shares(scanner.store, scanner.selection(rule, alert.labels), start, times.stop)
        shares = dict(found[0][1]) if found else {}
        values = [shares.get(time) for time in times]
    elif isinstance(rule, CountRule):
        times = _steps(start, end, SECOND_MS, POINTS)
        count = scanner.count(rule, scanner.selection(rule, alert.labels), start, end)
        values = list(count.peaks(scanner.store, start, end, times.step))
    elif isinstance(rule, SurgeRule):
        times = range(start, end, rule.every)
        group = tuple(alert.labels[name] for name in rule.group_by)
        values, thresholds = scanner.surge(rule, times).chart(group, times)
    elif isinstance(rule, TakeoverRule):
        times = _steps(start, end, SECOND_MS, POINTS)
        count = failed_accounts(rule, scanner.origins, [address_of(tuple(alert.labels.items()))])
        values = list(count.peaks(scanner.store, start, end, times.step))
    else:
        step = _steps(start, end, rule.every, SQL_POINTS).step
        times = range(fired_at - floor(fired_at - start, step), end, step)
        answers = (sql_values(scanner.store, rule.sql, scanner.origins, time - rule.window, time) for time in times)
        values = [next((value for labels, value in rows if labels == alert.labels), None) for rows in answers]
    unit: Literal["ratio", "count"] = "ratio" if isinstance(rule, RatioRule) else "count"
    return Chart([to_time(time) for time in times], values, alert.threshold, unit, _title(rule), thresholds)


def _steps(start: int, end: int, unit: int, most: int) -> range:
    return range(start, end, unit * (1 + (end - start) // (unit * most)))


def _title(rule: DataRule) -> str:
    if isinstance(rule, RatioRule):
        return f"Share {rule.measure}, by the minute"
    return "The query's value" if isinstance(rule, SqlRule) else rule.measure.capitalize()
