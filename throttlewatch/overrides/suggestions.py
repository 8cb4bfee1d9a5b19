"""The callers that the form offers to act on, for an alert or an offender."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from throttlewatch.events.overrides import OverrideAction
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Addresses
from throttlewatch.overrides.requests import read_network

Top = Mapping[str, Sequence[tuple[str, int]]]

_FIELDS = {"client": "client", "user": "client", "ip": "ip", "ip_prefix": "ip", "network": "ip", "target": "target"}
_ADDRESSES = Addresses(64)


@dataclass(frozen=True)
class Suggestion:
    field: str
    value: str
    ticked: bool
    note: str = ""


def suggest(action: OverrideAction, named: Mapping[str, str], top: Top, for_accounts: bool) -> list[Suggestion]:
    """Those that are `named` are ticked, and those seen with them are not, since a victim may be among these.

    With `for_accounts`, a reset is for the accounts, if there are any, and leaves their attackers' counters alone.
    """
    on_accounts = action == "reset" and for_accounts and bool(named.get("target") or top.get("target"))
    offered: dict[tuple[str, str], Suggestion] = {}

    def offer(field: str, value: str, ticked: bool, note: str = "") -> None:
        if field == "client" and (claimed := read_network(value)):
            seen = filter(None, (read_network(address) for address, _ in top.get("ip", ())))
            if not any(each.version == claimed.version and each.overlaps(claimed) for each in seen):
                return  # A client id that names an address other than the caller's own.
            field = "ip"
        if field == "ip" and not read_network(value):
            return
        if field == "ip" and action == "block" and "/" in (prefix := _ADDRESSES[value].key) and "/" not in value:
            value = prefix  # Whoever has one address of an IPv6 /64 has them all.
        if value and value != NO_ADDRESS.key and (field != "target" or action != "block"):
            offered.setdefault((field, value), Suggestion(field, value, ticked, note))

    for label, field in _FIELDS.items():
        if label in named:
            is_wanted = field == "target" if on_accounts else field != "target" or action != "block"
            offer(field, named[label], is_wanted)
    for field in ("ip", "client", "target"):
        for value, count in top.get(field, ()):
            ticked = on_accounts and field == "target" and not named.get("target")
            offer(field, value, ticked, f"seen {count:,} times" if count > 1 else "seen once")
    return sorted(offered.values(), key=lambda each: not each.ticked)
