"""How often an incident has the right cause, how many there are for each cause, and whom they offer for blocking.

`python -m benchmarks.incidents [--seed N] [--worlds N] [--services N]` backtests the shipped rules on both labelled
corpora. An alert belongs to the trouble behind most of what it counted, and an incident to that of most of its alerts.
A trouble is missed if it has alerts and no incident. An address is offered if the incident's form ticks it, at the time
of the first page or at the end. "At first sight" uses only what was stored as each alert fired.
"""

import argparse
import copy
import ipaddress
import tempfile
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks import attack_corpus, cause_corpus, detection
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.incidents import findings
from throttlewatch.alerts.incidents.incident import Incident, incidents_of
from throttlewatch.alerts.records import as_alert
from throttlewatch.alerts.rules.rule import ScanContext
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.dashboard.routes.override_form import occasion_of
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.suggestions import suggest
from throttlewatch.state.records import Episode
from throttlewatch.times import to_milliseconds, to_time

END_MS = 2**41
OLD = ", with no policies reported"


class Truth(NamedTuple):
    trouble: Hashable
    kind: str
    cause: str


def label_logins(store: EventStore, seed: int, services: int) -> tuple[list[tuple[Episode, Truth]], set[str]]:
    """Each alert with its truth, and the attackers' addresses."""
    judged = detection.judge(store, seed, services)
    truths = [
        (alert, Truth((case.service, case.start), case.kind, attack_corpus.CAUSES.get(case.kind, "attack")))
        for case, alerts in judged
        for alert in alerts
    ]
    return truths, {address for case, _ in judged for address in case.addresses}


def label_worlds(store: EventStore, seed: int, count: int) -> tuple[list[tuple[Episode, Truth]], set[str]]:
    worlds, rules = cause_corpus.fill(store, seed, count), {one.name: one for one in detection.load_rules()}
    truths = []
    for alert in backtest(store, list(rules.values()), END_MS):
        at, window = alert.fired_at_ms / 1000, rules[alert.rule].reach / 1000
        world = max((one for one in worlds if one.start <= at), key=lambda one: one.start)
        first, past = (bisect_left(world.refusals, time, key=lambda one: one.time) for time in (at - window, at + 1))
        counted = [one for one in world.refusals[first:past] if dict(alert.labels).items() <= one.labels.items()]
        if "failures" in getattr(rules[alert.rule], "of", ()):
            counted = [one for one in counted if one.labels["target"]]
        [(trouble, _)] = Counter(one.trouble for one in counted).most_common(1)
        if not trouble:
            cause = "one-caller" if "@" in dict(alert.labels).get("client", "") else "unknown"
            truths.append(
                (
                    alert,
                    Truth(
                        (world.name, alert.labels if cause != "unknown" else ""),
                        "an ordinary caller near its limit",
                        cause,
                    ),
                )
            )
        else:
            is_unseen = not world.reports and trouble.cause in ("limit-changed", "release")
            truths.append((alert, Truth((world.name, id(trouble)), trouble.kind + OLD * is_unseen, trouble.cause)))
    return truths, {address for world in worlds for trouble in world.troubles for address in trouble.attackers}


def explained(store: EventStore, alerts: list[Episode]) -> list[Incident]:
    alerts = [copy.copy(one) for one in alerts]
    findings.explain(ScanContext(store, ["replay"], detection.load_rules()), alerts, END_MS)
    return incidents_of(as_alert(one, history=True) for one in alerts)


def offered(store: EventStore, incident: Incident) -> Iterator[str]:
    if any("action=block" in offer.link for offer in incident.offers):
        api = AlertApi(store, AlertSettings())
        for time in (incident.started_at, incident.resolved_at or incident.alerts[-1].fired_at):
            alerts, now_ms = [one for one in incident.alerts if one.fired_at <= time], to_milliseconds(time) + 1
            alerts = replace(incident, alerts=alerts).telling_alerts
            occasion = occasion_of(api, alerts, now_ms)
            occasion = replace(occasion, end_ms=min(occasion.end_ms, now_ms + 1))
            with api.state.reading() as db:
                allowlist = Allowlist(db, [], to_time(now_ms))
            yield from (
                one.value for one in suggest(store, "block", occasion, allowlist, now_ms).suggestions if one.ticked
            )


def score(store: EventStore, truths: list[tuple[Episode, Truth]], attackers: set[str]) -> dict[str, Counter]:
    """The counts for each kind of trouble."""
    by_id, counts = {alert.id: truth for alert, truth in truths}, defaultdict(Counter)
    guilty = attackers | {str(ipaddress.ip_network(f"{one}/64", strict=False)) for one in attackers if ":" in one}

    def truth_of(incident: Incident) -> Truth:
        return Counter(by_id[one.id] for one in incident.alerts).most_common(1)[0][0]

    incidents = explained(store, [alert for alert, _ in truths])
    for truth in set(by_id.values()):
        counts[truth.kind].update(causes=1, missed=all(truth_of(one) != truth for one in incidents))
    for truth in by_id.values():
        counts[truth.kind]["alerts"] += 1
    for incident in incidents:
        truth, addresses = truth_of(incident), set(offered(store, incident))
        counts[truth.kind].update(incidents=1, right=incident.cause == truth.cause, unknown=incident.cause == "unknown")
        counts[truth.kind].update(offered=len(addresses), innocent=len(addresses - guilty))
    with mock.patch.object(findings, "last_look", lambda alert: alert.fired_at_ms + 1):
        for incident in explained(store, [alert for alert, _ in truths]):
            counts[truth_of(incident).kind].update(early=1, early_right=incident.cause == truth_of(incident).cause)
    return counts


def report(counts: dict[str, Counter]) -> None:
    columns = ("causes", "alerts", "incidents", "right", "unknown", "missed", "offered", "innocent")
    print(f"| Trouble | {' | '.join(map(str.capitalize, columns))} |\n|---|{'--:|' * len(columns)}")
    total = sum(counts.values(), Counter())
    for kind, own in [*sorted(counts.items()), ("All", total)]:
        print(f"| {kind} | {' | '.join(f'{own[name]:,}' for name in columns)} |")
    print(
        f"\n{total['right'] / total['incidents']:.1%} of incidents have the right cause "
        f"({total['early_right'] / total['early']:.1%} at first sight), with "
        f"{total['incidents'] / (total['causes'] - total['missed']):.2f} for each cause that is not missed."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.incidents", description=__doc__)
    parser.add_argument("--seed", type=int, default=12)
    parser.add_argument("--worlds", type=int, default=135)
    parser.add_argument("--services", type=int, default=4, help="of the corpus of logins")
    options, counts = parser.parse_args(), defaultdict(Counter)
    for label, size in ((label_worlds, options.worlds), (label_logins, options.services)):
        with tempfile.TemporaryDirectory() as data, EventStore(Path(data)) as store:
            for kind, own in score(store, *label(store, options.seed, size)).items() if size else ():
                counts[kind] += own
    report(counts)


if __name__ == "__main__":
    main()
