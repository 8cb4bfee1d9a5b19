"""Which rows a rule looks at, as SQL."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from clickhouse_connect.driver.binding import quote_identifier

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import ALL_POLICIES

EVERY_ORIGIN = ("live", "import", "replay")
Group = tuple[str, ...]

_IDENTITIES = {"client", "ip", "key", "user", "target"}
_SETTINGS = {"max_query_size": 256 * 2**20, "max_execution_time": 120}


@dataclass(frozen=True)
class Selection:
    origins: Sequence[str]
    enforced: bool
    group_by: Sequence[str]
    where: Mapping[Any, Sequence[str]] = field(default_factory=dict)
    exclude: Mapping[Any, Sequence[str]] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return key_of(self.group_by)

    def rejections(self, *counted: str) -> str:
        """A row with no client, address, key, user or target is not part of a group or count of those."""
        known = [f"{text(name)} != ''" for name in (*self.group_by, *counted) if name in _IDENTITIES]
        return " AND ".join([f"enforced = {self.enforced}", *known, *self._filters()])

    def snapshots(self) -> str:
        """Unless a rule is about policies, it reads the rows that count each request once."""
        by_policy = "policy" in (*self.group_by, *self.where, *self.exclude)
        rows = f"policy {'!=' if by_policy else '='} '{ALL_POLICIES}'"
        asked_for_all = ALL_POLICIES in self.where.get("policy", ())
        return " AND ".join(["requests IS NOT NULL", *([] if asked_for_all else [rows]), *self._filters()])

    def _filters(self) -> list[str]:
        return [
            of_origin(self.origins),
            *(f"{text(name)} IN {list_literal(values)}" for name, values in self.where.items()),
            *(f"{text(name)} NOT IN {list_literal(values)}" for name, values in self.exclude.items()),
        ]


def text(column: str) -> str:
    return "toString(status)" if column == "status" else quote_identifier(column)


def key_of(columns: Sequence[str]) -> str:
    return _key([text(column) for column in columns])


def _key(parts: Sequence[str]) -> str:
    """One value to group or join by. A lone text is much quicker than a tuple, and a tuple cannot be empty."""
    return f"CAST({parts[0]} AS String)" if len(parts) == 1 else f"tuple({', '.join(['materialize(0)', *parts])})"


def list_literal(values: Sequence[str]) -> str:
    """Any text, as a list for `IN`. Hexadecimal needs no escaping, in SQL or in the driver's placeholders."""
    return "(" + ", ".join(f"x'{value.encode().hex()}'" for value in values) + ")"


def of_origin(origins: Sequence[str]) -> str:
    return "1" if set(origins) == set(EVERY_ORIGIN) else f"origin IN {tuple(origins)!r}"


def time_literal(milliseconds: int) -> str:
    return f"fromUnixTimestamp64Milli({int(milliseconds)}, 'UTC')"


def during_ms(start: int, end: int) -> str:
    """From `start` up to, but not including, `end`."""
    return f"ts >= {time_literal(start)} AND ts < {time_literal(end)}"


def periods(rows: Sequence[tuple[Group, int, int]], width: int) -> str:
    """A table of `(owner, since, until)`, where `owner` compares with `key_of` that many columns."""
    payload = base64.b64encode(msgspec.json.encode(rows)).decode()
    return f"""(
        SELECT {_key([f"period.1[{position + 1}]" for position in range(width)])} AS owner,
            period.2 AS since, period.3 AS until
        FROM (SELECT arrayJoin(JSONExtract(
            materialize(base64Decode('{payload}')), 'Array(Tuple(Array(String), Int64, Int64))')) AS period))"""


def grouped(store: EventStore, sql: str) -> list[tuple[Any, ...]]:
    """Run a query whose first column is a `key_of`, and return that column as a `Group`."""
    rows = store.query(sql, settings=_SETTINGS)
    return [((key,) if isinstance(key, str) else tuple(key[1:]), *rest) for key, *rest in rows]
