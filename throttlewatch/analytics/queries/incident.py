"""Who and what lay behind some alerts: the stored rows of their time that have the labels of one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import (
    LABEL_PREFIX,
    SETTINGS,
    Selection,
    during_ms,
    of_origin,
    text,
)
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import BLOCKED
from throttlewatch.times import to_milliseconds

_SUMS = {
    "rejections": f"""countIf(enforced AND policy != '{BLOCKED}') AS limited, countIf(policy = '{BLOCKED}') AS blocked,
        countIf(NOT enforced) AS log_only""",
    "attempts": "countIf(NOT refunded) AS failed, countIf(refunded) AS succeeded",
}


@dataclass(frozen=True)
class Breakdown:
    """The largest `rows` of `count` values. Each has its `name`, the table's sums, and `first` and `last`."""

    rows: list[dict[str, Any]]
    count: int


class AlertRows:
    """The rows of `rejections` or `attempts`. `ignored` are the labels that the table cannot be narrowed by."""

    def __init__(
        self,
        store: EventStore,
        table: str,
        labels: Sequence[Mapping[str, str]],
        origins: Sequence[str],
        start: datetime,
        end: datetime,
    ) -> None:
        self._store, self._sums = store, _SUMS[table]
        described = "SELECT name FROM system.columns WHERE database = currentDatabase() AND table = {table:String}"
        columns = {name for (name,) in store.query(described, {"table": table})}
        names = {name for own in labels for name in own}
        values = {name: text(name) for name in names if name == "ip_prefix" or name.startswith(LABEL_PREFIX)}
        values |= {name: f"toString(`{name}`)" for name in names & columns}
        self.ignored = sorted(names - values.keys())
        alike = defaultdict(set)
        for own in labels:
            known = sorted(own.keys() & values.keys())
            alike["".join(f"{values[name]}, " for name in known)].add(
                "".join(f"{string_literal(own[name])}, " for name in known)
            )
        theirs = " OR ".join(
            f"tuple({fields}1) IN ({', '.join(f'tuple({one}1)' for one in own)})" for fields, own in alike.items()
        )
        self._rows = f"FROM {table} WHERE {_during(start, end)} AND {of_origin(origins)} AND ({theirs})"

    def total(self) -> dict[str, Any]:
        """The table's sums, with `rows`, `first` and `last`."""
        sql = f"SELECT count() AS rows, {self._sums}, min(ts) AS first, max(ts) AS last {self._rows}"
        return self._store.records(sql, settings=SETTINGS)[0]

    def by(self, column: str, limit: int) -> Breakdown:
        """Accounts that were logged into come first, since those are the ones to secure."""
        order = "succeeded > 0 DESC, " if column == "target" and "succeeded" in self._sums else ""
        rows = self._store.records(
            f"""SELECT {column} AS name, {self._sums}, min(ts) AS first, max(ts) AS last, count() OVER () AS names
                {self._rows} AND {column} != '' GROUP BY name ORDER BY {order}count() DESC, name
                LIMIT {limit:d}""",
            settings=SETTINGS,
        )
        return Breakdown(rows, rows[0]["names"] if rows else 0)


def requests_of(
    store: EventStore, labels: Sequence[Mapping[str, str]], origins: Sequence[str], start: datetime, end: datetime
) -> list[tuple[dict[str, str], int]]:
    """The requests to each of the first few services, policies or endpoints that are all of an alert's labels."""
    places = dict.fromkeys(tuple(own.items()) for own in labels if own.keys() <= {"service", "policy", "endpoint"})
    found = []
    for place in map(dict, list(places)[:10]):
        counted = Selection(origins, True, []).narrowed(place).snapshots()
        found.append(
            (place, store.value(f"SELECT sum(requests) FROM snapshots WHERE {_during(start, end)} AND {counted}"))
        )
    return [one for one in found if one[1]]


def _during(start: datetime, end: datetime) -> str:
    return during_ms(to_milliseconds(start), to_milliseconds(end) + 1)
