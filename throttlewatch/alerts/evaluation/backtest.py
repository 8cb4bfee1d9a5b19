"""What rules would have raised on stored rows."""

from collections.abc import Sequence
from dataclasses import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation.breaches import Scanner, floor
from throttlewatch.alerts.evaluation.episodes import Breach, fold, merge_ranges
from throttlewatch.alerts.rules.kinds import GRACE_MS, DataRule, HealthRule, Rule, SqlRule
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.arrivals import end_of_data, stored_hours
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.analytics.user_sql.guard import QueryRefused
from throttlewatch.state.records import Episode, Labels
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS

MAX_SQL_RUNS = 50_000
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
    measured = [rule for rule in rules if not isinstance(rule, HealthRule)]
    settling = 2 * max((rule.reach + rule.resolve_after + MINUTE_MS for rule in measured), default=0)
    since = start - settling
    while True:
        episodes, earliest = _run(
            Scanner(store, origins, rules, {}, pass_length_ms), measured, hours, since, start, end
        )
        if since <= hours[0] or earliest >= since + settling:
            break
        since -= 3 * (start - since)
    for episode in episodes:
        episode.resolved = episode.resolves_at_ms <= end
    active = (episode for episode in episodes if episode.resolves_at_ms > start)
    return sorted(active, key=lambda episode: (episode.fired_at_ms, episode.rule, episode.labels))


def _run(
    scanner: Scanner, rules: Sequence[DataRule], hours: list[int], since: int, start: int, end: int
) -> tuple[list[Episode], int]:
    """The episodes from `since`, and how far back the breaches go that are still felt at `start`."""
    found: dict[str, list[Episode]] = {}
    scanner = replace(scanner, episodes=found)
    earliest = start
    for rule in rules:
        breaches = _breaches(scanner, rule, hours, since, end)
        found[rule.name] = fold(rule, [], breaches)
        covered = [other.reach for other in rules if rule.name in other.needs]
        felt_from = start - max(covered, default=0)
        reach: dict[Labels, int] = {}
        for breach in sorted(breaches, key=lambda breach: -breach.start_ms):
            if breach.start_ms <= start and breach.end_ms + rule.resolve_after >= reach.get(breach.labels, felt_from):
                reach[breach.labels] = breach.start_ms
        earliest = min([earliest, *reach.values()])
    return [episode for episodes in found.values() for episode in episodes], earliest


def _breaches(scanner: Scanner, rule: DataRule, hours: list[int], start: int, end: int) -> list[Breach]:
    if isinstance(rule, SqlRule):  # A query can fire on the absence of rows, so it cannot skip empty hours.
        start = max(start, hours[0])
        if (end - start) // rule.every > MAX_SQL_RUNS:
            raise ThrottlewatchError(
                f"the rule {rule.name} would run its query more than {MAX_SQL_RUNS:,} times: backtest a shorter range"
            )
        try:
            return scanner.breaches(rule, start, end)
        except QueryRefused as error:
            raise QueryRefused(f"the rule {rule.name}: {error}") from None
    busy = ((max(hour, start), min(hour + HOUR_MS + rule.reach, end + 1)) for hour in hours)
    ranges = merge_ranges(((first, last) for first, last in busy if first < last), gap=scanner.pass_length_ms)
    return [breach for first, last in ranges for breach in scanner.breaches(rule, first, last - 1)]
