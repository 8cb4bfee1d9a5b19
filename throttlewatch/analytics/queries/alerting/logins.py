"""Successful logins, and whether an account is known at an address."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from throttlewatch.analytics.queries.alerting.selection import Group, Selection, during_ms, grouped, of_origin, text

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

GRACE_MS = 30_000
"""How long a rule that forgives waits for a failure to be followed by a login."""

KNOWN_FOR_MS = 7 * 86_400_000
"""For how long after a login its account is known at its address."""

PAIR = "sipHash64(ip, target)"
"""An address and an account. `attempts` stores it as `pair_hash`, a week of which is quick to read."""

FAILURES_PER_LOGIN = 3
"""Guessing fails more often than this. People do not, even when a crowd mistypes and is slow to try again."""

_HALVES = 5  # Enough for a live evaluation.


class GoodHour(NamedTuple):
    """An hour in which an address logged in more often than it failed, with the logins of each user agent."""

    end: int
    logins: dict[str, int]


def logins_of(rows: str, origins: Sequence[str], start: int, end: int) -> str:
    """A subquery of `pair` and `logged_in_at`, for each login of a `pair` that is in `rows`."""
    return f"""(
        SELECT pair_hash AS pair, toUnixTimestamp64Milli(ts) AS logged_in_at FROM attempts
        WHERE {during_ms(start, end)} AND refunded AND {of_origin(origins)}
            AND pair_hash IN (SELECT pair FROM {rows}))"""


def under_attack(attacks: Iterable[tuple[Sequence[tuple[str, str]], int, int]]) -> str:
    """A condition that holds, at least, for every row with the labels and in the period of one of these."""
    by_fields = defaultdict(list)
    for labels, since, until in attacks:
        by_fields[tuple(name for name, _ in labels)].append((tuple(value for _, value in labels), since, until))
    tests = []
    for fields, own in by_fields.items():
        groups, starts, ends = zip(*own, strict=True)
        tests.append(f"{during_ms(min(starts), max(ends))} AND {Selection((), True, fields).among(groups)}")
    return f"({' OR '.join(tests)})"


def unfamiliar_logins(
    store: EventStore,
    selection: Selection,
    groups: Sequence[Group],
    attacked: str,
    fields: Sequence[str],
    start: int,
    end: int,
) -> list[tuple[int, dict[str, str]]]:
    """The time and the `fields` of each `attacked` login in these groups whose account was not known there."""
    columns = f"{PAIR} AS pair, [{', '.join(map(text, fields))}] AS cells"
    rows = replace(selection, of=["successes"]).rows(columns, start, end, selection.among(groups), attacked)
    sql = f"""
        SELECT DISTINCT owner, time, cells FROM {rows} AS events
        ASOF LEFT JOIN {logins_of(rows, selection.origins, start - KNOWN_FOR_MS, end)} AS earlier
            ON events.pair = earlier.pair AND events.time > earlier.logged_in_at
        WHERE earlier.logged_in_at < time - {KNOWN_FOR_MS}"""
    return [(time, dict(zip(fields, values, strict=True))) for _, time, values in grouped(store, sql)]


def logins_amid_failures(
    store: EventStore, selection: Selection, attacked: str, above: int, window: int, start: int, end: int
) -> list[tuple[Group, list[tuple[str, str]]]]:
    """The groups that may, in a `window` that ends in the range, be guessing at more accounts than `above`.

    Each comes with the `(ip, target)` of its logins in the range, of which at least one is `attacked`.
    """
    half = window // 2
    # Each window holds one of these halves whole, and so has no fewer logins than the quietest of them.
    halves = range(start - window + half, end + 1, half)
    logins = [f"uniqExactIf(target, refunded AND time > {last - half} AND time <= {last})" for last in halves[:_HALVES]]
    fewest = f"least({', '.join(logins)})" if len(halves) <= _HALVES else "0"
    suspects = replace(selection, of=["successes"]).rows("0", start, end, attacked)
    rows = replace(selection, of=["failures", "successes"]).rows(
        "ip, target, refunded", start - window, end, f"{selection.group} IN (SELECT owner FROM {suspects})"
    )
    sql = f"""
        SELECT owner, groupUniqArrayIf((ip, target), refunded AND time >= {start}) AS pairs FROM {rows}
        GROUP BY owner HAVING notEmpty(pairs) AND min(target) != max(target)
            AND uniqExactIf(target, NOT refunded) > greatest({above}, {FAILURES_PER_LOGIN} * ({fewest} - 1))"""
    return grouped(store, sql)


def good_hours(
    store: EventStore, origins: Sequence[str], addresses: Collection[str], start: int, end: int
) -> dict[str, list[GoodHour]]:
    """By `ip`. The first hour is cut off at `start`."""
    selection = Selection(origins, True, ["ip"], {"ip": list(addresses)}, of=["failures", "successes"])
    sql = f"""
        SELECT owner, groupArray((hour_end, logins))
        FROM (
            SELECT owner, (intDiv(time, 3600000) + 1) * 3600000 AS hour_end,
                sumMapIf(map(user_agent, 1), refunded) AS logins
            FROM {selection.rows("refunded, user_agent", start, end)}
            GROUP BY owner, hour_end HAVING 2 * countIf(refunded) > count())
        GROUP BY owner"""
    return {ip: list(map(GoodHour._make, hours)) for (ip,), hours in grouped(store, sql)}
