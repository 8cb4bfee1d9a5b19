"""The durable queue of events that another reporter may have too. No count includes them while they wait."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.batch import TABLES
from throttlewatch.analytics.writing.matching import OBSERVED_SECONDS, TOLERANCE
from throttlewatch.analytics.writing.reporters import (
    LIMITER,
    MAY_BE_RELAYED,
    RANK_SQL,
    RANKS,
    rank_of,
)
from throttlewatch.events import Origin, Rejection, Snapshot, decoder, encode_lines
from throttlewatch.times import to_milliseconds

HOLD_SECONDS = 3
"""A limiter that keeps up has reported a refusal in less than this."""
_FRESH_SECONDS = 2

KINDS: dict[str, Any] = {TABLES[kind]: kind for kind in (Rejection, Snapshot)}
HELD = "held_events FINAL WHERE is_held"
MARK_SQL = "substringIndex(path, '/', -1)"
MAY_MATCH_SQL = f"enforced AND origin != 'replay' AND ({RANK_SQL} = {LIMITER} OR match(policy, '{MAY_BE_RELAYED}'))"
PLAIN_READ = {"optimize_use_projections": 0}


class ReportedEvent(msgspec.Struct, gc=False):
    """As its reporter gave it. `elsewhere` is what a stored snapshot has given up of its requests and refusals."""

    event: Any
    origin: Origin
    held_at: float = 0
    elsewhere: tuple[int, int] | None = None


def between(start: datetime, end: datetime, time: str = "ts") -> str:
    first, last = (f"fromUnixTimestamp64Milli({to_milliseconds(moment)}, 'UTC')" for moment in (start, end))
    return f"{time} BETWEEN {first} AND {last}"


def hold_contested(
    store: EventStore, table: str, rows: pa.Table, now: float, ranks_near: set[int], has_held: bool
) -> pa.Table:
    """Hold the rows that another reporter has, or may yet send. Returns the rest."""
    sources = rows["source"].unique().to_pylist()
    ranks = set(map(rank_of, sources))
    is_live = "live" in rows["origin"].unique().to_pylist()
    if table not in KINDS or not (len(ranks | ranks_near) > 1 or has_held or (is_live and any(ranks))):
        return rows
    is_of = [
        pc.field("source").isin(pa.array([s for s in sources if rank_of(s) == rank], pa.string())) for rank in RANKS
    ]
    may_match, mark = pc.field("requests").is_valid(), pc.field("service")
    if table == "rejections":
        is_relayed = pc.match_substring_regex(pc.field("policy"), MAY_BE_RELAYED)
        may_match = pc.field("enforced") & (is_of[LIMITER] | is_relayed)
        mark = pc.replace_substring_regex(pc.field("path"), "(?s)^.*/", "")
    may_match &= pc.field("origin") != "replay"
    contested = pc.scalar(False)
    for rank in ranks:
        if len(own := rows.filter(is_of[rank] & may_match)):
            is_expected, marks = _other_reporters(store, table, rank, own, now, has_held)
            waits = mark.isin(pa.array(marks, pa.string())) | ((pc.field("origin") == "live") & pc.scalar(is_expected))
            contested |= is_of[rank] & may_match & waits
    if not len(found := rows.filter(contested)):
        return rows
    kind = KINDS[table]
    columns = found.select(kind.__struct_fields__[1:]).to_pylist(maps_as_pydicts="lossy")
    origins = found["origin"].to_pylist()
    hold(store, [ReportedEvent(kind(1, **row), origin, now) for row, origin in zip(columns, origins, strict=True)])
    return rows.filter(~contested)


def _other_reporters(
    store: EventStore, table: str, rank: int, rows: pa.Table, now: float, has_held: bool
) -> tuple[bool, list[str]]:
    """Whether a better reporter has run lately, and the marks of other reporters' events near these rows."""
    first, last = pc.min_max(rows["ts"]).as_py().values()
    age = now - first.timestamp() - (pc.max(rows["seconds"]).as_py() if table == "snapshots" else 0)
    is_fresh = rank == LIMITER and age < _FRESH_SECONDS  # Whatever was held has waited for these.
    others = f"{RANK_SQL} IN {[other for other in RANKS if other != rank]}"
    if table == "rejections":
        near = between(first - TOLERANCE, last + TOLERANCE)
        waited = f"(source, seq) IN (SELECT source, seq FROM held_events WHERE kind = '{table}' AND origin = 'live')"
        marks = f"SELECT {MARK_SQL} AS mark FROM rejections WHERE {near} AND {others} AND {MAY_MATCH_SQL}"
        marks += f" AND NOT {waited}" * (is_fresh and has_held)
    else:
        near = between(first - timedelta(seconds=60 if rank else OBSERVED_SECONDS - 1), last + timedelta(minutes=1))
        marks = f"SELECT service AS mark FROM snapshots WHERE {near} AND {others} AND origin != 'replay'"
    if has_held and not is_fresh:
        marks += f" UNION ALL SELECT mark FROM {HELD} AND kind = '{table}' AND {near} AND {others}"
    expected = f"SELECT 1 FROM heartbeats WHERE ts > {int(now) - 86_400} AND origin = 'live' AND {RANK_SQL} < {rank}"
    sql = f"SELECT {f'EXISTS({expected})' if rank else 0}, groupUniqArray(mark) FROM ({marks})"
    [(is_expected, found)] = store.query(sql, settings=PLAIN_READ)
    if found and table == "snapshots":
        linked = read_links(store, first, last)
        found += [a for link in linked for a, b in (link, link[::-1]) if b in found]
        # Refusals that wait may be about to link two services.
        waiting = f"SELECT DISTINCT JSONExtractString(event, 'service') FROM {HELD} AND kind = 'rejections' AND {near}"
        found += [service for (service,) in store.query(waiting)] if has_held else []
    return bool(is_expected), found


def read_links(store: EventStore, start: datetime, end: datetime) -> list[tuple[str, str]]:
    """Each observer's service, and another that it stands before, by the matches of that time or the day before."""
    during = between(start - timedelta(hours=25), end + timedelta(minutes=1), "toStartOfHour(ts)")
    return store.query(
        f"SELECT service, partner_service FROM matched_refusals WHERE {during} AND service != partner_service "
        "GROUP BY ALL"
    )


def hold(store: EventStore, events: Iterable[ReportedEvent], *, is_held: bool = True) -> None:
    rows = []
    for each in events:
        event = each.event
        row: dict[str, Any] = {"kind": TABLES[type(event)], "ts": f"{event.ts.timestamp():.3f}", "origin": each.origin}
        row |= {"source": event.source, "seq": event.seq, "is_held": is_held}
        if is_held:
            mark = event.path.rpartition("/")[2] if type(event) is Rejection else event.service
            row |= {"mark": mark, "held_at": each.held_at, "event": msgspec.json.encode(event).decode()}
        rows.append(row)
    if rows:
        store.insert("held_events", encode_lines(rows))


def read_held(store: EventStore, limit: int) -> list[ReportedEvent]:
    """Rejections first, since snapshots are settled by them."""
    sql = f"SELECT event, origin, held_at FROM {HELD} ORDER BY kind, ts LIMIT {limit:d}"
    return [ReportedEvent(decoder.decode(event), origin, held_at) for event, origin, held_at in store.query(sql)]


def read_stored(store: EventStore, table: str, condition: str) -> Sequence[ReportedEvent]:
    kind, given_up = KINDS[table], "0, 0"
    columns = {name: f"`{name}`" for name in kind.__struct_fields__[1:]}
    if kind is Snapshot:
        columns |= {name: f"{name} + {name}_elsewhere" for name in ("requests", "rejected")}
        given_up = "requests_elsewhere, rejected_elsewhere"
    sql = f"SELECT {', '.join(columns.values())}, origin, {given_up} FROM {table} WHERE {condition}"
    rows = store.query(f"{sql} ORDER BY stored_at, source, seq", settings=PLAIN_READ)
    return [ReportedEvent(kind(1, *row[:-3]), row[-3], 0, row[-2:]) for row in rows]
