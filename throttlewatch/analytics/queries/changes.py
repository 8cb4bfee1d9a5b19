"""What was changed in a service, and when."""

from datetime import datetime

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.reports import IN_RANGE, ReportedPolicy, reported_policies
from throttlewatch.analytics.writing.changes import Change, select_changes
from throttlewatch.times import MINUTE_MS

__all__ = ["DEPLOYS", "ROLLOUT_MS", "Change", "read_changes", "unreported_policies"]

DEPLOYS = ("release", "mark")
ROLLOUT_MS = 30 * MINUTE_MS
"""A deploy may take so long to reach a caller."""


def read_changes(store: EventStore, start: datetime, end: datetime, service: str = "") -> list[Change]:
    """Oldest first: those of one service, with the marks on all; or with no `service`, every one."""
    of_service = "service IN ('', {service:String})" if service else "true"
    return select_changes(store, f"{IN_RANGE} AND {of_service}", start=start, end=end, service=service)


def unreported_policies(store: EventStore, start: datetime, end: datetime) -> list[ReportedPolicy]:
    """What `demand` says of the policies of sources that report no policy file."""
    unreported = "source NOT IN (SELECT source FROM policy_reports WHERE notEmpty(config))"
    return reported_policies(store, start, end, where=unreported)
