"""Which alerts bear on a page's filters."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from throttlewatch.alerts.records import AnyAlert
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import LABEL_PREFIX
from throttlewatch.overrides.requests import read_network
from throttlewatch.text import fold
from throttlewatch.times import HOUR_MS

_NEAR_MS = 3 * HOUR_MS
_SNAPSHOT_FIELDS = {"service", "policy", "endpoint"}
_EVENT_FIELDS = {*_SNAPSHOT_FIELDS, "user", "country", "asn"}


@dataclass(frozen=True)
class Relevance:
    """An alert bears on a caller if it names that caller, and on any other filter if its rule counted such an event.

    Only the events within hours of the range are looked at, since an alert can last for weeks. One that counts none,
    such as a fault of the pipeline, bears on whatever its labels do not rule out.
    """

    store: EventStore
    rules: Sequence[Rule]
    history_origins: Sequence[str]
    start_ms: int
    end_ms: int  # With `start_ms`, the range in view.

    def select(self, alerts: Sequence[AnyAlert], filters: Mapping[str, str]) -> list[AnyAlert]:
        possible = _naming_callers(alerts, filters)
        if not (wanted := event_fields(filters)):
            return possible
        rules = {rule.name: rule for rule in self.rules if rule.group_fields is not None}
        possible = [alert for alert in possible if allows(alert.labels, wanted)]
        doubtful: dict[tuple[str, bool], list[AnyAlert]] = defaultdict(list)
        unrelated = set()
        for alert in possible:
            labels, top = alert.labels, alert.top
            unlabelled = {name: value for name, value in wanted.items() if name not in labels}
            in_top = [value in dict(top.get(name, ())) for name, value in unlabelled.items()]
            if in_top in ([], [True]):
                continue
            if alert.rule in rules and {*(rules[alert.rule].group_fields or ())} == labels.keys():
                doubtful[alert.rule, alert.history].append(alert)
            elif any(
                name in top and not found
                for name, found in zip(unlabelled, in_top, strict=True)
                if name in _SNAPSHOT_FIELDS
            ):
                unrelated.add(alert.id)  # Its rule has changed or gone, so its own record is all that is known.
        for (name, is_history), group in doubtful.items():
            context = ScanContext(self.store, self.history_origins if is_history else ["live"])
            near = self.start_ms - _NEAR_MS, self.end_ms + _NEAR_MS
            unrelated |= {alert.id for alert in group} - rules[name].involving(context, group, wanted, *near)
        return [alert for alert in possible if alert.id not in unrelated]


def event_fields(filters: Mapping[str, str]) -> dict[str, str]:
    """The filters that are no caller, by the names that rules have for them."""
    fields = {name: value for name, value in filters.items() if name in _EVENT_FIELDS}
    if "label" in filters:
        name, _, value = filters["label"].partition("=")
        fields[LABEL_PREFIX + name] = value
    return fields


def allows(labels: Mapping[str, str], fields: Mapping[str, str]) -> bool:
    return all(labels.get(name, value) == value for name, value in fields.items())


def _naming_callers(alerts: Sequence[AnyAlert], filters: Mapping[str, str]) -> list[AnyAlert]:
    wanted = {name: value for name, value in filters.items() if name in ("client", "target", "ip", "name")}
    network = read_network(filters.get("network") or filters.get("ip", ""))
    folded = fold(filters.get("name", ""))

    @functools.cache
    def is_in_network(address: str) -> bool:
        one = read_network(address)
        return bool(network and one and one.version == network.version and network.overlaps(one))

    def names_them(labels: Mapping[str, str], top: Mapping[str, Sequence[tuple[str, int]]]) -> bool:
        def named(field: str) -> list[str]:
            return [labels[field]] if field in labels else [value for value, _ in top.get(field, ())]

        customers = labels.get("customer", "").split("|")
        if network or "ip" in wanted:
            addresses = [*named("ip"), *(named("client") if "client" in labels else ()), *customers]
            if not (any(map(is_in_network, addresses)) if network else wanted["ip"] in addresses):
                return False
        if "name" in wanted:
            names = {*named("client"), *named("target"), *named("user"), *customers}
            if wanted["name"] not in names and folded not in names:
                return False
        return all(wanted[field] in named(field) for field in ("client", "target") if field in wanted)

    return [one for one in alerts if names_them(one.labels, one.top)] if wanted or network else list(alerts)
