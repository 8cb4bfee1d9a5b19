"""Finds logins by addresses that take part in an attack. Times are milliseconds since the epoch.

An IPv6 network of size /64 is one address here, since whoever has one of its addresses has them all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from throttlewatch.alerts.evaluation.address_attempts import Address
from throttlewatch.alerts.evaluation.episodes import Breach
from throttlewatch.alerts.rules.kinds import GRACE_MS, TakeoverRule, WindowRule
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.logins import (
    KNOWN_FOR_MS,
    Attempt,
    attempts_of,
    good_hours,
    logins_amid_failures,
    unfamiliar_logins,
)
from throttlewatch.analytics.queries.alerting.selection import Group, Selection, ip_prefix
from throttlewatch.analytics.queries.alerting.window_count import WindowCount
from throttlewatch.state.records import Episode, Labels
from throttlewatch.times import HOUR_MS

_LOOKS_PER_WINDOW = 12
_ABOVE_AFTER_REFUSALS = 10  # An alert on refusals alone does not show guessing, so the address has to.

_Attacks = Sequence[tuple[WindowRule, Sequence[Episode]]]


class _Suspect(NamedTuple):
    login: Attempt
    ip: str
    address: Group
    attack_fired_at: int
    above: int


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
    attacks: _Attacks,
    raised: Sequence[Episode],
    start: int,
    end: int,
) -> Iterator[Breach]:
    """A breach for each of the `logins` that is known by some time in `[start, end)` to be an attacker's.

    The first guess can be the right one, so a login is looked at after the grace, and again and again for a window.
    Logins that have `raised` an alert are not looked into again.
    """
    known = {one.labels for one in raised if one.breached_until_ms > start and one.fired_at_ms < end}
    if not (suspects := list(_suspects(store, rule, logins, attacks, known, start - rule.window - GRACE_MS, end))):
        return
    first, last = min(one.login.time for one in suspects), max(one.login.time for one in suspects)
    everyone, groups = attempts_by_address(logins.origins), list({one.address for one in suspects})
    attempts = attempts_of(store, everyone, groups, first - rule.window, min(last + rule.window + GRACE_MS + 1, end))
    addresses = {group: Address(attempts.get(group, ()), rule.window) for group in groups}
    waits = [GRACE_MS + rule.window * look // _LOOKS_PER_WINDOW for look in range(_LOOKS_PER_WINDOW + 1)]
    suspicious = {}
    for one in suspects:
        looks = (one.login.time + wait for wait in waits if one.login.time + wait < end)
        if moments := addresses[one.address].suspicious(one.login, looks, one.above):
            suspicious[one] = moments
    if not suspicious:
        return
    history = good_hours(store, logins.origins, {one.ip for one in suspicious}, first - KNOWN_FOR_MS - HOUR_MS, last)
    for (login, ip, group, attack_fired_at, _), moments in suspicious.items():
        address = addresses[group]
        if (proven_at := address.proven_at(login, moments, history.get(ip, ()))) is not None:
            fires_at = max(attack_fired_at, proven_at)
            failed = max(address.everyone.failed.at(moment) for moment in (proven_at, fires_at))
            yield Breach(_labels(ip, login.account), fires_at, login.time + waits[-1] + 1, fires_at, failed)


def _suspects(
    store: EventStore,
    rule: TakeoverRule,
    logins: Selection,
    attacks: _Attacks,
    known: Collection[Labels],
    start: int,
    end: int,
) -> Iterator[_Suspect]:
    """The unfamiliar logins of `[start, end)` that fall under an attack, or at most a window before one."""
    by_labels: dict[Labels, list[tuple[int, int, int]]] = defaultdict(list)
    for other, episodes in attacks:
        above = max(rule.above, _ABOVE_AFTER_REFUSALS) if other.of == ["refusals"] else rule.above
        for attack in episodes:
            if attack.fired_at_ms < end and attack.resolves_at_ms > start:
                by_labels[attack.labels].append((attack.fired_at_ms, attack.resolves_at_ms, above))
    if not by_labels:
        return
    everyone = attempts_by_address(logins.origins)
    lowest = min(above for periods in by_labels.values() for *_, above in periods)
    found = logins_amid_failures(store, everyone, lowest, rule.window, start - 1, end)
    if not (addresses := [address for address, pairs in found if any(_labels(*pair) not in known for pair in pairs)]):
        return
    label_names = {tuple(name for name, _ in labels) for labels in by_labels}
    fields = sorted({"ip", "ip_prefix", "target", "user_agent"}.union(*label_names))
    by_address = replace(logins, group_by=everyone.group_by)
    for time, login in unfamiliar_logins(store, by_address, addresses, fields, start, end):
        latest = time + rule.window
        own = (by_labels.get(tuple((name, login[name]) for name in names), ()) for names in label_names)
        fired = {(first, above) for periods in own for first, last, above in periods if first <= latest and last > time}
        if _labels(login["ip"], login["target"]) not in known:
            attempt = Attempt(time, True, False, login["target"], login["user_agent"])
            yield from (_Suspect(attempt, login["ip"], (login["ip_prefix"],), *one) for one in sorted(fired))


def _labels(ip: str, target: str) -> Labels:
    return ("ip", ip), ("target", target)
