"""Finds logins by addresses that take part in an attack. Times are milliseconds since the epoch.

An IPv6 network of size /64 is one address here, since whoever has one of its addresses has them all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from throttlewatch.alerts.evaluation.episodes import Breach
from throttlewatch.alerts.rules.kinds import GRACE_MS, TakeoverRule
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.logins import (
    KNOWN_FOR_MS,
    logins_amid_failures,
    track_records,
    unfamiliar_logins,
)
from throttlewatch.analytics.queries.alerting.selection import Group, Selection, ip_prefix
from throttlewatch.analytics.queries.alerting.window_count import WindowCount
from throttlewatch.state.records import Episode, Labels
from throttlewatch.times import HOUR_MS

_Login = dict[str, str]


def attempts_by_address(origins: Sequence[str]) -> Selection:
    return Selection(origins, True, ["ip_prefix"], of=["failures", "successes"])


def address_of(labels: Labels) -> Group:
    """The group of `attempts_by_address` that an alert is about."""
    return (ip_prefix(dict(labels)["ip"]),)


def failed_accounts(rule: TakeoverRule, origins: Sequence[str], addresses: Sequence[Group]) -> WindowCount:
    """By address, the accounts that it failed on and has not logged in to."""
    failures = replace(attempts_by_address(origins), of=["failures"])
    return WindowCount(failures, rule.window, "target", forgive=True, groups=addresses)


def takeovers(
    store: EventStore,
    rule: TakeoverRule,
    logins: Selection,
    attacks: Sequence[Episode],
    raised: Sequence[Episode],
    start: int,
    end: int,
) -> Iterator[Breach]:
    """A breach for each of the `logins` that is known by some time in `[start, end)` to be an attacker's.

    Where an attacker shares an address, as at a mobile carrier, the others are told apart by their user agents: theirs
    logged in from there more often than they failed, until a window before. Logins that have `raised` an alert are
    not looked into again.
    """
    known = {one.labels for one in raised if one.breached_until_ms > start and one.fired_at_ms < end}
    if not (suspects := list(_suspects(store, rule, logins, attacks, known, start - rule.window - GRACE_MS, end))):
        return
    callers, times = {(login["ip"], login["user_agent"]) for _, login, _ in suspects}, [one[0] for one in suspects]
    records = track_records(store, logins.origins, callers, min(times) - KNOWN_FOR_MS - HOUR_MS, max(times))
    for time, login, breach in suspects:
        hours = records.get((login["ip"], login["user_agent"]), ())
        if sum(balance for hour_end, balance in hours if time - KNOWN_FOR_MS < hour_end <= time - rule.window) <= 0:
            yield breach


def _suspects(
    store: EventStore,
    rule: TakeoverRule,
    logins: Selection,
    attacks: Sequence[Episode],
    known: Collection[Labels],
    start: int,
    end: int,
) -> Iterator[tuple[int, _Login, Breach]]:
    """The logins of `[start, end)` that fall under an attack, from an address that is failing on several accounts.

    Either may begin up to a window after the login, since the first guess can be the right one. People who mistyped
    together are given the grace to log in: after it, the address must still have as many failed accounts as logins.
    """
    by_labels: dict[Labels, list[tuple[int, int]]] = defaultdict(list)
    for attack in attacks:
        if attack.fired_at_ms < end and attack.resolves_at_ms > start:
            by_labels[attack.labels].append((attack.fired_at_ms, attack.resolves_at_ms))
    everyone = attempts_by_address(logins.origins)
    found = logins_amid_failures(store, everyone, rule.above, rule.window, start - 1, end) if by_labels else []
    if not (addresses := [address for address, pairs in found if any(_labels(*pair) not in known for pair in pairs)]):
        return
    failing: dict[Group, list[tuple[int, int, int]]] = defaultdict(list)
    count = failed_accounts(rule, logins.origins, addresses)
    for address, first, last, peak in count.above(store, rule.above, start - 1, end):
        failing[address].append((first, last, peak))
    if not failing:
        return
    unforgiven: dict[Group, list[tuple[int, int]]] = defaultdict(list)
    count = replace(count, groups=list(failing), may_equal_logins=True)
    for address, first, last, _ in count.above(store, 0, start - 1, end):
        unforgiven[address].append((first, last))
    label_names = {tuple(name for name, _ in labels) for labels in by_labels}
    fields = sorted({"ip", "ip_prefix", "target", "user_agent"}.union(*label_names))
    by_address = replace(logins, group_by=everyone.group_by)
    for time, login in unfamiliar_logins(store, by_address, list(failing), fields, start, end):
        latest = time + rule.window
        own = (by_labels.get(tuple((name, login[name]) for name in names), ()) for names in label_names)
        fired = [first for periods in own for first, last in periods if first <= latest and last > time]
        failed = [
            (first, peak) for first, last, peak in failing[login["ip_prefix"],] if first <= latest and last >= time
        ]
        moments = (max(time, first) + GRACE_MS for first, _ in failed)
        proven = [at for at in moments if any(first <= at < last for first, last in unforgiven[login["ip_prefix"],])]
        if fired and proven and (labels := _labels(login["ip"], login["target"])) not in known:
            fires_at, peak = max(min(fired), proven[0]), max(peak for _, peak in failed)
            yield time, login, Breach(labels, fires_at, latest + GRACE_MS + 1, fires_at, peak)


def _labels(ip: str, target: str) -> Labels:
    return ("ip", ip), ("target", target)
