"""Keeps sandboxes between queries, since starting one takes longer than most queries do."""

import atexit
import threading
from weakref import WeakSet

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.user_sql.jobs import Job
from throttlewatch.analytics.user_sql.sandbox.process import Sandbox
from throttlewatch.analytics.user_sql.sandbox.snapshots import Contents

_MAX_IDLE = 2
_KEEP_SNAPSHOT_SECONDS = 3
"""A run of queries, such as a backtest, shares one while no row changes. Erased rows stay on disk until it goes."""

_lock = threading.Lock()
_idle: dict[Sandbox, threading.Timer] = {}
_stores: WeakSet[EventStore] = WeakSet()


def run_in_sandbox(wanted: Contents, job: Job) -> bytes:
    sandbox = _take(wanted)
    try:
        if not _serves(sandbox, wanted):
            sandbox.open(wanted)
        return sandbox.run(job)
    finally:
        _give_back(sandbox)


def start_sandbox() -> None:
    """For a query that will come soon. It loads its engine meanwhile."""
    if not _idle:
        _give_back(Sandbox())


def _serves(sandbox: Sandbox, wanted: Contents) -> bool:
    return sandbox.contents is not None and sandbox.contents.serves(wanted)


def _take(wanted: Contents) -> Sandbox:
    with _lock:
        if wanted.store not in _stores:
            _stores.add(wanted.store)
            wanted.store.on_close.callback(_close_snapshots_of, wanted.store)
        for sandbox in sorted(_idle, key=lambda each: not _serves(each, wanted)):
            _idle.pop(sandbox).cancel()
            if sandbox.alive:
                return sandbox
            sandbox.kill()
    return Sandbox()


def _give_back(sandbox: Sandbox) -> None:
    with _lock:
        if sandbox.reusable and len(_idle) < _MAX_IDLE:
            timer = _idle[sandbox] = threading.Timer(_KEEP_SNAPSHOT_SECONDS, _close_if_idle, [sandbox])
            timer.daemon = True
            timer.start()
            return
    sandbox.kill()


def _close_if_idle(sandbox: Sandbox) -> None:
    with _lock:
        if sandbox in _idle:
            sandbox.close()


def _close_snapshots_of(store: EventStore) -> None:
    with _lock:
        _stores.discard(store)
        for sandbox, timer in _idle.items():
            if sandbox.contents and sandbox.contents.store is store:
                timer.cancel()
                sandbox.close()


@atexit.register
def _kill_idle() -> None:
    with _lock:
        while _idle:
            _idle.popitem()[0].kill()
