"""Which alerts had rows of some kind among those that their rule counted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from throttlewatch.analytics.queries.alerting.selection import Group, Selection, during_ms, grouped, periods

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

AlertPeriod = tuple[Group, int, int]
"""An alert's group, and the milliseconds from which and until which its rows count."""


def with_events(store: EventStore, selection: Selection, alerts: Sequence[AlertPeriod]) -> set[AlertPeriod]:
    rows = selection.rows("1", *_extent(alerts), selection.among({alert[0] for alert in alerts}))
    return _with_rows(store, selection, rows, alerts)


def with_refusals_in_snapshots(
    store: EventStore, selection: Selection, alerts: Sequence[AlertPeriod]
) -> set[AlertPeriod]:
    rows = f"""(
        SELECT {selection.group} AS owner, toUnixTimestamp64Milli(ts) AS time FROM snapshots
        WHERE {during_ms(*_extent(alerts))} AND {selection.snapshots()}
            AND {"rejected" if selection.enforced else "would_reject"} > 0)"""
    return _with_rows(store, selection, rows, alerts)


def _extent(alerts: Sequence[AlertPeriod]) -> tuple[int, int]:
    return min(alert[1] for alert in alerts), max(alert[2] for alert in alerts)


def _with_rows(store: EventStore, selection: Selection, rows: str, alerts: Sequence[AlertPeriod]) -> set[AlertPeriod]:
    sql = f"""
        SELECT DISTINCT events.owner AS owner, since, until FROM {rows} AS events
        JOIN {periods(alerts, len(selection.group_by))} AS alerts ON events.owner = alerts.owner
        WHERE time >= since AND time < until"""
    return set(grouped(store, sql))
