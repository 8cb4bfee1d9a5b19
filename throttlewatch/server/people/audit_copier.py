"""Keeps the audit's copy in ClickHouse up to date."""

import logging
import threading

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.admin.audit_copy import copy_audit
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.state.database import StateDatabase

log = logging.getLogger("throttlewatch")

_EVERY_SECONDS = 2


class AuditCopier:
    def __init__(self, state: StateDatabase, store: EventStore) -> None:
        self._state, self._store = state, store
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="audit-copier")

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        failing = False
        while not self._stopping.wait(_EVERY_SECONDS):
            try:
                copy_audit(self._state, self._store)
                failing = False
            except ThrottlewatchError as error:
                if not failing:
                    log.warning("the audit will be copied to ClickHouse later: %s", error)
                failing = True
