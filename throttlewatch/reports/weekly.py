"""The built-in summary of a week, against the week before. Every figure is the dashboard's own."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from throttlewatch.advice.quotas import NEAR, QuotaList, list_quotas, period_in_words
from throttlewatch.advice.report import limits_to_tune
from throttlewatch.alerts.incidents.incident import Incident
from throttlewatch.alerts.reading import AlertReader
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.queries.changes import read_changes
from throttlewatch.analytics.queries.pages import offenders, ranking, traffic
from throttlewatch.analytics.queries.pages.scope import Scope, utc_datetime
from throttlewatch.analytics.queries.usage import DAY, Quota, UsageQueries
from throttlewatch.config.durations import MONTH_SECONDS, month_bounds
from throttlewatch.notify.document import Document, DocumentTable
from throttlewatch.times import iso

_LISTED = 10
_STANDING = ["Customer", "Plan", "Quota", "Used", "Limit", "Unit", "Used, %"]


class WeeklySummary:
    """`start` and `end` are in the report's zone, so a week has seven of its days, however many hours those are."""

    def __init__(self, store: EventStore, alerts: AlertReader, start: datetime, end: datetime) -> None:
        self._store, self._alerts, self._zone = store, alerts, end.tzinfo
        earlier, since, until = (int(time.timestamp()) for time in (start - (end - start), start, end))
        self._week, self._before = Scope(since, until), Scope(earlier, since)
        self._totals: list[list[Any]] = []

    def write_to(self, document: Document) -> None:
        """A part that ClickHouse refuses, as for its time limit, is named and costs no other."""
        parts: dict[str, Callable[[str], DocumentTable | None]] = {
            "Totals": self._traffic,
            "Incidents": self._incidents,
            "Changes": self._changes,
            "Most refused callers": self._callers,
            "Customers near their quota": self._quotas,
            "Near their quota earlier in the week": self._earlier_quotas,
            "Limits to tune": self._tuning,
        }
        for title, read in parts.items():
            try:
                table = read(title)
            except StoreUnavailable:
                raise
            except StoreError as error:
                document.warnings.append(f"{title} could not be read: {error}")
            else:
                document.tables += filter(None, [table])
        for table in document.tables:
            table.total, table.has_counts = len(table.rows), True
        document.link = self._link("/")

    def _traffic(self, title: str) -> DocumentTable:
        """The other parts add their own rows to it."""
        now, then = (traffic.totals(self._store, scope) for scope in (self._week, self._before))
        names = {"requests": "Requests", "rejections": "Rejections", "log_only": "Log-only rejections"}
        for key, name in names.items():
            if now[key] or then[key] or key == "rejections":
                is_partial = key == "requests" and (now["requests_partial"] or then["requests_partial"])
                self._compare(name + ", at least" * is_partial, now[key], then[key])
        return DocumentTable(title, ["Figure", "This week", "Week before", "Change, %"], self._totals, 0)

    def _incidents(self, title: str) -> DocumentTable:
        """Those that were open at any time in the week, the worst first."""
        found = sorted(self._open_in(self._week), key=lambda one: (-SEVERITIES.index(one.severity), one.started_at))
        self._compare(title, len(found), len(self._open_in(self._before)))
        rows = [
            [one.summary, one.severity, one.cause, self._when(one.started_at), self._when(one.resolved_at) or "open"]
            for one in found
        ]
        return self._table(title, ["Incident", "Severity", "Cause", "Started", "Resolved"], rows, "/incidents")

    def _open_in(self, scope: Scope) -> list[Incident]:
        """Customers near their quota have a table of their own."""
        alerts = self._alerts.alerts(*_span(scope), with_deliveries=False)
        return self._alerts.incidents(one for one in alerts if one.cause != "quota")

    def _changes(self, title: str) -> DocumentTable:
        now, then = (read_changes(self._store, *_span(scope)) for scope in (self._week, self._before))
        self._compare(title, len(now), len(then))
        rows = [[one.text, one.service, self._when(one.ts)] for one in reversed(now)]
        return self._table(title, ["Change", "Service", "Time"], rows, "/")

    def _callers(self, title: str) -> DocumentTable:
        now, then = (
            ranking.top(self._store, scope, "client", _LISTED, trends=False) for scope in (self._week, self._before)
        )
        self._compare("Callers over a limit", now["count"], then["count"])
        rows = [
            [one["name"], one["rejections"], self._refused_before(one["name"]), one["log_only"]] for one in now["rows"]
        ]
        return self._table(title, ["Caller", "Rejections", "Week before", "Log-only"], rows, "/offenders")

    def _refused_before(self, client: str) -> int:
        found = offenders.profile(self._store, Scope(self._before.start, self._before.end, {"client": client}))
        return int(found["rejections"] - found["by_global_limits"])

    def _quotas(self, title: str) -> DocumentTable:
        """As they stood at the end of each week."""
        now, then = self._near, list_quotas(self._store, utc_datetime(self._before.end - 1), least_share=NEAR)
        self._compare(title, now.count, then.count)
        known = set(map(_counter, then.rows))
        rows = [[*_standing(one), self._runs_out(one), _new(_counter(one) not in known)] for one in now.rows]
        return self._table(title, [*_STANDING, "Runs out", "New"], rows, "/customers", show="near")

    def _earlier_quotas(self, title: str) -> DocumentTable | None:
        """A Monday morning says nothing of Friday's daily quota, or of a month that has just ended."""
        periods = UsageQueries(self._store, self._week.end - 1).plans_and_periods()[1]
        highest: dict[tuple[str, str, str], tuple[Quota, int]] = {}
        for midnight in range((self._week.start // DAY + 1) * DAY, self._week.end, DAY):
            ended = periods if month_bounds(midnight)[0] == midnight else periods - {MONTH_SECONDS}
            for one in UsageQueries(self._store, midnight - 1).quotas(ended, f"share >= {NEAR}")[0]:
                if _counter(one) not in highest or _share(one) >= _share(highest[_counter(one)][0]):
                    highest[_counter(one)] = one, midnight - 1
        for one in self._near.rows:
            highest.pop(_counter(one), None)
        found = sorted(highest.values(), key=lambda pair: -_share(pair[0]))
        rows = [[*_standing(one), f"{utc_datetime(at):%F}"] for one, at in found]
        return DocumentTable(title, [*_STANDING, "Day, UTC"], rows, len(rows)) if rows else None

    @cached_property
    def _near(self) -> QuotaList:
        return list_quotas(self._store, utc_datetime(self._week.end - 1), least_share=NEAR)

    def _runs_out(self, quota: Quota) -> str:
        return "used up" if _share(quota) >= 1 else self._when(quota.runs_out).partition(" ")[0]

    def _tuning(self, title: str) -> DocumentTable:
        now, then = (limits_to_tune(self._store, *_span(scope)) for scope in (self._week, self._before))
        self._compare(title, len(now), len(then))
        known = {(one.terms.service, one.terms.policy, one.terms.plan) for one in then}
        rows = [
            [
                *(f"{one.terms.service}/{one.terms.policy}", one.terms.plan, one.summary),
                f"{one.current:,} {one.unit}" if one.current else "unlimited",
                f"{one.recommended:,} {one.recommended_unit}" if one.changes.keys() - {"mode"} else "",
                _new((one.terms.service, one.terms.policy, one.terms.plan) not in known),
            ]
            for one in now
        ]
        return self._table(title, ["Policy", "Plan", "Advice", "Limit", "Recommended", "New"], rows, "/tuning")

    def _compare(self, name: str, now: int | None, then: int | None) -> None:
        self._totals.append([name, now, then, round(100 * (now - then) / then) if then and now is not None else None])

    def _table(self, title: str, columns: list[str], rows: list[list[Any]], page: str, **query: str) -> DocumentTable:
        return DocumentTable(title, columns, rows, len(rows), self._link(page, **query))

    def _link(self, page: str, **query: str) -> str:
        return f"{page}?{urlencode(self._range | query, safe=':/')}"

    @cached_property
    def _range(self) -> dict[str, str]:
        start, end = _span(self._week)
        return {"from": iso(start), "to": iso(end), "tz": str(self._zone)}

    def _when(self, time: datetime | None) -> str:
        return f"{time.astimezone(self._zone):%F %R}" if time else ""


def _span(scope: Scope) -> tuple[datetime, datetime]:
    return utc_datetime(scope.start), utc_datetime(scope.end)


def _new(is_new: bool) -> str:
    return "yes" if is_new else "no"


def _counter(quota: Quota) -> tuple[str, str, str]:
    return quota.service, quota.policy, quota.key


def _share(quota: Quota) -> float:
    return quota.share or 0


def _standing(quota: Quota) -> list[Any]:
    return [
        "all callers together" if quota.key_kind == "global" else quota.customer,
        *(quota.plan, f"{quota.service}/{quota.policy}", quota.used, quota.limit),
        f"{quota.unit or 'requests'} per {period_in_words(quota.period)}",
        quota.limit and 100 * quota.used // quota.limit,
    ]
