"""Masks what was probably a password, typed where the account's name belongs.

No statement holds such a text or a hash of it, since ClickHouse keeps statements: rows are named by their identity.
"""

import secrets
from collections.abc import Sequence

from throttlewatch.analytics.admin.forget import key_parts
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.logins import FAILURES_PER_LOGIN, KNOWN_FOR_MS
from throttlewatch.analytics.queries.demand import summaries
from throttlewatch.analytics.queries.settings import WITH_LONG_LISTS
from throttlewatch.analytics.writing.identities import statement_sized, string_literal
from throttlewatch.analytics.writing.maintenance import delete_rows, mutate

MASK = "(masked)"
LOGIN_WITHIN_SECONDS = 600
SETTLED_AFTER_SECONDS = 120
"""By then the minute's report of demand, which has the name too, is stored."""
MOST_TRIES = 3
"""Whoever tries a name more often believes that it is their account."""

_LOOKED_AT_AGAIN_SECONDS, _FIRST_LOOK_SECONDS = 900, 86_400
_NAMES_AT_ONCE = 500
_ID = "concat(source, ':', toString(seq))"

Masked = tuple[str, str]
"""A row's identity, and the mask that it gets."""


class PasswordMasker:
    """Any number of processes may run one."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._done_until: float | None = None

    def run(self, settled_after_seconds: float = SETTLED_AFTER_SECONDS) -> None:
        """Look at the logins that were stored since the last run, by ClickHouse's clock."""
        until = self._store.value("SELECT toUInt32(now()) + 1") - settled_after_seconds
        since = self._done_until - _LOOKED_AT_AGAIN_SECONDS if self._done_until else until - _FIRST_LOOK_SECONDS
        logins = f"refunded AND ip != '' AND stored_at BETWEEN toDateTime({since:.0f}) AND toDateTime({until:.0f})"
        [(count, first, last)] = self._store.query(
            f"SELECT count(), toUInt32(min(ts)), toUInt32(max(ts)) + 1 FROM attempts WHERE {logins}"
        )
        if count:
            with self._store.lock("masking"):
                while self._mask_some(logins, first, last) == _NAMES_AT_ONCE:
                    pass
        self._done_until = until

    def _mask_some(self, logins: str, first: int, last: int) -> int:
        """The failures go last, so that a run which is cut off finds the same names again."""
        near = _between(first - 2 * LOGIN_WITHIN_SECONDS, last + LOGIN_WITHIN_SECONDS)
        found = self._store.query(_suspects(logins, near, first), settings=WITH_LONG_LISTS)
        if not found:
            return 0
        # Each name has a mask of its own, so that rules count as many accounts as before.
        masks = [f"{MASK} {secrets.token_hex(4)}" for _ in found]
        rows = {
            table: [(id, mask) for ids, mask in zip(found, masks, strict=True) for id in ids[column]]
            for column, table in enumerate(["rejections", "attempts"])
        }
        names = " UNION ALL ".join(
            f"SELECT service, target AS name, {_lookup(_ID, its, 'target')} AS mask FROM {table} "
            f"WHERE {near} AND {_among(_ID, its)}"
            for table, its in rows.items()
            if its
        )
        self._mask_demand(names := f"(SELECT DISTINCT * FROM ({names}))", near)
        self._mask_usage(names, near)
        for table, its in rows.items():
            changes = {name: f"{name} = target" for name in ("client", "user")} | {"target": "true"}
            if table == "rejections":
                changes["key"] = f"has({key_parts('key')}, target)"
            for some in statement_sized(its, lambda each: 5 * _size(each)):
                sets = (f"{name} = if({test}, {_lookup(_ID, some, name)}, {name})" for name, test in changes.items())
                mutate(self._store, table, f"UPDATE {', '.join(sets)} WHERE {near} AND {_among(_ID, some)}")
        return len(found)

    def _mask_usage(self, names: str, near: str) -> None:
        listed = self._store.query(
            f"""SELECT DISTINCT {_ID}, mask FROM (
                SELECT service, source, seq, arrayJoin({key_parts("key")}) AS name FROM usage_entries
                WHERE {near} AND position(key_kind, 'target') > 0
            ) AS reported JOIN {names} AS names USING (service, name)""",
            settings=WITH_LONG_LISTS,
        )
        for some in statement_sized(listed, lambda each: 2 * _size(each)):
            change = f"UPDATE key = {_lookup(_ID, some, 'key')} WHERE {near} AND {_among(_ID, some)}"
            mutate(self._store, "usage_entries", change)

    def _mask_demand(self, names: str, near: str) -> None:
        listed = self._store.query(
            f"""SELECT DISTINCT concat({_ID}, ':', toString(place)), mask FROM (
                SELECT service, source, seq, place, arrayJoin({key_parts("key")}) AS name
                FROM demand ARRAY JOIN keys AS key, arrayEnumerate(keys) AS place
                WHERE {near} AND position(key_kind, 'target') > 0
            ) AS reported JOIN {names} AS names USING (service, name)""",
            settings=WITH_LONG_LISTS,
        )
        if not listed:
            return
        with self._store.lock(summaries.LOCK):  # They are made again from the masked reports.
            parts = (
                f"SELECT digest, arrayJoin({key_parts('key')}) AS name FROM {summaries.TABLE} ARRAY JOIN keys AS key"
            )
            days = f"day IN (SELECT DISTINCT toDate(ts) + arrayJoin([0, 1]) FROM demand WHERE {near})"
            holding = f"SELECT DISTINCT digest FROM ({parts} WHERE {days}) WHERE name IN (SELECT name FROM {names})"
            if digests := [digest for (digest,) in self._store.query(holding, settings=WITH_LONG_LISTS)]:
                delete_rows(self._store, summaries.TABLE, f"digest IN {digests}")
            for some in statement_sized(listed, lambda each: 2 * _size(each)):
                each_key = _lookup(f"concat({_ID}, ':', toString(place))", some, "key")
                reports = _among(_ID, [(id.rpartition(":")[0], "") for id, _ in some])
                masked = f"arrayMap((key, place) -> {each_key}, keys, arrayEnumerate(keys))"
                mutate(self._store, "demand", f"UPDATE keys = {masked} WHERE {near} AND {reports}")


def _suspects(logins: str, near: str, first: int) -> str:
    """For each name, the identities of its rejections and of its attempts.

    It was tried from one address only, which soon logged in under an unlike name, and it has not logged in itself.
    An address that fails on many more accounts than it logs in to is guessing, and its targets are evidence.
    """
    theirs = f"(service, ip) IN (SELECT service, ip FROM attempts WHERE {logins})"
    tries = f"""
        SELECT service, ip, target, ts, {_ID} AS id, true AS is_attempt FROM attempts WHERE {near} AND NOT refunded
        UNION ALL SELECT service, ip, target, ts, {_ID}, false FROM rejections WHERE {near} AND target != ''"""
    return f"""
        WITH addresses AS (
            SELECT service, ip, groupArrayIf((ts, target), refunded) AS successes FROM attempts
            WHERE {near} AND {theirs} GROUP BY service, ip
            HAVING uniqExactIf(target, NOT refunded) <= {FAILURES_PER_LOGIN} * uniqExactIf(target, refunded)
        ), names AS (
            SELECT service, target, any(ip) AS address, max(ts) AS tried_at,
                groupArrayIf({MOST_TRIES})(id, NOT is_attempt) AS refusals,
                groupArrayIf({MOST_TRIES})(id, is_attempt) AS failures
            FROM ({tries})
            WHERE (service, target) IN (SELECT service, target FROM ({tries}) WHERE {theirs})
                AND NOT startsWith(target, '{MASK}')
            GROUP BY service, target
            HAVING min(ip) = max(ip) AND countIf(is_attempt) <= {MOST_TRIES} AND countIf(NOT is_attempt) <= {MOST_TRIES}
        )
        SELECT refusals, failures FROM names JOIN addresses ON names.service = addresses.service AND address = ip
        WHERE arrayExists(login -> login.1 BETWEEN tried_at AND tried_at + {LOGIN_WITHIN_SECONDS}, successes)
            AND NOT arrayExists(login -> target = substringIndex(login.2, '@', 1)
                OR damerauLevenshteinDistance(target, login.2) <= 1, successes)
            AND (names.service, target) NOT IN (
                SELECT service, target FROM attempts WHERE refunded AND ts >= toDateTime({first - KNOWN_FOR_MS // 1000})
                    AND target IN (SELECT target FROM names))
        LIMIT {_NAMES_AT_ONCE}"""


def _between(start: int, end: int) -> str:
    return f"ts BETWEEN toDateTime({start}) AND toDateTime({end})"


def _size(masked: Masked) -> int:
    return len(string_literal(masked[0])) + len(string_literal(masked[1])) + 2


def _among(id: str, rows: Sequence[Masked]) -> str:
    return f"{id} IN ({','.join(string_literal(each) for each, _ in rows)})"


def _lookup(id: str, rows: Sequence[Masked], otherwise: str) -> str:
    ids, masks = (",".join(map(string_literal, column)) for column in zip(*rows, strict=True))
    return f"transform({id}, [{ids}], [{masks}], {otherwise})"
