"""All the advice that a store's events give."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from throttlewatch.advice import findings
from throttlewatch.advice.findings import Finding
from throttlewatch.advice.recommend import Advice, recommend
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.alerted import PastAlert
from throttlewatch.analytics.queries.demand.keys import measure
from throttlewatch.analytics.queries.demand.reports import (
    PolicyReports,
    ReportedPolicy,
    has_replayed_demand,
    reported_policies,
)
from throttlewatch.analytics.queries.tuning import TuningQueries

if TYPE_CHECKING:
    from throttlewatch.alerts.records import Alert

_POLICIES_AT_ONCE = 3
MONTHLY_SPAN = timedelta(days=70)
"""A monthly quota is judged over at least this long, since advice needs two of its periods."""


@dataclass(frozen=True)
class AdviceReport:
    start: datetime
    end: datetime
    policies: list[Advice]
    findings: list[Finding]


def advise(
    store: EventStore,
    start: datetime | None = None,
    end: datetime | None = None,
    *,
    service: str | None = None,
    policy: str | None = None,
    alerts: "Callable[[datetime, datetime], Sequence[Alert]] | None" = None,
) -> AdviceReport:
    """The store has the live alerts. If some demand was replayed, `alerts` is asked for those of imported history."""
    queries = TuningQueries(store, start, end)
    refusals = queries.refusals()
    past = (
        alerts(queries.start, queries.end) if alerts and has_replayed_demand(store, queries.start, queries.end) else []
    )
    past_alerts = [PastAlert(one.rule, one.labels) for one in sorted(past, key=lambda one: -one.value) if one.history]

    def judge(terms: ReportedPolicy) -> tuple[Advice, Finding | None]:
        since = min(queries.start, queries.end - MONTHLY_SPAN) if terms.is_monthly else queries.start
        coverage, keys = measure(PolicyReports(store, terms, since, queries.end), past_alerts)
        refused = refusals.get((terms.service, terms.policy), 0)
        return recommend(terms, coverage, keys, refused), findings.proxy_address(terms, coverage, keys)

    reported = reported_policies(store, queries.start, queries.end)
    chosen = [terms for terms in reported if service in (None, terms.service) and policy in (None, terms.policy)]
    with ThreadPoolExecutor(_POLICIES_AT_ONCE) as threads:
        judged = list(threads.map(judge, chosen))
    advice, found = [advice for advice, _ in judged], [finding for _, finding in judged]
    found += [finding for finding in findings.from_events(queries) if service in (None, finding.service)]
    # A proxy makes every policy, and its own address, look wrong. It is reported once.
    once: dict[tuple[str, str], Finding] = {}
    for finding in filter(None, found):
        once.setdefault((finding.service, finding.subject), finding)
    return AdviceReport(queries.start, queries.end, advice, list(once.values()))
