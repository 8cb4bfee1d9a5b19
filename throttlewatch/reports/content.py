"""What a report says, and whether it can be made and sent at all."""

from datetime import timedelta

from throttlewatch.alerts.reading import AlertReader
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.user_sql.guard import QueryRefused, check_query, run_query
from throttlewatch.analytics.user_sql.jobs import MEMORY_LIMIT, TIMEOUT
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.notify import receivers
from throttlewatch.notify.document import MOST_ROWS, Document, DocumentTable
from throttlewatch.reports.settings import ReportSettings, ScheduledReport
from throttlewatch.times import SECOND_MS, to_time

WEEK = timedelta(days=7)


def outline(name: str, report: ScheduledReport, start_ms: int, end_ms: int) -> Document:
    """With no tables yet. The weekly summary has its own start."""
    start, end = (to_time(time).astimezone(report.zone) for time in (start_ms, end_ms))
    return Document(name, end - WEEK if report.builtin else start, end, report.timezone)


def fill(document: Document, report: ScheduledReport, store: EventStore, alerts: AlertReader) -> None:
    """Raises `QueryRefused`, `QueryCancelled`, `StoreError` or `StateUnavailable`."""
    if not report.sql:
        from throttlewatch.reports.weekly import WeeklySummary

        WeeklySummary(store, alerts, document.start, document.end).write_to(document)
        return
    span = {"start": int(document.start.timestamp()), "end": int(document.end.timestamp())}
    found = run_query(store, report.sql, span, max_rows=MOST_ROWS, queued=False)
    document.tables = [DocumentTable("", found.columns, found.rows, None if found.truncated else len(found.rows))]


def span_until(report: ScheduledReport, end_ms: int) -> tuple[int, int]:
    """Of a run outside the schedule: from the last scheduled run before it, to the next whole second."""
    end_ms = -(-end_ms // SECOND_MS) * SECOND_MS
    return report.schedule.latest(end_ms - 1), end_ms


def check_receivers(settings: ReportSettings) -> None:
    """Raises `ConfigError`."""
    for name, report in settings.reports.items():
        for receiver in report.to:
            if receivers.opens_incidents(settings.receivers[receiver]):
                raise ConfigError(
                    f"reports.{name}.to: {receiver} takes only alerts, and a report would open one that never "
                    "resolves; send it by e-mail, or to a chat, a webhook or syslog"
                )


def check_queries(settings: ReportSettings, store: EventStore) -> None:
    """Raises `ConfigError` for a query that is wrong. None is run, and a store that is unavailable passes all."""
    for name, report in settings.reports.items():
        try:
            if report.sql:
                _check_query(store, report.sql)
        except QueryRefused as error:
            if error.code not in (TIMEOUT, MEMORY_LIMIT):
                raise ConfigError(f"reports.{name}.sql: {error}") from None
        except StoreError:
            return


def _check_query(store: EventStore, sql: str) -> None:
    canonical, parameters = check_query(store, sql)
    if unknown := parameters - {"start", "end"}:
        raise QueryRefused(
            f"there is no parameter {min(unknown)}; a report has {{start:DateTime}} and {{end:DateTime}}"
        )
    if canonical.startswith(("SELECT", "WITH", "(")):
        described, span = f"DESCRIBE ({canonical})", dict.fromkeys(parameters, 10**9)
        run_query(store, described, span, max_bytes=len(described.encode()), queued=False)
