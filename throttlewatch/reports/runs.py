"""Makes each report when it is due. A run is noted in the transaction that queues it, so it is queued exactly once."""

import logging
import time
import uuid
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.reading import AlertReader
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.notify import outbox
from throttlewatch.notify.document import Document
from throttlewatch.notify.report import ReportNotification
from throttlewatch.reports import content
from throttlewatch.reports.settings import ReportSettings, ScheduledReport
from throttlewatch.state import StateUnavailable
from throttlewatch.state.leadership import Term
from throttlewatch.state.tables import checkpoints
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS, iso, to_time

SETTLE_MS = 15 * SECOND_MS
"""For the last snapshots of a report's period to be stored."""
RECOVERY_MS = 20 * SECOND_MS
"""After a start or a fault, for limiters to send what they have spooled."""
PATIENCE_MS = 10 * MINUTE_MS
"""For how long a report waits for a fault to end, before its receivers are told."""
_CHECKPOINT, _RUNS_REMEMBERED = "reports", 200

log = logging.getLogger(__name__)


class _ReportProgress(msgspec.Struct):
    schedule: str
    until_ms: int
    """No run at or before this time is due."""
    sent_ms: list[int] = []
    is_known_late: bool = False


class _ReportsProgress(msgspec.Struct):
    by_name: dict[str, _ReportProgress] = {}


class ReportRunner:
    """For one thread at a time. `is_complete` says whether events are being stored without delay."""

    def __init__(
        self,
        store: EventStore,
        settings: ReportSettings,
        alerts: AlertReader,
        is_complete: Callable[[], bool],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Raises `ConfigError` for a report that could never be made or sent."""
        content.check_receivers(settings)
        content.check_queries(settings, store)
        self._store, self._settings, self._alerts = store, settings, alerts
        self._is_complete, self._clock = is_complete, clock
        self._disturbed_at_ms = self._now_ms()
        self._waiting_since_ms: dict[str, int] = {}
        self.every_seconds = 5 if settings.reports else 3600  # With none, only removed ones are to be forgotten.

    def run_due(self, term: Term) -> None:
        """Raises `StateUnavailable`, `LeadershipLost`."""
        with term.state.reading() as db:
            saved = checkpoints.load(db, _CHECKPOINT, _ReportsProgress) or _ReportsProgress()
        now_ms, reports = self._now_ms(), self._settings.reports
        progress = _ReportsProgress(
            {name: _resumed(saved.by_name.get(name), reports[name], now_ms) for name in reports}
        )
        if progress != saved:
            with term.writing() as db:
                checkpoints.save(db, _CHECKPOINT, progress)
        self._disturbed_at_ms = min(self._disturbed_at_ms, now_ms)
        if now_ms - self._disturbed_at_ms < RECOVERY_MS:
            return
        for name, report in reports.items():
            own, due_ms = progress.by_name[name], report.schedule.latest(now_ms - SETTLE_MS)
            if due_ms <= own.until_ms or due_ms in own.sent_ms:
                self._waiting_since_ms.pop(name, None)
            elif document := self._make(name, own, due_ms):
                self._queue(term, progress, document, due_ms)

    def _make(self, name: str, own: _ReportProgress, due_ms: int) -> Document | None:
        """One report stands for all the runs that were missed. None if there is nothing to send yet."""
        report, now_ms = self._settings.reports[name], self._now_ms()
        document = content.outline(name, report, report.schedule.latest(own.until_ms), due_ms)
        since_ms = self._waiting_since_ms[name] = min(self._waiting_since_ms.get(name, now_ms), now_ms)
        is_overdue = now_ms - since_ms >= PATIENCE_MS
        if not self._is_complete():
            if not is_overdue:
                self._disturbed_at_ms = now_ms
                return None
            document.warnings.append("The pipeline has a fault, so recent events may be missing. See the Health page.")
        try:
            content.fill(document, report, self._store, self._alerts)
        except StateUnavailable:
            raise
        except StoreUnavailable as error:
            self._disturbed_at_ms = now_ms
            if not is_overdue:
                return None
            del self._waiting_since_ms[name]
            warning = f"It will be sent once ClickHouse is available: {error}"
            return None if own.is_known_late else replace(document, status="delayed", warnings=[warning], tables=[])
        except Exception as error:
            is_expected = isinstance(error, ThrottlewatchError)
            if not self._store.stopping.is_set():
                log.warning("the report %s failed: %s", name, error, exc_info=not is_expected)
            cause = str(error) if is_expected else f"{type(error).__name__}; the server's log has the traceback"
            document = replace(document, status="failed", warnings=[f"It could not be made: {cause}"], tables=[])
        return None if self._store.stopping.is_set() else document

    def _queue(self, term: Term, progress: _ReportsProgress, document: Document, due_ms: int) -> None:
        name, own = document.name, progress.by_name[document.name]
        progress.by_name[name] = (
            replace(own, is_known_late=True)
            if document.status == "delayed"
            else _ReportProgress(own.schedule, due_ms, [*own.sent_ms, due_ms][-_RUNS_REMEMBERED:])
        )
        notifications = []
        for to in self._settings.reports[name].to:
            # If a failover of the state loses this write, the run is repeated under the same key.
            run = "\n".join([self._settings.public_url, name, to, document.status, str(due_ms)])
            key = str(uuid.uuid5(uuid.NAMESPACE_URL, run))
            notifications.append(ReportNotification.of(key, to, self._settings.receivers[to], document))
        with term.writing() as db:
            checkpoints.save(db, _CHECKPOINT, progress)
            for notification in notifications:
                outbox.add(db, notification, self._now_ms())
        self._waiting_since_ms.pop(name, None)
        log.info("queued the report %s of %s (%s)", name, iso(to_time(due_ms)), document.status)

    def _now_ms(self) -> int:
        return round(self._clock() * SECOND_MS)


def _resumed(saved: _ReportProgress | None, report: ScheduledReport, now_ms: int) -> _ReportProgress:
    """A new report or schedule has no backlog. A clock that was far ahead must not silence it until that date."""
    schedule = f"{report.at} {report.timezone}"
    if saved and saved.schedule == schedule and saved.until_ms < now_ms + DAY_MS:
        return saved
    return _ReportProgress(schedule, now_ms, saved.sent_ms if saved else [])
