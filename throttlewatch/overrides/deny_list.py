"""An nginx deny list that leaves out, and names, whatever would block the innocent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from throttlewatch.analytics.queries.pages.offenders import NAMED_CLIENTS
from throttlewatch.limiter.policies.addresses import Addresses
from throttlewatch.limiter.policies.ranges import NAMED_RANGES
from throttlewatch.text import counted

Network = IPv4Network | IPv6Network

SHARED_FROM = 5
"""So many users, user agents or forwarded addresses make an address look shared."""

_OFF_LIMITS = {
    "private or local": [*NAMED_RANGES["private"], "0.0.0.0/8", "224.0.0.0/3", "::/128", "ff00::/8"],
    "Cloudflare's edge": NAMED_RANGES["cloudflare"],
    "Fastly's edge": NAMED_RANGES["fastly"],
}
_ADDRESSES = Addresses(ipv6_prefix=48)
_SIGNS = {"users": "signed-in users", "forwarded": "forwarded addresses", "user_agents": "user agents"}


@dataclass
class DenyList:
    """`denied` denies only parsed addresses and networks, so no caller's text can become a directive."""

    denied: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[dict[str, Any]] = field(default_factory=list)

    def for_nginx(self, heading: str) -> str:
        lines = [_comment(heading)]
        for row in self.denied:
            note = "; ".join([counted(row["rejections"], "rejection"), *row["clients"]])
            lines.append(f"deny {row['address']};  {_comment(note)}")
        lines += [_comment(f"Left out {row['address']}: {row['reason']}") for row in self.left_out]
        return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return "# " + text.encode("unicode_escape").decode()[:400]


def network_of(ip: str) -> str | None:
    """The /24 or /48 of an address."""
    address = _ADDRESSES[ip]
    if address.number < 0:
        return None
    return str(ip_network(f"{address.text}/{48 if ':' in address.text else 24}", strict=False))


def build_deny_list(
    addresses: Iterable[Mapping[str, Any]], never_block: Sequence[Network], whole_networks: bool
) -> DenyList:
    """From the rows of `offenders.addresses_of`. One shared address spares the whole of its network."""
    off_limits = [(network, f"in never_block ({network})") for network in never_block]
    off_limits += [(ip_network(text), reason) for reason, listed in _OFF_LIMITS.items() for text in listed]
    result = DenyList()
    members: dict[Network, list[Mapping[str, Any]]] = defaultdict(list)
    for row in addresses:
        address = _ADDRESSES[row["ip"]]
        if address.number < 0:
            result.left_out.append({"address": row["ip"], "rejections": row["rejections"], "reason": "not an address"})
            continue
        members[ip_network(str(network_of(address.text)) if whole_networks else address.text)].append(row)
    for network, rows in members.items():
        entry = {
            "address": str(network if whole_networks else network.network_address),
            "rejections": sum(row["rejections"] for row in rows),
        }
        reasons = [reason for kept, reason in off_limits if kept.version == network.version and kept.overlaps(network)]
        reasons += [
            f"looks shared ({row[sign]:,} {name}{' at ' + row['ip'] if whole_networks else ''})"
            for row in rows
            for sign, name in _SIGNS.items()
            if row[sign] >= SHARED_FROM
        ]
        if reasons:
            result.left_out.append(entry | {"reason": reasons[0]})
        else:
            clients = sorted({client for row in rows for client in row["clients"]})
            result.denied.append(entry | {"clients": clients[:NAMED_CLIENTS]})
    result.denied.sort(key=lambda row: -row["rejections"])
    return result
