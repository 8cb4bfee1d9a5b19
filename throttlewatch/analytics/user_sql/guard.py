"""Runs users' SQL: one read-only query over our tables, bounded in time, memory, rows and concurrency."""

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.user_sql.allow_list import ONLY_SELECT, TABLES, QueryRefused, check_tree, read_catalog

__all__ = ["TABLES", "QueryBusy", "QueryRefused", "QueryResult", "check_query", "run_query"]

MAX_QUERY_BYTES = 64 * 1024
MAX_MEMORY_BYTES = 2 * 2**30
MAX_RESULT_BYTES = 512 * 2**20
MAX_CONCURRENT = 2
LONGEST_WAIT_SECONDS = 5

_UNKNOWN_FUNCTION, _TIMEOUT, _TOO_SLOW, _MEMORY, _TOO_MANY_BYTES = 46, 159, 160, 241, 396
_PARSER_NOISE = re.compile(r"[:. ]*(?:Expected one of: .{200}|In scope SELECT formatQuery).*", re.DOTALL)
_slots = threading.BoundedSemaphore(MAX_CONCURRENT)


class QueryBusy(ThrottlewatchError):
    """Too many users' queries are running."""


@dataclass(frozen=True)
class QueryResult:
    """Cells are JSON values, with times as ISO 8601 text. `truncated` means that there were more rows."""

    columns: list[str]
    types: list[str]
    rows: list[list[Any]]
    truncated: bool
    seconds: float


def check_query(store: EventStore, sql: str) -> tuple[str, set[str]]:
    """The engine's own spelling of `sql`, which is what was checked and what may run, and its parameters' names."""
    if len(sql.encode(errors="replace")) > MAX_QUERY_BYTES:  # First, as a reader may have cut it in mid-character.
        raise QueryRefused(f"the query is longer than the limit of {MAX_QUERY_BYTES // 1024} KiB")
    try:
        sql.encode()
    except UnicodeError:
        raise QueryRefused("the query is not valid UTF-8") from None
    if not sql.strip():
        raise QueryRefused("the query is empty")
    try:
        [(canonical, tree)] = store.query(
            "SELECT formatQuery({sql:String}) AS canonical, parseQueryToJSON(canonical)",
            {"sql": sql.removeprefix("\ufeff")},
        )
    except StoreUnavailable:
        raise
    except StoreError as error:
        if error.code == _UNKNOWN_FUNCTION:
            raise StoreError("SQL queries need ClickHouse 26.8 or newer") from None
        if "does not support JSON serialization" in str(error):
            raise QueryRefused(ONLY_SELECT) from None
        raise QueryRefused(_PARSER_NOISE.sub("", str(error))) from None
    try:
        return canonical, check_tree(msgspec.json.decode(tree), read_catalog(store))
    except RecursionError:
        raise QueryRefused("the query is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError, TypeError):
        raise QueryRefused("the query holds text that is not UTF-8; write bytes with unhex()") from None


def run_query(
    store: EventStore,
    sql: str,
    parameters: Mapping[str, Any] | None = None,
    *,
    max_rows: int = 10_000,
    seconds: float = 30,
    queued: bool = True,
) -> QueryResult:
    """Raises `QueryRefused` for a fault of the query, `QueryBusy` or `StoreUnavailable`.

    Alert rules pass `queued=False`, so that people's queries cannot hold them up.
    """
    limits = {
        "readonly": 1,
        "limit": max_rows + 1,
        "max_execution_time": seconds,
        "max_memory_usage": MAX_MEMORY_BYTES,
        "max_result_bytes": MAX_RESULT_BYTES,
        "max_threads": max(1, (os.cpu_count() or 1) // 2),
        "max_bytes_ratio_before_external_group_by": 0,
        "max_bytes_ratio_before_external_sort": 0,
        "output_format_json_quote_64bit_integers": 0,
        "output_format_json_validate_utf8": 1,
        "date_time_output_format": "iso",
    }
    settings = ", ".join(f"{name} = {value!r}" for name, value in limits.items())
    with _slot(queued):
        started = time.perf_counter()
        canonical, wanted = check_query(store, sql)
        values = {name: value for name, value in (parameters or {}).items() if name in wanted}
        try:
            with store.client() as client:
                answer = client.raw_query(f"{canonical}\nFORMAT JSONCompact SETTINGS {settings}", values or None)
        except StoreUnavailable:
            raise
        except StoreError as error:
            raise QueryRefused(_cause(error, seconds)) from None
    result = msgspec.json.decode(answer)
    if "exception" in result:
        raise QueryRefused(result["exception"])
    return QueryResult(
        columns=[column["name"] for column in result["meta"]],
        types=[column["type"] for column in result["meta"]],
        rows=result["data"][:max_rows],
        truncated=len(result["data"]) > max_rows,
        seconds=time.perf_counter() - started,
    )


@contextmanager
def _slot(queued: bool) -> Iterator[None]:
    if queued and not _slots.acquire(timeout=LONGEST_WAIT_SECONDS):
        raise QueryBusy(f"{MAX_CONCURRENT} other queries are running; try again shortly")
    try:
        yield
    finally:
        if queued:
            _slots.release()


def _cause(error: StoreError, seconds: float) -> str:
    if error.code in (_TIMEOUT, _TOO_SLOW):
        return f"the query ran past its limit of {seconds:g} s; narrow its time range"
    if error.code == _MEMORY:
        return f"the query needs more than its {MAX_MEMORY_BYTES // 2**30} GiB of memory; narrow its time range"
    if error.code == _TOO_MANY_BYTES:
        return f"the result is larger than {MAX_RESULT_BYTES // 2**20} MiB; select fewer rows or columns"
    return str(error)
