"""A deny list for nginx. It proposes attackers' addresses, and says why it leaves the others out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_network

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.callers import addresses_of, guessing_addresses
from throttlewatch.analytics.queries.pages.ranking import Caller, top
from throttlewatch.analytics.queries.pages.scope import Scope
from throttlewatch.limiter.policies.addresses import Addresses
from throttlewatch.limiter.policies.ranges import NAMED_RANGES
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.assessment import Subject, Verdict, assess
from throttlewatch.overrides.nginx import comment, real_ip_note
from throttlewatch.overrides.requests import MOST_AT_ONCE, Network, overlaps, read_network
from throttlewatch.text import counted
from throttlewatch.times import SECOND_MS

_LOCAL = [ip_network(text) for text in (*NAMED_RANGES["private"], "0.0.0.0/8", "224.0.0.0/3", "::/64", "ff00::/8")]
_ADDRESSES = Addresses(ipv6_prefix=48)


@dataclass
class Candidate:
    """`reason` is why it is `proposed`, or why not. One that is `guarded` cannot be ticked."""

    address: str
    rejections: int
    clients: list[str]
    verdict: Verdict
    reason: str
    proposed: bool
    guarded: bool


@dataclass
class DenyList:
    """`denied` has only parsed addresses and networks, so no caller's text can become a directive."""

    proxies: list[str]
    denied: list[Candidate] = field(default_factory=list)
    left_out: list[Candidate] = field(default_factory=list)

    def for_nginx(self, heading: str) -> str:
        lines = [comment(heading), *real_ip_note(self.proxies)]
        for row in self.denied:
            why = row.reason if row.proposed else "ticked by hand"
            note = "; ".join([counted(row.rejections, "rejection"), why, *row.clients])
            lines.append(f"deny {row.address};  {comment(note)}")
        lines += [
            comment(f"Left out {row.address}: {'unticked by hand' if row.proposed else row.reason}")
            for row in self.left_out
        ]
        return "\n".join(lines) + "\n"


def network_of(ip: str) -> str | None:
    """The /24 or /48 of an address."""
    address = _ADDRESSES[ip]
    if address.number < 0:
        return None
    return str(ip_network(f"{address.text}/{48 if ':' in address.text else 24}", strict=False))


def addresses_in_view(store: EventStore, scope: Scope, by: Caller, limit: int) -> list[str]:
    """Those of the offenders, the most refused first, and then those that guess under the limits."""
    names = [row["name"] for row in top(store, scope, by, limit, trends=False)["rows"]]
    refused = addresses_of(store, scope, by, names, MOST_AT_ONCE) if names else []
    return list(dict.fromkeys(refused + guessing_addresses(store, scope, by == "network", limit)))


def candidates(
    store: EventStore, scope: Scope, addresses: Sequence[str], allowlist: Allowlist, now: float
) -> list[Candidate]:
    """Each is assessed on all that it did in the range, whatever the filters."""
    subjects = [Subject("ip", address, scope.start * SECOND_MS, scope.end * SECOND_MS) for address in addresses]
    found = []
    for subject, one in assess(store, subjects, hindsight_ms=round(now * SECOND_MS)).items():
        network = None if "%" in subject.name else read_network(subject.name)
        guard = _why_allowlisted(network, allowlist) if network else "not an address"
        figures = one.evidence.refusals, one.evidence.clients, one.verdict
        found.append(Candidate(subject.name, *figures, guard or one.reason, one.may_block and not guard, bool(guard)))
    return found


def _why_allowlisted(network: Network, allowlist: Allowlist) -> str:
    return "private or local" if any(overlaps(local, network) for local in _LOCAL) else allowlist.reason(network)


def choose(
    found: Sequence[Candidate], ticked: Collection[str], unticked: Collection[str], allowlist: Allowlist
) -> DenyList:
    """The proposal, as the operator has changed it. An unticked address spares its network, and the other way round."""
    chosen, spared = DenyList(allowlist.proxies_of()), [*filter(None, map(read_network, unticked))]
    for row in found:
        network = None if row.guarded else read_network(row.address)
        is_wanted = network and (
            row.address in ticked or (row.proposed and not any(overlaps(network, other) for other in spared))
        )
        (chosen.denied if is_wanted and row.address not in unticked else chosen.left_out).append(row)
    return chosen
