"""Successful logins, and whether an account is known at an address."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import Group, Selection, during_ms, grouped, of_origin, text

KNOWN_FOR_MS = 7 * 86_400_000
"""For how long after a login its account is known at its address."""

PAIR = "sipHash64(ip, target)"
"""An address and an account. `attempts` stores it as `pair_hash`, a week of which is quick to read."""

_HALVES = 5  # Enough for a live evaluation.


def logins_of(rows: str, origins: Sequence[str], start: int, end: int) -> str:
    """A subquery of `pair` and `logged_in_at`, for each login of a `pair` that is in `rows`."""
    return f"""(
        SELECT pair_hash AS pair, toUnixTimestamp64Milli(ts) AS logged_in_at FROM attempts
        WHERE {during_ms(start, end)} AND refunded AND {of_origin(origins)}
            AND pair_hash IN (SELECT pair FROM {rows}))"""


def unfamiliar_logins(
    store: EventStore, selection: Selection, groups: Sequence[Group], fields: Sequence[str], start: int, end: int
) -> list[tuple[int, dict[str, str]]]:
    """The time and the `fields` of each login in these groups whose account was not known at its address."""
    cells = f"{PAIR} AS pair, [{', '.join(map(text, fields))}] AS cells"
    rows = replace(selection, of=["successes"]).rows(cells, start, end, selection.among(groups))
    sql = f"""
        SELECT DISTINCT events.owner, time, cells FROM {rows} AS events
        ASOF LEFT JOIN {logins_of(rows, selection.origins, start - KNOWN_FOR_MS, end)} AS earlier
            ON events.pair = earlier.pair AND events.time > earlier.logged_in_at
        WHERE earlier.logged_in_at < time - {KNOWN_FOR_MS}"""
    return [(time, dict(zip(fields, values, strict=True))) for _, time, values in grouped(store, sql)]


def logins_amid_failures(
    store: EventStore, selection: Selection, above: int, window: int, start: int, end: int
) -> list[tuple[Group, list[tuple[str, str]]]]:
    """The groups that may, in a `window` that ends in the range, fail on more accounts than `above` and than log in.

    Each comes with the `(ip, target)` of its logins in the range, and has at least one.
    """
    half = window // 2
    # Each window holds one of these halves whole, and so has no fewer logins than the quietest of them.
    halves = range(start - window + half, end + 1, half)
    logins = [f"uniqExactIf(target, refunded AND time > {last - half} AND time <= {last})" for last in halves[:_HALVES]]
    fewest = f"least({', '.join(logins)})" if len(halves) <= _HALVES else "0"
    rows = replace(selection, of=["failures", "successes"]).rows("ip, target, refunded", start - window, end)
    sql = f"""
        SELECT owner, groupUniqArrayIf((ip, target), refunded AND time >= {start}) AS pairs FROM {rows}
        GROUP BY owner HAVING notEmpty(pairs) AND uniqExactIf(target, NOT refunded) > greatest({above}, {fewest})"""
    return grouped(store, sql)


def track_records(
    store: EventStore, origins: Sequence[str], callers: Collection[Group], start: int, end: int
) -> dict[Group, list[tuple[int, int]]]:
    """For each `(ip, user_agent)`, the end of each hour in which it tried, and its logins less its failures then."""
    addresses = list({ip for ip, _ in callers})
    selection = Selection(origins, True, ["ip", "user_agent"], {"ip": addresses}, of=["failures", "successes"])
    sql = f"""
        SELECT owner, groupArray((hour_end, balance))
        FROM (
            SELECT owner, (intDiv(time, 3600000) + 1) * 3600000 AS hour_end, sum(if(refunded, 1, -1)) AS balance
            FROM {selection.rows("refunded", start, end, selection.among(callers))} GROUP BY owner, hour_end)
        GROUP BY owner"""
    return dict(grouped(store, sql))
