"""What stored events say of callers, each in a period of its own. It counts, and judges nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import (
    SETTINGS,
    during_any,
    during_ms,
    list_literal,
    of_origin,
    periods,
)
from throttlewatch.analytics.queries.callers import ENFORCED, SEVERAL_ACCOUNTS, among_units, unit_sql
from throttlewatch.analytics.queries.changes import Change, read_changes
from throttlewatch.analytics.queries.pages.narrowing import by_addresses, can_narrow
from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope, any_of, during
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, to_time

HISTORY_MS = 30 * DAY_MS
MANY_ACCOUNTS = 10
_SPRAY_ADDRESSES = 20
_NAMED_CLIENTS = 3
_MOST_PERIODS_LISTED, _MOST_NARROWED = 100, 1000
_CHUNK_MS, _STEADY = 10 * MINUTE_MS, 50
_WAIT_BITS = 53
_MS = "toUnixTimestamp64Milli"
_NAME = "if(client IN ('', ip, 'unknown') OR toIPv6OrNull(substringIndex(client, '/', 1)) IS NOT NULL, '', client)"


class Subject(NamedTuple):
    """A caller from `start_ms` up to `end_ms`."""

    by: Caller
    name: str
    start_ms: int
    end_ms: int


class PolicyRefusals(NamedTuple):
    """By one policy, in the period or, if that is longer than a day, on the caller's busiest day."""

    service: str
    policy: str
    key_kind: str
    count: int  # type: ignore[assignment]
    first_ms: int
    steady_ms: int
    """When it was first refused again and again, or else first refused."""
    by_hour: dict[int, int]
    minutes: int
    """In which a key was refused, added up over the keys. So are `seconds`."""
    seconds: int
    waits: int
    """That `Retry-After` asked for. The caller cut `early` of them short."""
    early: int
    repeats: int
    """Refusals that came in the same second as another with their key and user agent."""


class StatedLimit(NamedTuple):
    """As limiters reported it on one day."""

    first_ms: int
    last_ms: int
    limit: int
    period: float
    enforced: bool


@dataclass
class Evidence:
    """An account is *strange* if it has not logged in or been signed in there, in the period or its history."""

    refusals: int = 0
    signed_in_refusals: int = 0
    named_refusals: int = 0
    """Under a client id, a user or an API key."""
    names: int = 0
    clients: list[str] = field(default_factory=list)
    user_agents: int = 0
    bystanders: int = 0
    """A network's addresses that were refused far less than its worst."""
    policies: list[PolicyRefusals] = field(default_factory=list)
    limits: dict[tuple[str, str], list[StatedLimit]] = field(default_factory=dict)
    changes: dict[str, list[Change]] = field(default_factory=dict)
    """By service. Like `limits`, they may go on past the period."""

    accounts: int = 0
    """The strange ones that it failed or was refused on. It failed on `failed_accounts`."""
    failed_accounts: int = 0
    locked_accounts: int = 0
    """The strange ones on which only their own lock refused it."""
    tried_at_ms: list[int] = field(default_factory=list)
    """When it first tried each of the first `MANY_ACCOUNTS` + 1."""
    logins: int = 0
    """The accounts that it logged in to."""
    least_people: int = 0
    """The more of its users and its logged-in accounts. A person may be one of each, and so count twice in `people`."""
    people_by_hour: dict[int, int] = field(default_factory=dict)
    """Users and logged-in accounts, by the hour in which each was first seen. This and the next include the history."""
    failed_by_hour: dict[int, int] = field(default_factory=dict)
    spray_addresses: int = 0
    """How many addresses began to fail on several accounts in the same hour as it, if they made many failures."""

    @property
    def people(self) -> int:
        return sum(self.people_by_hour.values())


def gather(
    store: EventStore, by: Caller, subjects: Collection[Subject], origins: Sequence[str], hindsight_ms: int = 0
) -> dict[Subject, Evidence]:
    """An address's name is its `unit_of`. Logins count up to `hindsight_ms`, if that is later than a period's end."""
    return _Gathering(store, by, subjects, origins, hindsight_ms).run()


class _Gathering:
    def __init__(
        self, store: EventStore, by: Caller, subjects: Collection[Subject], origins: Sequence[str], hindsight_ms: int
    ) -> None:
        self._store, self._by, self._origin, self._hindsight_ms = store, by, of_origin(origins), hindsight_ms
        self._found = {subject: Evidence() for subject in subjects}
        self._start_ms, self._end_ms = min(one.start_ms for one in subjects), max(one.end_ms for one in subjects)
        self._first_ms, self._last_ms = max(self._start_ms - HISTORY_MS, 0), max(self._end_ms, hindsight_ms)
        self._unit = "client" if by == "client" else unit_sql(by == "network")

    def run(self) -> dict[Subject, Evidence]:
        if busiest := self._totals():
            self._retries(busiest)
            self._limits()
        self._logins(busiest)
        self._sprays()
        return self._found

    def _ask(self, sql: str) -> list[dict[str, Any]]:
        return self._store.records(sql, settings=SETTINGS)

    def _take(self, row: dict[str, Any]) -> Subject:
        return Subject(self._by, row.pop("owner"), row.pop("since"), row.pop("until"))

    def _among(self, subjects: Iterable[Subject]) -> str:
        names = {one.name for one in subjects}
        return f"client IN {list_literal(list(names))}" if self._by == "client" else among_units(names)

    @cached_property
    def _refused(self) -> str:
        """The condition on rejections. It lists addresses where it can, so that only their rows are read."""
        scope, theirs = Scope(self._first_ms // SECOND_MS, -(-self._last_ms // SECOND_MS)), self._among(self._found)
        is_listed = self._by == "ip" and not any("/" in one.name for one in self._found)
        if not is_listed and len(self._found) <= _MOST_NARROWED and can_narrow(self._store, scope):
            theirs = by_addresses(self._store, scope, "client" if self._by == "client" else "network", theirs).sql
        return f"{theirs} AND {self._origin}"

    def _joined(self, rows: str, subjects: Iterable[Subject]) -> str:
        """The `rows` that fall in each subject's period, with its `owner`, `since` and `until`."""
        days = f"arrayJoin(range(intDiv(since, {DAY_MS}), intDiv(until - 1, {DAY_MS}) + 1))"
        return f"""({rows}) AS rows JOIN (SELECT *, {days} AS day FROM {_table(subjects)}) AS periods
            ON rows.unit = periods.owner AND intDiv(rows.ms, {DAY_MS}) = periods.day WHERE ms >= since AND ms < until"""

    def _totals(self) -> dict[Subject, Subject]:
        """Returns each subject that was refused, cut down to its busiest day if it is longer than one."""
        start, end = self._start_ms, self._end_ms
        keys, theirs = "ip, client, user, user_agent", f"{ENFORCED} AND {self._refused}"
        rows = f"(SELECT {keys}, 1 AS events, ts AS first FROM rejections WHERE {during_ms(start, end)} AND {theirs})"
        if len({one[2:] for one in self._found}) == 1 and not (start % SECOND_MS or end % SECOND_MS):
            scope, sums = Scope(start // SECOND_MS, end // SECOND_MS), "count() AS events, min(ts) AS first"
            rows = scope.rollup("rejections", keys, sums, grain=DAY_SECONDS, step=DAY_SECONDS, also=theirs)
        rows = f"SELECT *, {self._unit} AS unit, {_MS}(first) AS ms, {_NAME} AS name FROM {rows}"
        by_address = f"sumMap([{unit_sql(False)}], [events]).2" if self._by == "network" else "[0]"
        sql = f"""
            WITH {by_address} AS by_address, arrayMax(by_address) AS worst
            SELECT owner, since, until, sum(events) AS refusals, sumIf(events, user != '') AS signed_in_refusals,
                sumIf(events, name != '') AS named_refusals, uniqExactIf(name, name != '') AS names,
                arraySort(topKWeightedIf({_NAMED_CLIENTS})(name, events, name != '')) AS clients,
                uniqExactIf(user_agent, user_agent != '') AS user_agents, sumMap(map(day, events)) AS by_day,
                arrayCount(own -> 10 * own < worst, by_address) AS bystanders
            FROM {self._joined(rows, self._found)} GROUP BY owner, since, until"""
        busiest = {}
        for row in self._ask(sql):
            one, by_day = self._take(row), row.pop("by_day")
            vars(self._found[one]).update(row)
            day = max(by_day, key=by_day.get) * DAY_MS
            its_day = one._replace(start_ms=max(one.start_ms, day), end_ms=min(one.end_ms, day + DAY_MS))
            busiest[one] = its_day if one.end_ms - one.start_ms > DAY_MS else one
        return busiest

    def _retries(self, busiest: dict[Subject, Subject]) -> None:
        """A wait is in whole seconds, as the header gives it. A key's refusals within one clock second are one wait,
        since parallel requests leave before the first answer is back. Whoever returns early is refused again.

        A window over every row is slow, so each key's rows are taken ten minutes at a time, as two sorted arrays: when
        they came, and their second with the end of their wait in the low bits. The last of a second in the one is then
        its longest wait, and the next place in the other is when the caller was back. The window joins the chunks.
        """
        together = defaultdict(list)
        for one in busiest.values():
            together[one[2:]].append(one)
        listed = any_of(f"({during_ms(*period)} AND {self._among(some)})" for period, some in together.items())
        rows = f"""
            SELECT {self._unit} AS unit, {_MS}(ts) AS ms, service, policy, key_kind, cityHash64(user_agent) AS agent,
                if(key_kind = '', client, key) AS counter, toInt64(ceil(ifNull(retry_after, 0))) * 1000 AS wait
            FROM rejections WHERE {during_ms(self._start_ms, self._end_ms)} AND {ENFORCED}
                AND {self._refused}
                AND {listed if len(together) <= _MOST_PERIODS_LISTED else "true"}"""
        group = "owner, since, until, service, policy, key_kind"
        sql = f"""
            SELECT {group}, sum(events), min(first_ms),
                greatest(min(first_ms), minIf(steady_ms, events >= {_STEADY})),
                sumMap(map(intDiv(chunk_ms, {HOUR_MS}), events)),
                sum(minutes), sum(seconds), sumIf(seconds, has_wait),
                sum(own_early) + countIf(has_wait AND back_ms > 0 AND back_ms + 1 < until_ms), sum(repeats)
            FROM (
                SELECT *, leadInFrame(first_ms) OVER (
                    PARTITION BY {group}, counter ORDER BY chunk_ms ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING) AS back_ms
                FROM (
                    WITH ms - chunk_ms AS offset, intDiv(offset, 1000) AS second, arraySort(groupArray(offset)) AS came,
                        arraySort(groupArray(bitShiftLeft(second, {_WAIT_BITS}) + offset + wait)) AS packed,
                        arrayMap(both -> bitAnd(both, {2**_WAIT_BITS - 1}), packed) AS ends,
                        arrayPopBack(came) AS goes, arrayPopFront(came) AS backs,
                        arrayMap((at, back) -> intDiv(at, 1000) != intDiv(back, 1000), goes, backs) AS lasts
                    SELECT {group}, counter, intDiv(ms, {_CHUNK_MS}) * {_CHUNK_MS} AS chunk_ms, count() AS events,
                        bitCount(groupBitOr(bitShiftLeft(toUInt16(1), intDiv(offset, {MINUTE_MS})))) AS minutes,
                        arraySum(lasts) + 1 AS seconds, max(wait) > 0 AS has_wait,
                        events - arrayUniq(groupArray(agent + toUInt64(second))) AS repeats,
                        arrayCount((last, back, end) -> last AND back + 1 < end, lasts, backs, arrayPopBack(ends))
                            AS own_early,
                        chunk_ms + came[1] AS first_ms, chunk_ms + came[{_STEADY}] AS steady_ms,
                        chunk_ms + toInt64(ends[-1]) AS until_ms
                    FROM {self._joined(rows, busiest.values())} GROUP BY {group}, counter, chunk_ms))
            GROUP BY {group} ORDER BY sum(events) DESC, service, policy"""
        found = defaultdict(list)
        for name, since, until, *rest in self._store.query(sql, settings=SETTINGS):
            found[Subject(self._by, name, since, until)].append(PolicyRefusals(*rest))
        for one, its_day in busiest.items():
            self._found[one].policies = found[its_day]

    def _limits(self) -> None:
        names = {each.policy for evidence in self._found.values() for each in evidence.policies if each.key_kind}
        if not names:
            return
        sql = f"""
            SELECT service, policy, {_MS}(min(ts)), {_MS}(max(ts)), `limit`, period, enforced FROM demand
            WHERE {during_ms(self._start_ms - HISTORY_MS, self._end_ms)} AND {self._origin}
                AND policy IN {list_literal(list(names))} AND plan = ''
            GROUP BY service, policy, `limit`, period, enforced, toDate(ts)"""
        stated = defaultdict(list)
        for service, policy, *rest in self._store.query(sql, settings=SETTINGS):
            stated[service, policy].append(StatedLimit(*rest))
        changes = defaultdict(list)
        for change in read_changes(self._store, to_time(max(self._start_ms - DAY_MS, 0)), to_time(self._end_ms)):
            changes[change.service].append(change)
        for evidence in self._found.values():
            evidence.limits, evidence.changes = stated, changes

    def _logins(self, refused: Collection[Subject]) -> None:
        """A `sort` is a signed-in user (0), a login (1), a failure (2), a refusal (3), a lock (4) or a browser (5)."""
        first, last = self._first_ms, self._last_ms
        days = during(first // DAY_MS * DAY_SECONDS, -(-last // SECOND_MS), "toStartOfDay(ts)")
        history = f"""
            SELECT {self._unit} AS unit, {_MS}(ts) AS ms, sighting.1 AS account, sighting.2 AS sort FROM attempts
            ARRAY JOIN [(user, 0), (target, if(refunded, 1, 2)), (user_agent, 5)] AS sighting
            WHERE {during_ms(first, last)} AND {self._among(self._found)} AND {self._origin} AND account != ''
            UNION ALL
            SELECT {self._unit}, {_MS}(first), user, 0 FROM (
                SELECT ip, client, user, toStartOfDay(ts), min(ts) AS first FROM rejections
                WHERE user != '' AND {days} AND {self._refused} GROUP BY ALL)"""
        columns = "SELECT owner, since, until, account, sort, ms FROM"
        rows = f"""{columns} ({history}) AS rows JOIN {_table(self._found)} AS periods ON rows.unit = periods.owner
            WHERE ms >= since - {HISTORY_MS} AND ms < if(sort < 2, greatest(until, {self._hindsight_ms}), until)"""
        if refused:
            aimed = f"""
                SELECT {self._unit} AS unit, {_MS}(ts) AS ms, target AS account, 3 + (key_kind = 'target') AS sort
                FROM rejections WHERE target != '' AND key_kind != 'global' AND {ENFORCED}
                    AND {during_ms(self._start_ms, self._end_ms)}
                    AND {self._refused}"""
            rows += f" UNION ALL {columns} {self._joined(aimed, refused)}"
        sql = f"""
            WITH NOT known_ms AS is_strange
            SELECT owner, since, until, countIf(is_strange AND tried_ms) AS accounts,
                countIf(is_strange AND best = 2) AS failed_accounts,
                countIf(is_strange AND best = 4) AS locked_accounts,
                groupArraySortedIf({MANY_ACCOUNTS + 1})(tried_ms, is_strange AND tried_ms) AS tried_at_ms,
                countIf(logged_in) AS logins, countIf(is_agent) AS user_agents,
                greatest(countIf(is_user), countIf(is_account)) AS least_people,
                sumMapIf(map(intDiv(known_ms, {HOUR_MS}), 1), NOT is_strange) AS people_by_hour,
                sumMapIf(map(intDiv(failed_ms, {HOUR_MS}), 1), is_strange AND failed_ms) AS failed_by_hour
            FROM (
                SELECT owner, since, until, minIf(ms, sort < 2) AS known_ms, minIf(ms, sort = 2) AS failed_ms,
                    minIf(ms, sort IN (2, 3, 4) AND ms >= since) AS tried_ms, max(sort = 5 AND ms >= since) AS is_agent,
                    minIf(sort, sort >= 2 AND ms >= since) AS best,
                    max(sort = 0) AS is_user, max(sort = 1) AS is_account,
                    max(sort = 1 AND ms >= since AND ms < until) AS logged_in
                FROM ({rows}) GROUP BY owner, since, until, account)
            GROUP BY owner, since, until"""
        for row in self._ask(sql):
            evidence = self._found[self._take(row)]
            vars(evidence).update(row, user_agents=max(evidence.user_agents, row["user_agents"]))

    def _sprays(self) -> None:
        doubtful = [one for one, its in self._found.items() if SEVERAL_ACCOUNTS <= its.failed_accounts <= MANY_ACCOUNTS]
        if self._by != "ip" or not doubtful:
            return
        hours = {one: self._found[one].tried_at_ms[0] // HOUR_MS for one in doubtful}
        began = during_any((hour * HOUR_MS, (hour + 1) * HOUR_MS) for hour in hours.values())
        rows = f"""SELECT '' AS unit, {self._unit} AS address, {_MS}(ts) AS ms, target, refunded FROM attempts
            WHERE {during_ms(self._start_ms, self._end_ms)} AND {self._origin} AND ip != ''
                AND address IN (SELECT {self._unit} FROM attempts WHERE {began} AND NOT refunded)"""
        sql = f"""
            SELECT since, until, hour, countIf(accounts >= {SEVERAL_ACCOUNTS}) AS addresses FROM (
                SELECT since, until, intDiv(min(ms), {HOUR_MS}) AS hour, uniqExact(target) AS accounts
                FROM {self._joined(rows, (one._replace(name="") for one in doubtful))}
                GROUP BY since, until, address HAVING NOT max(refunded))
            GROUP BY since, until, hour
            HAVING addresses >= {_SPRAY_ADDRESSES}
                AND 3 * sumIf(accounts, accounts >= {SEVERAL_ACCOUNTS}) > sum(accounts)"""
        sprays = {tuple(row[:3]): row[3] for row in self._store.query(sql, settings=SETTINGS)}
        for one, hour in hours.items():
            self._found[one].spray_addresses = sprays.get((one.start_ms, one.end_ms, hour), 0)


def _table(subjects: Iterable[Subject]) -> str:
    return periods([((one.name,), one.start_ms, one.end_ms) for one in set(subjects)], 1)
