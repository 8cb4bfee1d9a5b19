"""How many of the labelled corpus's attacks the shipped rules find, and how often they page for nothing.

`python -m benchmarks.detection [--seed N] [--services N]`. An attack is found if its rule fires at that service during
its slot, and seen if any of the five does. An account that was taken is found if `login-after-attack` names it. A false
alarm is a look-alike or an ordinary week during which a rule fires, or a `login-after-attack` for an account that was
not taken.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import attack_corpus
from benchmarks.attack_corpus import DAY, DAYS, QUIET_DAYS, START, Case
from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.state.records import Episode

TAKEOVER = "login-after-attack"
RULES = ("credential-stuffing", "account-attack", "password-spray", TAKEOVER, "rejection-surge")


def judge(store: EventStore, seed: int, services: int) -> list[tuple[Case, list[Episode]]]:
    """Each case, and each service's ordinary week, with the alerts that began during it."""
    cases = attack_corpus.fill(store, seed, services)
    names = sorted({case.service for case in cases})
    cases += [Case("an ordinary week", "", name, START, START + QUIET_DAYS * DAY) for name in names]
    end = round(START + DAYS * DAY) * 1000
    alerts = backtest(store, load_rules(), end, None, end)

    def belongs(alert: Episode, case: Case) -> bool:
        labels = dict(alert.labels)
        service = labels.get("service") or (labels.get("target") or labels.get("client", "")).partition("@")[2]
        service = service or attack_corpus.service_at(labels.get("ip") or labels["client"])
        return service == case.service and case.start <= alert.fired_at_ms / 1000 < case.end

    return [(case, [alert for alert in alerts if belongs(alert, case)]) for case in cases]


def report(judged: list[tuple[Case, list[Episode]]]) -> None:
    found: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    total: Counter[str] = Counter()
    false: Counter[str] = Counter()
    paged: dict[str, Counter[str]] = {}
    for case, alerts in judged:
        fired = {alert.rule for alert in alerts}
        named = {dict(alert.labels)["target"] for alert in alerts if alert.rule == TAKEOVER}
        for key in (case.kind, case.rule):
            total[key] += 1
            found[key] += case.rule in fired
            seen[key] += not fired.isdisjoint(RULES)
        total[TAKEOVER] += len(case.taken)
        found[TAKEOVER] += len(named & case.taken)
        false[TAKEOVER] += len(named - case.taken)
        if not case.rule:
            false.update(fired - {TAKEOVER})
            paged.setdefault(case.kind, Counter()).update(fired)

    print("| Rule | Cases | Found | Recall | False alarms |\n|---|--:|--:|--:|--:|")
    for rule in RULES:
        print(f"| `{rule}` | {total[rule]:,} | {found[rule]:,} | {found[rule] / total[rule]:.0%} | {false[rule]} |")
    print("\n| Attack | Cases | Found by its rule | Seen by any of the five |\n|---|--:|--:|--:|")
    for kind in sorted({case.kind for case, _ in judged if case.rule}):
        print(f"| {kind} | {total[kind]} | {found[kind]} | {seen[kind]} |")
    print("\n| Look-alike | Cases | Raised one of the five | Rules that fired, in how many cases |\n|---|--:|--:|---|")
    for kind, rules in sorted(paged.items()):
        listed = ", ".join(f"`{rule}` {count}" for rule, count in rules.most_common())
        print(f"| {kind} | {total[kind]} | {seen[kind]} | {listed} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--services", type=int, default=8, help="at most 32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data, EventStore(Path(data)) as store:
        report(judge(store, options.seed, options.services))


if __name__ == "__main__":
    main()
