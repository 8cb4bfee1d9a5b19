"""Runs users' SQL: one read-only statement over our tables, bounded in time, memory, rows and concurrency."""

import os
import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from clickhouse_connect.driver.binding import format_bind_value

from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.user_sql import jobs
from throttlewatch.analytics.user_sql.allow_list import TABLES
from throttlewatch.analytics.user_sql.errors import QueryBusy, QueryCancelled, QueryRefused
from throttlewatch.analytics.user_sql.on_server import run_on_server
from throttlewatch.analytics.user_sql.sandbox.pool import run_in_sandbox
from throttlewatch.analytics.user_sql.sandbox.snapshots import with_rows, without_rows
from throttlewatch.analytics.user_sql.statements import Statement, read_statement
from throttlewatch.state.people_records import Actor

__all__ = [
    "TABLES",
    "QueryBusy",
    "QueryCancelled",
    "QueryRefused",
    "QueryResult",
    "check_query",
    "run_query",
    "tables_for",
]

MAX_QUERY_BYTES = 64 * 1024
MAX_SECONDS = 30
MAX_MEMORY_BYTES = 2 * 2**30
MAX_RESULT_BYTES = 512 * 2**20
MAX_CONCURRENT = 2
LONGEST_WAIT_SECONDS = 5

_TOO_SLOW, _UNKNOWN_ERROR = 160, 1002
_NOT_READ_AS_A_TIME = {6, 38, 41, 53}
_ECHO = re.compile(r"[.:]? [Ii]n (?:scope|query) (?:SELECT|WITH) .*(?=\([A-Z_]+\)$)", re.DOTALL)
_JSON = {"output_format_json_quote_64bit_integers": 0, "output_format_json_validate_utf8": 1}
_VALUE_BYTES, _CONTAINER_BYTES = 48, 400  # What each costs once it is a Python object, and is written out again.
_slots = threading.BoundedSemaphore(MAX_CONCURRENT)


@dataclass(frozen=True)
class QueryResult:
    """Cells are JSON values, with times as ISO 8601 text. `truncated` means that there were more rows."""

    columns: list[str]
    types: list[str]
    rows: list[list[Any]]
    truncated: bool
    seconds: float


class _Answer(msgspec.Struct):
    meta: list[dict[str, str]]
    data: list[msgspec.Raw]
    exception: str | None = None


def tables_for(actor: Actor) -> tuple[str, ...]:
    return (*TABLES, "audit") if actor.may("admin") else TABLES


def check_query(store: EventStore, sql: str, tables: Collection[str] = TABLES) -> tuple[str, set[str]]:
    """The engine's normalized form of `sql`, which is what was checked and what may run, and its parameters' names."""
    statement = read_statement(store, sql, tables, MAX_QUERY_BYTES)
    return statement.sql, statement.names.parameters


def run_query(
    store: EventStore,
    sql: str,
    parameters: Mapping[str, Any] | None = None,
    *,
    tables: Collection[str] = TABLES,
    max_rows: int = 10_000,
    max_bytes: int = MAX_QUERY_BYTES,
    seconds: float | None = None,
    queued: bool = True,
) -> QueryResult:
    """Raises `QueryRefused` for a fault of the query, `QueryBusy`, `QueryCancelled` or `StoreUnavailable`.

    Alert rules pass `queued=False`, so that people's queries cannot hold them up.
    """
    values = {name: format_bind_value(value) for name, value in (parameters or {}).items()}
    with slot(store, queued):
        started = time.perf_counter()
        statement = replace(read_statement(store, sql, tables, max_bytes), format_name="JSONCompact")
        limit = 0 if statement.sql.startswith("EXPLAIN") else max_rows + 1  # It would show in the plan.
        settings = {**_JSON, "date_time_output_format": "iso", "limit": limit}
        answer = _decode(execute(store, statement, tables, values, settings, seconds))
        rows = [msgspec.json.decode(row) for row in answer.data[:max_rows]]  # One by one, so other threads get turns.
    return QueryResult(
        columns=[column["name"] for column in answer.meta],
        types=[column["type"] for column in answer.meta],
        rows=rows,
        truncated=len(answer.data) > max_rows,
        seconds=time.perf_counter() - started,
    )


def execute(
    store: EventStore,
    statement: Statement,
    tables: Collection[str],
    parameters: Mapping[str, str],
    settings: Mapping[str, object],
    seconds: float | None = None,
) -> bytes:
    """The result in the statement's format. Our limits win over `settings`."""
    seconds, names = seconds or MAX_SECONDS, statement.names
    limits = {
        "max_execution_time": seconds,
        "max_memory_usage": MAX_MEMORY_BYTES,
        "max_result_bytes": MAX_RESULT_BYTES,
        "max_threads": max(1, (os.cpu_count() or 1) // 2),
        "max_bytes_ratio_before_external_group_by": 0,
        "max_bytes_ratio_before_external_sort": 0,
        # At 1, the list of settings would tell a driver that it may send none.
        "readonly": 2 if names.system_tables == {"settings"} else 1,
    }
    wanted = {name: value for name, value in parameters.items() if name in names.parameters}

    def run(sql: str) -> bytes:
        job = jobs.Job(
            sql, statement.format_name, wanted, {**settings, **limits}, seconds, MAX_MEMORY_BYTES, MAX_RESULT_BYTES
        )
        if names.system_tables:
            return run_in_sandbox(without_rows(store, tables), job)
        return run_on_server(store, job) if store.url else run_in_sandbox(with_rows(store, names.tables), job)

    try:
        try:
            return run(statement.sql)
        except StoreError as error:
            if error.code not in _NOT_READ_AS_A_TIME or (fixed := statement.with_times_parsed()) == statement:
                raise
            return run(fixed.sql)
    except StoreUnavailable:
        raise
    except StoreError as error:
        raise _refusal(error, seconds) from None


@contextmanager
def slot(store: EventStore, queued: bool = True) -> Iterator[None]:
    """A person's query always takes its turn, even as part of a rule's backtest."""
    if not queued and not jobs.caller_left.get():
        yield
        return
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while not _slots.acquire(timeout=jobs.POLL_SECONDS):
        jobs.check_wanted(store)
        if time.monotonic() >= deadline:
            raise QueryBusy(f"{MAX_CONCURRENT} other queries are running; try again shortly")
    try:
        yield
    finally:
        _slots.release()


def _decode(text: bytes) -> _Answer:
    """Small text can stand for many objects, so their size is reckoned before they are made."""
    if text.count(b",") * _VALUE_BYTES + (text.count(b"[") + text.count(b"{")) * _CONTAINER_BYTES > MAX_MEMORY_BYTES:
        raise QueryRefused(
            f"the result needs more than its {MAX_MEMORY_BYTES // 2**30} GiB of memory; select fewer rows or columns",
            jobs.MEMORY_LIMIT,
        )
    answer = msgspec.json.decode(text, type=_Answer)
    if answer.exception:
        raise QueryRefused(answer.exception, _UNKNOWN_ERROR)
    return answer


def _refusal(error: StoreError, seconds: float) -> QueryRefused:
    late = f"the query ran past its limit of {seconds:g} s; narrow its time range"
    causes: dict[int | None, str] = {
        jobs.TIMEOUT: late,
        _TOO_SLOW: late,
        jobs.MEMORY_LIMIT: (
            f"the query needs more than its {MAX_MEMORY_BYTES // 2**30} GiB of memory; narrow its time range"
        ),
        jobs.TOO_MANY_BYTES: f"the result is larger than {MAX_RESULT_BYTES // 2**20} MiB; select fewer rows or columns",
    }
    return QueryRefused(causes.get(error.code) or _ECHO.sub(". ", str(error)), error.code or _UNKNOWN_ERROR)
