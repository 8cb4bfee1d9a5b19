"""All the advice that a store's events give."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import TYPE_CHECKING, Any, get_args

from throttlewatch.advice import findings
from throttlewatch.advice.edits import edit_of
from throttlewatch.advice.findings import SetupProblem
from throttlewatch.advice.recommend import Advice, Verdict, recommend
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.alerted import PastAlert
from throttlewatch.analytics.queries.demand.keys import DemandCoverage, KeyPeaks, measure
from throttlewatch.analytics.queries.demand.reports import (
    PolicyReports,
    ReportedPolicy,
    has_replayed_demand,
    reported_policies,
)
from throttlewatch.analytics.queries.tuning import TuningQueries
from throttlewatch.caller_limits import PolicyHistory
from throttlewatch.events import CONTRACT
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.values import merged

if TYPE_CHECKING:
    from throttlewatch.alerts.records import Alert

_POLICIES_AT_ONCE = 3
_FAR_AHEAD = datetime(2100, 1, 1, tzinfo=UTC)
MONTHLY_SPAN = timedelta(days=70)
"""A monthly quota is judged over at least this long, since advice needs two of its periods."""


@dataclass(frozen=True)
class AdviceReport:
    start: datetime
    end: datetime
    policies: list[Advice]
    findings: list[SetupProblem]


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

    reported = reported_policies(store, queries.start, queries.end, plans=True)
    chosen = [terms for terms in reported if service in (None, terms.service) and policy in (None, terms.policy)]
    versions = PolicyHistory(store, queries.start, _FAR_AHEAD, service or "").versions if chosen else {}
    files = {name: its[-1].policies for name, its in versions.items() if its[-1].is_reported}

    def judge(terms: ReportedPolicy) -> tuple[Advice, SetupProblem | None]:
        since = min(queries.start, queries.end - MONTHLY_SPAN) if terms.is_monthly else queries.start
        coverage, keys = measure(PolicyReports(store, terms, since, queries.end), past_alerts)
        advice = against_today(terms, coverage, keys, files.get(terms.service))
        advice.refused, advice.log_only = refusals.get((terms.service, terms.policy), (0, 0))
        return advice, None if terms.plan else findings.proxy_address(terms, coverage, keys)

    with ThreadPoolExecutor(_POLICIES_AT_ONCE) as threads:
        judged = list(threads.map(judge, [terms for terms in chosen if terms.plan != CONTRACT]))
    advice, found = [advice for advice, _ in judged], [finding for _, finding in judged]
    for (name, _), plans in groupby(advice, lambda each: (each.terms.service, each.terms.policy)):
        add_edit(list(plans), files.get(name))
    found += [finding for finding in findings.from_events(queries) if service in (None, finding.service)]
    # A proxy makes every policy, and its own address, look wrong. It is reported once.
    once: dict[tuple[str, str], SetupProblem] = {}
    for finding in filter(None, found):
        once.setdefault((finding.service, finding.subject), finding)
    return AdviceReport(queries.start, queries.end, advice, list(once.values()))


def limits_to_tune(store: EventStore, start: datetime, end: datetime) -> list[Advice]:
    """The advice that comes with a change, the most urgent first."""
    found = [advice for advice in advise(store, start, end).policies if advice.changes]
    return sorted(found, key=lambda advice: get_args(Verdict).index(advice.verdict))


def against_today(
    terms: ReportedPolicy, coverage: DemandCoverage, keys: Sequence[KeyPeaks], file: Policies | None
) -> Advice:
    """For the policy as it is now, since an edit that was built on an earlier version would undo the later ones."""
    if file is None:
        return recommend(terms, coverage, keys)
    policy = file.by_name.get(terms.policy)
    rate = policy and policy.on and (policy.by_plan.get(terms.plan) if terms.plan else policy.rate)
    if rate and (today := replace(terms, **rate.terms)).measure == terms.measure:
        return recommend(today, coverage, keys, rate.policy.config)
    advice = recommend(terms, coverage, keys)
    note = "The policy has been changed or removed since this was measured, so no edit is offered."
    return replace(advice, changes={}, notes=[note, *advice.notes])


def add_edit(plans: Sequence[Advice], file: Policies | None) -> None:
    """One for all of a policy's plans, so that applying one plan's does not undo another's."""
    unjudged = (each for each in plans if each.current and "mode" not in each.changes)
    doubtful = next((each for each in unjudged if each.touched(each.current).at_most), None)
    changes: dict[str, Any] = {}
    for advice in plans:
        if doubtful and advice.changes.pop("mode", None):
            advice.notes.insert(0, "It stays log-only, since another plan has callers over its limit, and no advice.")
        changes = merged(changes, advice.changes)
    for advice in plans:
        if advice.changes:
            vars(advice).update(vars(edit_of(file.config if file else None, advice.terms.policy, changes)))
