"""The record of which parts of which logs have been imported, and of the refusals that nginx logs twice."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.analytics.writing.maintenance import delete_rows
from throttlewatch.events import encode_lines


class Piece(Struct, frozen=True):
    """Consecutive lines of a log that were imported together.

    `id` is a hash of their `size` characters and of the `parent` piece's id. `marks` has a short checksum of each
    line. The sources of its events are named after `stem`, and `terms` are the options that it was read under.
    `borrowed` has the ranges of its lines that gave no events, because an overlapping log had given them.
    """

    log: str = ""
    id: str = ""
    parent: str = ""
    first_record: int = 0
    records: int = 0
    size: int = 0
    first_mark: str = ""
    stem: str = ""
    next_seq: int = 0
    terms: str = ""
    followed: bool = False
    service: str = ""
    first_second: int = 0
    last_second: int = 0
    borrowed: list[tuple[int, int]] = []
    marks: str = ""


class LoggedRefusal(Struct, gc=False):
    """One of nginx's two logs showing what may be a refusal. `partner` is the other log's `line_id` for it.

    `counted` says that a snapshot counts it as refused. `source` and `seq` name what a partner replaces: an access
    line's rejection, or the two snapshots, from `seq` on, that count an error line. A `seq` of -1 names nothing.

    The rest is what the other log lacks. An error line has the `policy`, and its rejection is `rejection_seq` of
    `source`. If that is `deferred`, the access line writes it; `method` and `path` are kept in case none comes.
    """

    in_error_log: bool
    second: int
    request: int
    log: str
    line_id: str
    status: int
    counted: bool = False
    source: str = ""
    seq: int = -1
    partner: str = ""
    rejection_seq: int = -1
    deferred: bool = False
    policy: str = ""
    method: str = ""
    path: str = ""
    ip: str = ""
    forwarded_for: str = ""
    user_agent: str = ""
    request_id: str = ""


class Retraction(Struct):
    """Rows that a better account of the same refusals replaces."""

    rejections: bool
    source: str
    seqs: list[int]


_PIECE_COLUMNS = ", ".join(Piece.__struct_fields__[:-1])
_REFUSAL_COLUMNS = ", ".join(LoggedRefusal.__struct_fields__)


class LogLedger:
    def __init__(self, store: EventStore) -> None:
        self._store = store

    def open(self) -> None:
        """Start the engine and migrate now, and not at the first question."""
        self._store.value("SELECT 1")

    def first_pieces(self, marks: Sequence[str]) -> list[Piece]:
        """The first pieces that may begin with one of these, with no `marks`. A lone line may have been unfinished."""
        return self._pieces("first_record = 0 AND (has({marks:Array(String)}, first_mark) OR records = 1)", marks=marks)

    def pieces(self, log: str, start: int, end: int) -> list[Piece]:
        """A log's pieces that begin in a range of its records, with no `marks`."""
        return self._pieces(
            "log = {log:String} AND first_record BETWEEN {start:UInt64} AND {end:UInt64}", log=log, start=start, end=end
        )

    def contemporaries(self, service: str, spans: Sequence[tuple[int, int]], own: Mapping[str, int]) -> list[Piece]:
        """A service's pieces in some ranges of seconds, but for those of each `own` stem before the given record."""
        during = " OR ".join(f"(last_second >= {start} AND first_second <= {end})" for start, end in spans)
        return self._pieces(
            f"service = {{service:String}} AND ({during}) "
            "AND first_record >= arrayElement({ends:Array(UInt64)}, indexOf({stems:Array(String)}, stem))",
            f"{_PIECE_COLUMNS}, marks",
            service=service,
            stems=list(own),
            ends=list(own.values()),
        )

    def _pieces(self, condition: str, columns: str = _PIECE_COLUMNS, **parameters: object) -> list[Piece]:
        rows = self._store.query(f"SELECT DISTINCT {columns} FROM log_pieces WHERE {condition}", parameters)
        return [Piece(*row) for row in rows]

    def marks(self, piece: Piece) -> str:
        return str(
            self._store.value(
                "SELECT any(marks) FROM log_pieces WHERE first_record = {first:UInt64} AND id = {id:String}",
                {"first": piece.first_record, "id": piece.id},
            )
        )

    def unpaired(self, in_error_log: bool, start: int, end: int, lag: int) -> list[LoggedRefusal]:
        """One side's refusals, in a range of seconds, that have no partner. Partners are at most `lag` apart."""
        bounds = {"side": in_error_log, "start": start, "end": end, "lag": lag}
        own = "FROM log_refusals WHERE in_error_log = {side:Bool} AND second BETWEEN {start:Int64} AND {end:Int64}"
        other = (
            "FROM log_refusals WHERE in_error_log != {side:Bool} "
            "AND second BETWEEN {start:Int64} - {lag:Int64} AND {end:Int64} + {lag:Int64}"
        )
        if not self._store.query(f"SELECT 1 {own} LIMIT 1", bounds):
            return []
        rows = self._store.query(
            f"""SELECT DISTINCT {_REFUSAL_COLUMNS} {own}
                AND line_id NOT IN (SELECT partner {other}) AND partner NOT IN (SELECT line_id {other})
                ORDER BY second, line_id""",
            bounds,
        )
        return [LoggedRefusal(*row) for row in rows]

    def is_seen_at_other_times(self, log: str) -> bool:
        """Whether nginx's other log shows this log's refused requests on the same day, yet none has been paired."""
        [(side, start, end)] = self._store.query(
            "SELECT any(in_error_log), min(second), max(second) FROM log_refusals WHERE log = {log:String}",
            {"log": log},
        )
        seen, paired = self._store.query(
            """SELECT countIf(log != {log:String} AND in_error_log != {side:Bool}), countIf(partner != '')
               FROM log_refusals WHERE second BETWEEN {start:Int64} - 86400 AND {end:Int64} + 86400
               AND request IN (SELECT request FROM log_refusals WHERE log = {log:String} LIMIT 10000)""",
            {"log": log, "side": side, "start": start, "end": end},
        )[0]
        return bool(seen and not paired)

    def add(self, piece: Piece, refusals: Sequence[LoggedRefusal]) -> None:
        """Adding the same again changes no answer."""
        if refusals:
            self._store.insert("log_refusals", encode_lines(refusals))
        self._store.insert("log_pieces", msgspec.json.encode(piece))

    def stems(self, log: str) -> list[str]:
        rows = self._store.query("SELECT DISTINCT stem FROM log_pieces WHERE log = {log:String}", {"log": log})
        return [stem for (stem,) in rows]

    def matched(self, log: str) -> int:
        """How many of its refusals are stored as a limiter reported them."""
        own = "substringIndex(source, ':', -1) IN (SELECT stem FROM log_pieces WHERE log = {log:String})"
        return int(self._store.value(f"SELECT count() FROM matched_refusals WHERE {own}", {"log": log}))

    def forget(self, log: str) -> None:
        for table in ("log_refusals", "log_pieces"):
            delete_rows(self._store, table, f"log = {string_literal(log)}")


def has_rows(store: EventStore, *, replayed: bool) -> bool:
    """Whether there are rejections or snapshots from a replay, or else whether there are any from elsewhere."""
    origin = f"origin {'=' if replayed else '!='} 'replay'"
    return any(store.query(f"SELECT 1 FROM {table} WHERE {origin} LIMIT 1") for table in ("snapshots", "rejections"))


def replayed_requests(store: EventStore) -> dict[str, dict[int, int]]:
    """For each replay's source, its requests by minute. One that was killed early may have none."""
    rows = store.query(
        """SELECT source, groupArray(minute), groupArray(asked) FROM (
               SELECT source, intDiv(toUInt32(ts), 60) AS minute, sum(requests) AS asked
               FROM traffic WHERE origin = 'replay' GROUP BY ALL
           ) GROUP BY source"""
    )
    sources = store.query("SELECT DISTINCT source FROM rejections WHERE origin = 'replay'")
    return {source: {} for (source,) in sources} | {source: dict(zip(*pair, strict=True)) for source, *pair in rows}
