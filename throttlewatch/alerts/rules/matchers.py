"""Whether a silence or a route can match any alert. A mistyped one would seem to work until a page goes astray."""

from collections.abc import Collection, Iterator, Sequence
from typing import get_args

from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.alerts.settings import Route
from throttlewatch.health.checks import CHECKS
from throttlewatch.state.records import Cause

RULE_LABELS = ("rule", "alertname")
_SCHEDULER_ALERTS, _SCHEDULER_LABEL = {name for name, check in CHECKS.items() if check.is_direct}, "host"


def why_unmatchable(
    rules: Sequence[Rule], names: Collection[str], labels: Collection[str], seen: Collection[str]
) -> str:
    """Empty if alerts of the rules with these `names`, or with no names of any rule, can have all of the `labels`.

    `seen` are further labels that such alerts are known to have.
    """
    if unknown := sorted(set(names) - {rule.name for rule in rules}):
        return f"no rule is named {unknown[0]!r}"
    known = {*RULE_LABELS, "severity", "incident", "cause", *seen}
    for rule in rules:
        if not names or rule.name in names:
            known.update(rule.possible_labels(labels))
    if unknown := sorted(set(labels) - known):
        whose = f"of {' or '.join(names)} " if names else ""
        return f"no alert {whose}has the label {unknown[0]}; the labels are {', '.join(sorted(known))}"
    return ""


def route_warnings(routes: Sequence[Route], rules: Sequence[Rule]) -> Iterator[str]:
    """They are no errors, since a route may wait for a rule that is disabled or has yet to be written."""
    for number, route in enumerate(routes):
        named = [name for label in RULE_LABELS for name in route.match.get(label, ())]
        names = [name for name in named if name not in _SCHEDULER_ALERTS]
        takes_scheduler_alerts = not names or len(names) < len(named)
        if why := why_unmatchable(rules, names, route.match, [_SCHEDULER_LABEL] * takes_scheduler_alerts):
            yield f"routes.{number}.match: {why}"
        if unknown := sorted({*route.match.get("cause", ())} - {*get_args(Cause)}):
            yield f"routes.{number}.match: {unknown[0]!r} is no cause; the causes are {', '.join(get_args(Cause))}"
