"""What rules would have raised on stored rows."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from throttlewatch.alerts.evaluation.episodes import fold
from throttlewatch.alerts.evaluation.scans import Scan, ScanExecutor, in_order
from throttlewatch.alerts.ranges import Ranges, floor, merge_ranges
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.activity import read_activity
from throttlewatch.analytics.queries.alerting.arrivals import end_of_data, stored_hours
from throttlewatch.analytics.queries.alerting.logins import GRACE_MS
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.analytics.user_sql.guard import QueryRefused
from throttlewatch.state.records import Episode, Labels
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS

ROWS_PER_PASS = 3_000_000


def backtest(
    store: EventStore,
    rules: Sequence[Rule],
    now_ms: int,
    start: int | None = None,
    end: int | None = None,
    origins: Sequence[str] = EVERY_ORIGIN,
) -> list[Episode]:
    """The alerts that were firing at some time from `start` to `end`, oldest first. Health rules are left out.

    One that began before `start` has its real `fired_at`. With no `end` the run stops where the data does, and an alert
    that was firing then is not resolved.
    """
    rows_by_hour = dict(stored_hours(store, origins))
    if not (hours := list(rows_by_hour)):
        return []
    pass_length_ms = min(HOUR_MS * ROWS_PER_PASS // max(rows_by_hour.values()), 400 * DAY_MS)
    if end is None:
        end = end_of_data(store, origins, hours[-1], GRACE_MS)
        end_of_minute = -floor(-end, MINUTE_MS)
        end = now_ms if end <= now_ms < end_of_minute else end_of_minute
    start = hours[0] if start is None else start
    measured = [rule for rule in rules if rule.reads_events]
    settling = 2 * max((rule.reach + rule.resolve_after + MINUTE_MS for rule in measured), default=0)
    since = start - settling
    while True:
        activity = read_activity(store, origins, since - settling, end + 1)
        context = ScanContext(
            store, origins, measured, pass_length_ms=pass_length_ms, rows_per_pass=ROWS_PER_PASS, activity=activity
        )
        episodes, earliest = _run(context, hours, since, start, end)
        if since <= hours[0] or earliest >= since + settling:
            break
        since -= 3 * (start - since)
    for episode in episodes:
        episode.resolved = episode.resolves_at_ms <= end
    active = (episode for episode in episodes if episode.resolves_at_ms > start)
    return sorted(active, key=lambda episode: (episode.fired_at_ms, episode.rule, episode.labels))


def _run(context: ScanContext, hours: list[int], since: int, start: int, end: int) -> tuple[list[Episode], int]:
    """The episodes from `since`, and how far back the breaches go that are still felt at `start`."""
    found: dict[str, list[Episode]] = {}
    context, felt = replace(context, episodes=found), [start]

    def take_in(scan: Scan) -> None:
        rule = scan.rule
        try:
            breaches = scan.breaches()
        except QueryRefused as error:
            raise QueryRefused(f"the rule {rule.name}: {error}") from None
        found[rule.name] = fold(rule, [], breaches)
        felt_from = start - max((other.reach for other in context.rules if rule.name in other.needs), default=0)
        reach: dict[Labels, int] = {}
        for breach in sorted(breaches, key=lambda breach: -breach.start_ms):
            if breach.start_ms <= start and breach.end_ms + rule.resolve_after >= reach.get(breach.labels, felt_from):
                reach[breach.labels] = breach.start_ms
        felt.extend(reach.values())

    def ranges(rule: Rule) -> Ranges:
        if rule.runs_user_sql:
            return [(max(since, hours[0]), end + 1)]
        busy = ((max(hour, since), min(hour + HOUR_MS + rule.reach, end + 1)) for hour in hours)
        return merge_ranges(((first, last) for first, last in busy if first < last), gap=context.pass_length_ms)

    with closing(ScanExecutor()) as executor:
        in_order(context.rules, lambda rule: executor.start(context, rule, ranges(rule)), take_in)
    return [episode for episodes in found.values() for episode in episodes], min(felt)
