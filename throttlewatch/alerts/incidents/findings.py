"""From alerts to the findings that say why they fired. Live evaluation and backtests both come through here."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from throttlewatch.alerts.incidents.causes import for_caller, for_scene
from throttlewatch.alerts.incidents.grouping import group
from throttlewatch.alerts.incidents.inquiry import ADDRESSES, LOCKS, Inquiry, NotYetRead
from throttlewatch.alerts.incidents.sentences import key_of, of_customer, of_logins, unexplained
from throttlewatch.alerts.incidents.situation import Situation
from throttlewatch.alerts.ranges import floor
from throttlewatch.alerts.records import CALLER_LABELS
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.queries.alerting.measures import AlertPeriod
from throttlewatch.overrides.assessment import Subject
from throttlewatch.state.records import Episode, Finding
from throttlewatch.text import counted
from throttlewatch.times import HOUR_MS, MINUTE_MS

_HINDSIGHT_MS = 4 * MINUTE_MS
_rule = attrgetter("rule")


def last_look(alert: Episode) -> int:
    """The end of the evidence for its final finding. Within minutes a crowd shows, and an office's staff log in."""
    return floor(alert.fired_at_ms, MINUTE_MS) + _HINDSIGHT_MS


def explain(context: ScanContext, alerts: list[Episode], now_ms: int, for_action: bool = False) -> None:
    """Give each of a backtest's alerts its finding and its incident."""
    by_rule = {name: list(own) for name, own in groupby(sorted(alerts, key=_rule), _rule)}
    context = dataclasses.replace(context, episodes=by_rule)
    group(alerts, find(context, alerts, now_ms, for_action))


def evident_findings(rules: Iterable[Rule], alerts: Iterable[Episode]) -> dict[str, Finding]:
    """By alert id, those that need no search."""
    causes = {rule.name: rule.own_cause for rule in rules}
    return {one.id: of_customer(cause, one) for one in alerts if (cause := causes.get(one.rule))}


def find(context: ScanContext, alerts: Sequence[Episode], now_ms: int, for_action: bool) -> dict[str, Finding]:
    """By alert id, from what was stored up to its `last_look`, or to now. Raises `StoreError`."""
    rules, found = {rule.name: rule for rule in context.rules}, evident_findings(context.rules, alerts)
    waiting = [(one, min(last_look(one), max(now_ms, one.fired_at_ms) + 1)) for one in alerts if one.id not in found]
    times = [until for _, until in waiting] or [0]
    inquiry = Inquiry(context, min(times), max(times), for_action)
    while waiting:
        for alert, until in waiting:
            with suppress(NotYetRead):
                found[alert.id] = replace(_finding(inquiry, rules.get(alert.rule), alert, until), until_ms=until)
        waiting = [one for one in waiting if one[0].id not in found]
        inquiry.read()
    return found


def _finding(inquiry: Inquiry, rule: Rule | None, alert: Episode, until: int) -> Finding:
    labels = dict(alert.labels)
    if not (rule and (name := _rows_of(inquiry, rule, labels))):
        return unexplained(alert.rule, *labels.values())
    rows = inquiry.selections[name]
    period = tuple(labels[field] for field in rows.group_by), alert.fired_at_ms - rule.reach, until
    label = next((field for field in CALLER_LABELS if labels.get(field) and field in rows.group_by), "")
    if not rule.login_sign and [*rows.of] == ["refusals"]:
        if finding := _of_refusals(inquiry, name, period, label, lambda: _alerted(inquiry.context, rule, alert)):
            return finding
        if not label:  # Snapshots count refusals that no row is left of.
            return unexplained(*filter(None, [labels.get("service"), labels.get("policy") or alert.rule]))
    service = labels.get("service") or inquiry.services((name, period))[0]
    subject = Subject("ip" if label.startswith("ip") else "client", labels.get(label, ""), *period[1:])
    is_doubtful = not rule.login_sign or subject.name in inquiry.refused_callers
    assessed = inquiry.assessments(subject) if label and (inquiry.for_action or is_doubtful) else []
    is_office = any(
        one.verdict == "shared" and not (one.is_guessing or one.evidence.failed_accounts) for one in assessed
    )
    if is_office and (finding := _of_refusals(inquiry, ADDRESSES, ((subject.name,), *period[1:]), "ip", set)):
        return finding
    if not (rule.login_sign or any(one.is_guessing for one in assessed)):
        return replace(unexplained(alert.rule, *labels.values()), related=[key_of("logins", service)])
    finding = replace(of_logins(service, assessed), sign=rule.login_sign)
    if inquiry.for_action and (locked := inquiry.scenes((LOCKS, ((service,), until - HOUR_MS, until)))[0].callers):
        return replace(finding, affected=f"{counted(locked, 'account')} had logins refused by a lock")
    return finding


def _of_refusals(
    inquiry: Inquiry, name: str, period: AlertPeriod, label: str, left_out: Callable[[], set[str]]
) -> Finding | None:
    [own], rows = inquiry.scenes((name, period)), inquiry.selections[name]
    if not own.refusals:
        return None
    now = Situation(inquiry, rows.enforced, *period[1:], own)
    return for_caller(now, label, period[0][rows.group_by.index(label)]) if label else for_scene(now, left_out())


def _rows_of(inquiry: Inquiry, rule: Rule, labels: dict[str, str]) -> str:
    """The name of the inquiry's selection that has the alert's events, if any has.

    Only its author knows what a query counts. One that names a caller is taken to be about that caller's refusals.
    """
    if (name := " ".join([rule.name, *labels])) not in inquiry.selections:
        rows = rule.selection(inquiry.context.origins)
        if rule.group_fields is None and labels.keys() & CALLER_LABELS:
            fields = [field for field in (*CALLER_LABELS, "service", "policy") if field in labels]
            rows = dataclasses.replace(rows, group_by=fields)
        elif rule.group_fields is None or {*rule.group_fields} != labels.keys():
            return ""
        inquiry.selections[name] = rows
    return name


def _alerted(context: ScanContext, rule: Rule, alert: Episode) -> set[str]:
    """The callers whom its rule left out, since they had alerts of their own."""
    others = (one for _, own in context.needed(rule) for one in own)
    during = (one for one in others if one.fired_at_ms <= alert.fired_at_ms < one.resolves_at_ms + rule.reach)
    return {value for one in during for _, value in one.labels}
