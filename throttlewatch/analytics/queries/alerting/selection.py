"""Which rows a rule looks at, as SQL."""

from __future__ import annotations

import base64
import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from throttlewatch.events import ALL_POLICIES, APPLICATION, BLOCKED

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

EVERY_ORIGIN = ("live", "import", "replay")
LABEL_PREFIX = "label_"
"""The field `label_plan` is the event's label `plan`."""
Group = tuple[str, ...]
Outcome = Literal["refusals", "failures", "successes"]

_UNKEYED = f"(key_kind = '' AND policy != '{APPLICATION}')"
OWN_DOING = f"""(toString(status) = '' OR {_UNKEYED}
    OR hasAny(splitByChar('+', key_kind), ['ip', 'user', 'auto', 'api_key'])
    OR (has(splitByChar('+', key_kind), 'client') AND client_kind != 'client'))"""
"""An attempt, which has no status, or a refusal under a budget that the caller may have spent by itself.

Others can spend that of an account, a client id or a global limit, and the application's own 429 may be any of those.
"""
NOT_BY_OTHERS = f"(toString(status) = '' OR {_UNKEYED} OR key_kind NOT IN ('', 'global', 'target'))"

_OPTIONAL = {"client", "ip", "ip_prefix", "key", "user", "target", "country", "asn", "as_name", "trace_id"}
_AS_TEXT = {
    "status": "toString(status)",
    "asn": "if(asn = 0, '', toString(asn))",
    "ip_prefix": "if(isIPv6String(ip), concat(toString(IPv6CIDRToRange(toIPv6OrDefault(ip), 64).1), '/64'), ip)",
}
_LONGEST_LIST, _MOST_RANGES = 200, 100
_MISSING_FROM_ATTEMPTS = "WITH target AS key, 'target' AS key_kind, '' AS status, '' AS algorithm"
SETTINGS = {"max_query_size": 256 * 2**20, "max_execution_time": 120}
WITHOUT_PROJECTIONS = SETTINGS | {"optimize_use_projections": 0}  # Weighing them takes longer than a small query.


@dataclass(frozen=True)
class Selection:
    origins: Sequence[str]
    enforced: bool
    group_by: Sequence[str]
    where: Mapping[Any, Sequence[str]] = field(default_factory=dict)
    exclude: Mapping[Any, Sequence[str]] = field(default_factory=dict)
    of: Sequence[Outcome] = ("refusals",)
    conditions: Sequence[str] = ()  # In SQL.

    @property
    def group(self) -> str:
        return key_of(self.group_by)

    def narrowed(self, fields: Mapping[str, str]) -> Selection:
        return replace(self, where={**self.where, **{name: [value] for name, value in fields.items()}})

    def rows(self, columns: str, start: int, end: int, *also: str, counted: str | None = None, grace: int = 0) -> str:
        """A subquery of `columns`, each row's group as `owner`, its `time`, and the time that it `counts_from`.

        It has the rows that count from some time in `[start, end)`: a failure `grace` after its time, the rest at once.
        A row that lacks an optional field, such as a user, is not part of a group of that field or `counted` by it.
        """
        named = [*self.group_by, *filter(None, [counted])]
        known = [f"{text(name)} != ''" for name in named if name in _OPTIONAL or name.startswith(LABEL_PREFIX)]
        parts = []
        for outcome in self.of:
            table, aliases = ("rejections", "") if outcome == "refusals" else ("attempts", _MISSING_FROM_ATTEMPTS)
            delay = grace if outcome == "failures" else 0
            conditions = [during_ms(start - delay, end - delay), self._has(outcome), *known, *self._filters(), *also]
            parts.append(
                f"""{aliases}
                SELECT {self.group} AS owner, toUnixTimestamp64Milli(ts) AS time, time + {delay} AS counts_from,
                    {columns}
                FROM {table} WHERE {" AND ".join(conditions)}"""
            )
        return f"({' UNION ALL '.join(f'({part})' for part in parts)})"

    def among(self, groups: Iterable[Group]) -> str:
        """The condition that a row is in one of these groups. A short list is much quicker to plan than a table."""
        groups = list(dict.fromkeys(groups))
        if len(self.group_by) == 1 and len(groups) <= _LONGEST_LIST:
            return f"{text(self.group_by[0])} IN {list_literal([value for (value,) in groups])}"
        return f"{self.group} IN (SELECT owner FROM {periods([(group, 0, 0) for group in groups], len(self.group_by))})"

    @property
    def _wants_blocked(self) -> bool:
        """A blocked caller has been dealt with, so its requests count only for a rule that asks for them."""
        return BLOCKED in self.where.get("policy", ())

    def _has(self, outcome: Outcome) -> str:
        """A wrong password is as wrong under a log-only policy, so a rule on enforced refusals sees all attempts."""
        if outcome == "refusals":
            return f"enforced = {self.enforced}" + ("" if self._wants_blocked else f" AND policy != '{BLOCKED}'")
        return f"refunded = {outcome == 'successes'}" + ("" if self.enforced else " AND NOT enforced")

    def snapshots(self) -> str:
        """Unless a rule is about policies, it reads the rows that count each request once."""
        by_policy = "policy" in (*self.group_by, *self.where, *self.exclude)
        rows = f"policy {'!=' if by_policy else '='} '{ALL_POLICIES}'"
        asked_for_all = ALL_POLICIES in self.where.get("policy", ())
        return " AND ".join(["requests IS NOT NULL", *([] if asked_for_all else [rows]), *self._filters()])

    @property
    def signed_snapshots(self) -> str:
        """The snapshots with a `sign`. Blocked requests are among each endpoint's own, and are taken back out."""
        sign = "1" if self._wants_blocked else f"if(policy = '{BLOCKED}', -1, 1)"
        signed = f"(SELECT *, {sign} AS sign FROM snapshots)"
        return f"(SELECT * REPLACE (if(sign < 0, '{ALL_POLICIES}', policy) AS policy) FROM {signed})"

    def _filters(self) -> list[str]:
        return [
            of_origin(self.origins),
            *self.conditions,
            *(f"{text(name)} IN {list_literal(values)}" for name, values in self.where.items()),
            *(f"{text(name)} NOT IN {list_literal(values)}" for name, values in self.exclude.items()),
        ]


def text(name: str) -> str:
    """A rule's field, as text. Any name but a label's must be a column's."""
    if name.startswith(LABEL_PREFIX):
        return f"labels[x'{name.removeprefix(LABEL_PREFIX).encode().hex()}']"
    return _AS_TEXT.get(name) or f"`{name}`"


def ip_prefix(ip: str) -> str:
    """The field `ip_prefix` of a row with this `ip`."""
    try:
        return str(ipaddress.IPv6Network((ip, 64), strict=False))
    except ValueError:
        return ip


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


def during_any(ranges: Iterable[tuple[int, int]]) -> str:
    """A condition that holds during each of the ranges, and in as few of the gaps between them as is quick to plan."""
    ordered = sorted(ranges)
    reached = list(accumulate((end for _, end in ordered), max))
    gaps = [(end, start) for end, (start, _) in zip(reached, ordered[1:], strict=False) if end < start]
    widest = sorted(nlargest(_MOST_RANGES - 1, gaps, key=lambda gap: gap[1] - gap[0]))
    edges = [ordered[0][0], *chain(*widest), reached[-1]]
    return f"({' OR '.join(map(during_ms, edges[::2], edges[1::2]))})"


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
    rows = store.query(sql, settings=SETTINGS)
    return [((key,) if isinstance(key, str) else tuple(key[1:]), *rest) for key, *rest in rows]
