"""A deny list for nginx. It proposes the addresses with evidence of abuse, and says why it leaves the others out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_network

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries import abuse
from throttlewatch.analytics.queries.pages.ranking import Caller, top
from throttlewatch.analytics.queries.pages.scope import Scope
from throttlewatch.limiter.policies.addresses import Addresses
from throttlewatch.limiter.policies.ranges import NAMED_RANGES
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.nginx import comment, real_ip_note
from throttlewatch.overrides.requests import Network, read_network
from throttlewatch.text import counted

ACCOUNTS_THRESHOLD, REFUSALS_THRESHOLD = 10, 100
"""As in the shipped rules."""

_LOCAL = [ip_network(text) for text in (*NAMED_RANGES["private"], "0.0.0.0/8", "224.0.0.0/3", "::/64", "ff00::/8")]
_ADDRESSES = Addresses(ipv6_prefix=48)


@dataclass
class Candidate:
    """`reason` is why it is `proposed`, or why not. One that is `guarded` cannot be ticked."""

    address: str
    rejections: int
    clients: list[str]
    reason: str = ""
    proposed: bool = False
    guarded: bool = False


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


def candidates(
    store: EventStore, scope: Scope, by: Caller, limit: int, allowlist: Allowlist, now: float
) -> list[Candidate]:
    """The addresses of the offenders in view, the most refused first, and then those that guess under the limits."""
    names = [row["name"] for row in top(store, scope, by, limit, trends=False)["rows"]]
    found = [Candidate(**row) for row in abuse.addresses_of(store, scope, by, names)] if names else []
    refused = {row.address for row in found}
    guessing = abuse.guessing_addresses(store, scope, by == "network", ACCOUNTS_THRESHOLD, limit)
    found += [Candidate(**row) for row in guessing if row["address"] not in refused]
    for row in found:
        network = None if "%" in row.address else read_network(row.address)
        row.reason = _why_allowlisted(network, allowlist) if network else "not an address"
        row.guarded = bool(row.reason)
    if open_ones := {row.address: row for row in found if not row.guarded}:
        evidence = abuse.evidence(store, scope, open_ones, by == "network", ACCOUNTS_THRESHOLD)
        shared = abuse.sharing(store, open_ones, scope.start, max(scope.end, int(now)), by == "network")
        for address, row in open_ones.items():
            abuse_found = _describe(evidence[address])
            row.proposed = bool(abuse_found) and address not in shared
            row.reason = f"shared by {shared[address].people:,} signed-in users" if address in shared else abuse_found
            row.reason = row.reason or "no evidence of abuse"
    return found


def _why_allowlisted(network: Network, allowlist: Allowlist) -> str:
    if any(local.version == network.version and local.overlaps(network) for local in _LOCAL):
        return "private or local"
    return allowlist.reason(network)


def _describe(evidence: abuse.AbuseEvidence) -> str:
    if evidence.accounts > ACCOUNTS_THRESHOLD:
        return f"failed or was refused on {evidence.accounts:,} accounts"
    if evidence.early_retries > REFUSALS_THRESHOLD:
        return f"ignored Retry-After through {evidence.early_retries:,} refusals"
    return ""


def choose(
    found: Sequence[Candidate], ticked: Collection[str], unticked: Collection[str], allowlist: Allowlist
) -> DenyList:
    """The proposal, as the operator has changed it."""
    chosen = DenyList(allowlist.proxies_of())
    for row in found:
        wanted = (row.proposed or row.address in ticked) and row.address not in unticked
        (chosen.denied if wanted and not row.guarded else chosen.left_out).append(row)
    return chosen
