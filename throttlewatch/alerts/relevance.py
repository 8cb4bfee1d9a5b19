"""Which alerts bear on a page's filters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import LABEL_PREFIX
from throttlewatch.overrides.requests import read_network
from throttlewatch.text import fold

_SNAPSHOT_FIELDS = {"service", "policy", "endpoint"}
_EVENT_FIELDS = {*_SNAPSHOT_FIELDS, "user", "country", "asn"}


@dataclass(frozen=True)
class Relevance:
    """An alert bears on a caller if it names that caller, and on any other filter if its rule counted such an event.

    One that counts no events, such as a fault of the pipeline, bears on whatever its labels do not rule out.
    """

    store: EventStore
    rules: Sequence[Rule]
    history_origins: Sequence[str]
    end_ms: int  # Of the alerts that have not resolved.

    def select(self, alerts: Sequence[Alert], filters: Mapping[str, str]) -> list[Alert]:
        wanted = event_fields(filters)
        rules = {rule.name: rule for rule in self.rules if rule.group_fields is not None}
        possible = [alert for alert in alerts if allows(alert.labels, wanted) and _names_callers(alert, filters)]
        doubtful: dict[tuple[str, bool], list[Alert]] = defaultdict(list)
        unrelated = set()
        for alert in possible:
            unlabelled = {name: value for name, value in wanted.items() if name not in alert.labels}
            in_top = [value in dict(alert.top.get(name, ())) for name, value in unlabelled.items()]
            if in_top in ([], [True]):
                continue
            if alert.rule in rules and {*(rules[alert.rule].group_fields or ())} == alert.labels.keys():
                doubtful[alert.rule, alert.history].append(alert)
            elif any(
                name in alert.top and not found
                for name, found in zip(unlabelled, in_top, strict=True)
                if name in _SNAPSHOT_FIELDS
            ):
                unrelated.add(alert.id)  # Its rule has changed or gone, so its own record is all that is known.
        for (name, is_history), group in doubtful.items():
            context = ScanContext(self.store, self.history_origins if is_history else ["live"])
            unrelated |= {alert.id for alert in group} - rules[name].involving(context, group, wanted, self.end_ms)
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


def _names_callers(alert: Alert, filters: Mapping[str, str]) -> bool:
    def named(field: str) -> list[str]:
        return [alert.labels[field]] if field in alert.labels else [value for value, _ in alert.top.get(field, [])]

    addresses = named("ip") + (named("client") if "client" in alert.labels else [])
    addresses += (customers := alert.labels.get("customer", "").split("|"))
    callers = {"client": named("client"), "target": named("target"), "ip": addresses}
    if "name" in filters:
        names = [*callers["client"], *callers["target"], *named("user"), *customers]
        callers["name"] = [filters["name"]] if fold(filters["name"]) in names else names
    if network := read_network(filters.get("network") or filters.get("ip", "")):
        found = (one for one in map(read_network, addresses) if one and one.version == network.version)
        if not any(network.overlaps(one) for one in found):
            return False
        del callers["ip"]
    return all(filters[name] in values for name, values in callers.items() if name in filters)
