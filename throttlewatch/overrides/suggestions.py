"""What the form for overrides is filled in with, for some alerts or for one caller."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import Selection
from throttlewatch.analytics.queries.callers import CounterUse, commonest_addresses, counters_used
from throttlewatch.analytics.queries.pages.scope import unit_of
from throttlewatch.events.overrides import OverrideAction
from throttlewatch.limiter.policies.addresses import NO_ADDRESS
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.assessment import Subject, assess
from throttlewatch.overrides.requests import MOST_AT_ONCE, overlaps, read_network
from throttlewatch.text import counted
from throttlewatch.times import DAY_MS, HOUR_MS

_FIELDS = {"client": "client", "user": "client", "ip": "ip", "ip_prefix": "ip", "network": "ip", "target": "target"}
_MOST_UNTICKED = 10


@dataclass(frozen=True)
class Suggestion:
    """Its own `service` and `policy`, if it has them, hold in place of the form's."""

    field: str
    value: str
    ticked: bool = True
    note: str = ""
    service: str = ""
    policy: str = ""

    @property
    def terms(self) -> dict[str, str]:
        return {self.field: self.value} | ({"service": self.service, "policy": self.policy} if self.policy else {})


@dataclass(frozen=True)
class FilledForm:
    action: OverrideAction
    suggestions: Sequence[Suggestion] = ()
    service: str = ""
    policy: str = ""
    limit: str = ""
    duration: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Occasion:
    """The refusals and failed logins that an action answers, and the callers that an alert or a page `names`."""

    rows: Sequence[Selection]
    start_ms: int
    end_ms: int
    names: Sequence[Mapping[str, str]] = field(default_factory=list)
    is_alert: bool = False
    is_doubtful: bool = False
    """A release may have made innocent callers flood, so a person must choose among them."""


def suggest(
    store: EventStore, action: OverrideAction, occasion: Occasion, allowlist: Allowlist, now_ms: int
) -> FilledForm:
    """Raises `StoreError`."""
    if action == "block":
        return FilledForm(action, _blocks(store, occasion, allowlist, now_ms))
    if action == "reset":
        used = counters_used(store, occasion.rows, max(occasion.start_ms, now_ms - DAY_MS), now_ms + 1)
        return FilledForm(action, _resets(used, named_callers(occasion), now_ms))
    return _limit(counters_used(store, occasion.rows, occasion.start_ms, occasion.end_ms), named_callers(occasion))


def named_callers(occasion: Occasion) -> list[Suggestion]:
    """Unticked. A client that reads as an address may be a lie, so it stays a `client` until an event bears it out."""
    pairs = ((_FIELDS[label], name) for labels in occasion.names for label, name in labels.items() if label in _FIELDS)
    return [
        Suggestion(field, unit_of(name) if field == "ip" else name, False)
        for field, name in dict.fromkeys(pairs)
        if name not in ("", NO_ADDRESS.key)
    ]


def _blocks(store: EventStore, occasion: Occasion, allowlist: Allowlist, now_ms: int) -> list[Suggestion]:
    """Attackers' addresses are ticked. With none, so is a caller whom a person chose, unless it seems innocent."""
    named = [one for one in named_callers(occasion) if one.field != "target"]
    named = [one for one in named if one.field == "ip" or not read_network(one.value)]
    seen = commonest_addresses(store, occasion.rows, occasion.start_ms, occasion.end_ms, 5 * MOST_AT_ONCE)
    period = occasion.start_ms, occasion.end_ms
    subjects = [Subject("client" if one.field == "client" else "ip", one.value, *period) for one in named]
    subjects += [Subject("ip", address, *period) for address in seen if read_network(address)]
    found, chosen, doubted = [], [], []
    for subject, one in assess(store, subjects, occasion.rows[0].origins, now_ms).items():
        guard = (network := read_network(subject.name)) and allowlist.reason(network)
        note = guard or f"{one.title}: {one.reason}"
        if occasion.is_doubtful and one.may_block and not (guard or one.is_guessing):
            doubted.append(Suggestion(subject.by, subject.name, False, f"{note}, unless a release made it retry"))
            continue
        found.append(Suggestion(subject.by, subject.name, one.may_block and not guard, note))
        if len(found) <= len(named) and not guard and one.verdict in ("attacker", "unknown"):
            chosen.append(found[-1])
    if not (ticked := [one for one in found if one.ticked]) and not occasion.is_alert:
        return [replace(one, ticked=one in chosen) for one in found[:_MOST_UNTICKED]]
    return ticked + doubted + [one for one in found if not one.ticked][:_MOST_UNTICKED]


def _is_lock(used: CounterUse) -> bool:
    return "target" in used.key_kind.split("+")


def _resets(used: Sequence[CounterUse], named: Sequence[Suggestion], now_ms: int) -> list[Suggestion]:
    """Each is one policy's counter. Accounts' locks are ticked, or else a short wait, but never a quota."""
    locks: dict[tuple[str, str, str], list[CounterUse]] = {}
    others: dict[tuple[str, ...], Suggestion] = {}
    for one in used:
        if _is_lock(one) and "ip" in one.key_kind.split("+") and len(named) == 1 and named[0].field == "ip":
            # By their account, this would also give its attackers fresh guesses.
            offered = Suggestion("ip", named[0].value, True, "its locks on accounts", one.service, one.policy)
            others["ip", one.service, one.policy] = offered
        elif _is_lock(one):
            locks.setdefault((one.target, one.service, one.policy), []).append(one)
        elif one.key_kind not in ("", "global") and one.until_ms > now_ms and (caller := _caller(one, named)):
            is_ticked = not others and one.until_ms <= now_ms + HOUR_MS
            offered = Suggestion(*caller, is_ticked, "refused now", one.service, one.policy)
            others.setdefault((*caller, one.service, one.policy), offered)
    ranked = []
    for (account, service, policy), own in locks.items():
        is_locked, tries = any(one.until_ms > now_ms for one in own), sum(one.events for one in own)
        note = "locked now" if is_locked else counted(tries, "failed or refused login")
        ranked.append((not is_locked, -tries, Suggestion("target", account, True, note, service, policy)))
    found = [one for *_, one in sorted(ranked, key=lambda entry: entry[:2])]
    found += [replace(one, ticked=one.ticked and not found) for one in others.values()]
    return found or [replace(one, ticked=one.field == "target") for one in named]


def _caller(used: CounterUse, named: Sequence[Suggestion]) -> tuple[str, str] | None:
    """Whose counter it is: the address's if the policy counts by that, and else the client's."""
    if not any(one.field != "target" for one in named):
        return None
    by_address = used.key_kind == "ip" or read_network(used.client)
    return ("ip", used.address) if by_address and used.address else ("client", used.client)


def _limit(used: Sequence[CounterUse], named: Sequence[Suggestion]) -> FilledForm:
    """The policy that refused most, of those that count by caller. A lock on logins is never offered."""
    totals, callers = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for one in used:
        if not _is_lock(one) and one.key_kind not in ("", "global"):
            totals[one.service, one.policy] += one.events
            callers[("ip", one.address) if read_network(one.client) else ("client", one.client)] += one.events
    addresses = [*filter(None, (read_network(value) for field, value in callers if field == "ip"))]
    ticked = []
    for each in named:
        claimed = read_network(each.value) if each.field == "client" else None
        if each.field != "target" and (not claimed or any(overlaps(claimed, real) for real in addresses)):
            ticked.append(Suggestion("ip" if claimed else each.field, each.value))
    seen = [Suggestion(*who, False, counted(count, "refusal")) for who, count in callers.most_common(_MOST_UNTICKED)]
    service, policy = max(totals, key=totals.__getitem__, default=("", ""))
    return FilledForm("limit", ticked or seen, service, policy)
