"""All the advice that a store's events give."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from throttlewatch.advice import findings
from throttlewatch.advice.findings import Finding
from throttlewatch.advice.recommend import Advice, recommend
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.tuning import TuningQueries

MONTHLY_SPAN = timedelta(days=70)
"""A monthly quota is judged over at least this long, since advice needs two of its periods."""


@dataclass(frozen=True)
class Report:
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
) -> Report:
    queries = TuningQueries(store, start, end)
    refusals = queries.refusals()
    advice, found = [], []
    for terms in queries.policies():
        if service in (None, terms.service) and policy in (None, terms.policy):
            demand = queries
            if terms.is_monthly:
                demand = TuningQueries(store, min(queries.start, queries.end - MONTHLY_SPAN), queries.end)
            coverage = demand.coverage(terms)
            keys = demand.keys(terms, coverage)
            advice.append(recommend(terms, coverage, keys, refusals.get((terms.service, terms.policy), 0)))
            found.append(findings.proxy_address(terms, coverage, keys))
    found += [finding for finding in findings.from_events(queries) if service in (None, finding.service)]
    # A proxy makes every policy, and its own address, look wrong. It is reported once.
    once: dict[tuple[str, str], Finding] = {}
    for finding in filter(None, found):
        once.setdefault((finding.service, finding.subject), finding)
    return Report(queries.start, queries.end, advice, list(once.values()))
