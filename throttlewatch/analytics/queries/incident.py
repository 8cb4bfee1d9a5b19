"""Who and what lay behind an alert: the stored rows of its time that have its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import LABEL_PREFIX, during_ms, of_origin, text
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.times import to_milliseconds

_SETTINGS = {"max_execution_time": 120}
_SUMS = {
    "rejections": "countIf(enforced) AS refused, countIf(NOT enforced) AS log_only",
    "attempts": "countIf(NOT refunded) AS failed, countIf(refunded) AS succeeded",
}


@dataclass(frozen=True)
class Breakdown:
    """The largest `rows` of `count` values. Each has its `name`, the table's sums, and `first` and `last`."""

    rows: list[dict[str, Any]]
    count: int


class Evidence:
    """The rows of `rejections` or `attempts`. `ignored` are the labels that the table cannot be narrowed by."""

    def __init__(
        self,
        store: EventStore,
        table: str,
        labels: Mapping[str, str],
        origins: Sequence[str],
        start: datetime,
        end: datetime,
    ) -> None:
        self._store, self._sums = store, _SUMS[table]
        described = "SELECT name FROM system.columns WHERE database = currentDatabase() AND table = {table:String}"
        columns = {name for (name,) in store.query(described, {"table": table})}
        values = {name: text(name) for name in labels if name == "ip_prefix" or name.startswith(LABEL_PREFIX)}
        values |= {name: f"toString(`{name}`)" for name in labels if name in columns}
        self.ignored = [name for name in labels if name not in values]
        conditions = [
            during_ms(to_milliseconds(start), to_milliseconds(end) + 1),
            of_origin(origins),
            *(f"{value} = {string_literal(labels[name])}" for name, value in values.items()),
        ]
        self._rows = f"FROM {table} WHERE {' AND '.join(conditions)}"

    def total(self) -> dict[str, Any]:
        """The table's sums, with `rows`, `first` and `last`."""
        sql = f"SELECT count() AS rows, {self._sums}, min(ts) AS first, max(ts) AS last {self._rows}"
        return self._store.records(sql, settings=_SETTINGS)[0]

    def by(self, column: str, limit: int) -> Breakdown:
        """Accounts that were logged into come first, since those are the ones to secure."""
        order = "succeeded > 0 DESC, " if column == "target" and "succeeded" in self._sums else ""
        rows = self._store.records(
            f"""SELECT {column} AS name, {self._sums}, min(ts) AS first, max(ts) AS last, count() OVER () AS names
                {self._rows} AND {column} != '' GROUP BY name ORDER BY {order}count() DESC, name
                LIMIT {limit:d}""",
            settings=_SETTINGS,
        )
        return Breakdown(rows, rows[0]["names"] if rows else 0)
