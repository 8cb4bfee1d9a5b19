"""What was changed in a service, and when."""

from datetime import datetime

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.reports import IN_RANGE
from throttlewatch.analytics.writing.changes import Change
from throttlewatch.times import to_time

__all__ = ["Change", "read_changes"]


def read_changes(store: EventStore, start: datetime, end: datetime, service: str = "") -> list[Change]:
    """Oldest first: those of one service, with the marks on all; or with no `service`, every one."""
    rows = store.query(
        f"""SELECT toUnixTimestamp64Milli(ts), * EXCEPT ts FROM changes
            WHERE {IN_RANGE} AND ({{service:String}} = '' OR service IN ('', {{service:String}})) ORDER BY ALL""",
        {"start": start, "end": end, "service": service},
    )
    return [Change(to_time(at), *rest) for at, *rest in rows]
