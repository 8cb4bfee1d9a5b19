"""An nginx deny list that leaves out, and names, whatever would block the innocent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from throttlewatch.analytics.queries.pages.offenders import NAMED_CLIENTS
from throttlewatch.limiter.policies.addresses import Addresses
from throttlewatch.text import counted

Network = IPv4Network | IPv6Network

SHARED_FROM = 5
"""So many users, user agents or forwarded addresses make an address look shared."""

# The CDNs' ranges are those that they publish for their edges.
_OFF_LIMITS = {
    "private or local": """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16
        224.0.0.0/3 ::/127 fc00::/7 fe80::/10 ff00::/8""",
    "Cloudflare's edge": """103.21.244.0/22 103.22.200.0/22 103.31.4.0/22 104.16.0.0/13 104.24.0.0/14 108.162.192.0/18
        131.0.72.0/22 141.101.64.0/18 162.158.0.0/15 172.64.0.0/13 173.245.48.0/20 188.114.96.0/20 190.93.240.0/20
        197.234.240.0/22 198.41.128.0/17 2400:cb00::/32 2405:8100::/32 2405:b500::/32 2606:4700::/32 2803:f800::/32
        2a06:98c0::/29 2c0f:f248::/32""",
    "Fastly's edge": """23.235.32.0/20 43.249.72.0/22 103.244.50.0/24 103.245.222.0/23 103.245.224.0/24 104.156.80.0/20
        140.248.64.0/18 140.248.128.0/17 146.75.0.0/17 151.101.0.0/16 157.52.64.0/18 167.82.0.0/17 167.82.128.0/20
        167.82.160.0/20 167.82.224.0/20 172.111.64.0/18 185.31.16.0/22 199.27.72.0/21 199.232.0.0/16 2a04:4e40::/32
        2a04:4e42::/32""",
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
    return address.key if ":" in address.text else str(ip_network(f"{address.text}/24", strict=False))


def build_deny_list(
    addresses: Iterable[Mapping[str, Any]], never_block: Sequence[Network], whole_networks: bool
) -> DenyList:
    """From the rows of `offenders.addresses_of`. One shared address spares the whole of its network."""
    off_limits = [(network, f"in never_block ({network})") for network in never_block]
    off_limits += [(ip_network(text), reason) for reason, listed in _OFF_LIMITS.items() for text in listed.split()]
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
