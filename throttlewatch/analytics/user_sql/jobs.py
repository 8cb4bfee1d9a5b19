"""A checked query with its limits, and the ways in which it is stopped."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.user_sql.errors import QueryCancelled

TIMEOUT, MEMORY_LIMIT, TOO_MANY_BYTES = 159, 241, 396
"""ClickHouse's error codes, which we also give when we stop a query ourselves."""
POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.5  # For the engine to stop the query itself, which is cheaper.

caller_left: ContextVar[threading.Event | None] = ContextVar("caller_left", default=None)


@dataclass(frozen=True)
class Job:
    """`parameters` are written as in ClickHouse's HTTP interface."""

    sql: str
    format_name: str
    parameters: Mapping[str, str]
    settings: Mapping[str, object]
    seconds: float
    memory_bytes: int
    result_bytes: int


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Users' queries that run in this context are over as soon as `event` is set."""
    token = caller_left.set(event)
    try:
        yield
    finally:
        caller_left.reset(token)


def check_wanted(store: EventStore) -> None:
    if store.stopping.is_set():
        raise QueryCancelled("the query was cancelled, because Throttlewatch is stopping")
    if (event := caller_left.get()) and event.is_set():
        raise QueryCancelled("the query was cancelled")


def while_wanted(store: EventStore, seconds: float) -> Iterator[None]:
    """Loop over this to wait for a query. It never ends, but raises once the query is late or cancelled."""
    deadline = time.monotonic() + seconds + _GRACE_SECONDS
    while time.monotonic() < deadline:
        check_wanted(store)
        yield
    raise StoreError("the query ran past its time limit", TIMEOUT)
