"""Finds which rows of a batch are new, by `(source, seq)` alone.

A source's `seq` rises, so a new batch usually lies outside every range that the `by_source` projection has seen,
and one small query says so. Only where ranges overlap are stored rows read, and only in those hours.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.reporters import PREFIXES, RANK_SQL, rank_of

_LITERAL_BYTES = 100_000  # ClickHouse reads at most 256 KiB of a statement.
_MOST_ITEMS = 2000  # And at most 50,000 elements of syntax.
Range = tuple[str, int, int]
Item = TypeVar("Item")

_IS_OBSERVER = " OR ".join(f"startsWith(source, '{prefix}')" for prefix in PREFIXES)
_OVERLAPS = """
WITH {ranges}, has(sources, source) AND last_seq >= transform(source, sources, lows, 0)
    AND first_seq <= transform(source, sources, highs, 0) AS overlaps
SELECT toUnixTimestamp64Micro(now64(6)), groupUniqArrayIf(source, overlaps),
    toUnixTimestamp64Milli(minIf(first_ts, overlaps)), toUnixTimestamp64Milli(maxIf(last_ts, overlaps)),
    groupUniqArray({rank}), (SELECT count() FROM held_events) > 0
FROM (
    SELECT source, min(seq) AS first_seq, max(seq) AS last_seq, min(ts) AS first_ts, max(ts) AS last_ts
    FROM {table} WHERE source IN sources OR {others} GROUP BY source, toStartOfHour(ts)
)
SETTINGS preferred_optimize_projection_name = 'by_source'
"""
_STORED = """
WITH {ranges}
SELECT toString(source) AS name, seq FROM {table}
WHERE ts BETWEEN fromUnixTimestamp64Milli(toInt64({first_ms})) AND fromUnixTimestamp64Milli(toInt64({last_ms}))
    AND source IN sources AND seq BETWEEN transform(source, sources, lows, 0) AND transform(source, sources, highs, 0)
"""


def new_rows(store: EventStore, table: str, rows: pa.Table) -> tuple[pa.Table, float, set[int], bool]:
    """The rows that are neither stored nor repeats, and ClickHouse's clock as it was during the look-up.

    Then the ranks of reporters that may have rows near these, and whether any were held lately. That spares a query.
    """
    summary = rows.group_by("source", use_threads=False).aggregate(
        [("seq", "min"), ("seq", "max"), ("seq", "count_distinct")]
    )
    if pc.sum(summary["seq_count_distinct"]).as_py() < len(rows):
        rows = _without_repeats(rows)
    ranges = list(zip(*(summary[name].to_pylist() for name in ("source", "seq_min", "seq_max")), strict=True))
    engine_time, ranks, held, others = 0.0, set(), 0, _IS_OBSERVER
    if any(rank_of(source) for source, _, _ in ranges):
        first, last = (moment.value // 1000 for moment in pc.min_max(rows["ts"]).values())
        others = f"toStartOfHour(ts) BETWEEN toDateTime({first - 3700}) AND toDateTime({last + 100})"
    for group in statement_sized(ranges, lambda each: len(string_literal(each[0])) + 44):
        sql = _OVERLAPS.format(ranges=_define(group), table=table, others=others, rank=RANK_SQL)
        [(microseconds, sources, first_ms, last_ms, near, held)] = store.query(sql)
        ranks.update(near)
        engine_time = microseconds / 1e6
        if overlapping := set(sources):
            wanted = _define([each for each in group if each[0] in overlapping])
            stored = store.arrow(_STORED.format(ranges=wanted, table=table, first_ms=first_ms, last_ms=last_ms))
            rows = _without(rows, stored.rename_columns(["source", "seq"]))
    return rows, engine_time, ranks, bool(held)


def _numbered(rows: pa.Table) -> pa.Table:
    return rows.select(["source", "seq"]).append_column("row", pa.arange(0, len(rows)))


def _without_repeats(rows: pa.Table) -> pa.Table:
    firsts = _numbered(rows).group_by(["source", "seq"], use_threads=False).aggregate([("row", "min")])
    return rows.take(firsts["row_min"])


def _without(rows: pa.Table, stored: pa.Table) -> pa.Table:
    if not len(rows) or not len(stored):
        return rows
    return rows.take(_numbered(rows).join(stored, ["source", "seq"], join_type="left anti", use_threads=False)["row"])


def string_literal(text: str) -> str:
    """A string constant that holds nothing which ClickHouse, or the driver before it, could take for syntax."""
    return "'" + re.sub(rb"[^\w.-]", lambda found: b"\\x%02x" % found[0][0], text.encode()).decode() + "'"


def _define(ranges: list[Range]) -> str:
    sources, lows, highs = zip(*ranges, strict=True)
    return (
        f"[{','.join(map(string_literal, sources))}] AS sources, "
        f"{list(lows)}::Array(UInt64) AS lows, {list(highs)}::Array(UInt64) AS highs"
    )


def statement_sized(items: Iterable[Item], size_bytes: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Groups of `items`, each of which one statement can spell out."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_bytes(item)
        if size > _LITERAL_BYTES or len(group) == _MOST_ITEMS:
            yield group
            group, size = [], 0
    if group:
        yield group
