"""The copy of the scheduler's alerts that SQL users, and dashboards on other hosts, read."""

from collections.abc import Sequence
from typing import Any

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import list_literal, time_literal


def write_alerts(store: EventStore, alerts: Sequence[Any]) -> None:
    """Each alert replaces the earlier copy with its id. Fields that are not columns are left out."""
    settings = {"date_time_input_format": "best_effort", "input_format_skip_unknown_fields": 1}
    store.insert("alert_versions", msgspec.json.Encoder().encode_lines(alerts), settings)


def read_alerts(store: EventStore, start: int, end: int, alert_id: str | None = None) -> list[dict[str, Any]]:
    """The alerts that were firing at some time in `[start, end)`."""
    chosen = "1" if alert_id is None else f"id IN {list_literal([alert_id])}"
    return store.records(
        f"""SELECT * FROM alerts
            WHERE {chosen} AND fired_at < {time_literal(end)}
                AND (resolved_at IS NULL OR resolved_at > {time_literal(start)})"""
    )
