"""The networks that must never be blocked."""

import ipaddress
from collections.abc import Iterable

from throttlewatch.limiter.policies.ranges import NAMED_RANGES, expand
from throttlewatch.overrides.orders import Network, read_network
from throttlewatch.state.override_records import Follower

_CDNS = {"cloudflare": "Cloudflare", "fastly": "Fastly"}


class Guards:
    """`followers` say which proxies their services trust."""

    def __init__(self, never_block: Iterable[Network], followers: Iterable[Follower]) -> None:
        self._guarded = dict.fromkeys(never_block, "is in `never_block`")
        for name, title in _CDNS.items():
            for text in NAMED_RANGES[name]:
                self._guarded.setdefault(
                    ipaddress.ip_network(text), f"is an edge of {title}, with many callers behind it"
                )
        for service, proxies in dict.fromkeys((each.service, tuple(each.trusted_proxies)) for each in followers):
            for network in filter(None, map(read_network, expand(proxies))):
                self._guarded.setdefault(network, f"is a trusted proxy of {service}, with many callers behind it")

    def objection(self, ip: str) -> str | None:
        """Why this address or network must not be blocked."""
        network = ipaddress.ip_network(ip)
        for guarded, why in self._guarded.items():
            if guarded.version == network.version and guarded.overlaps(network):
                return f"{ip} cannot be blocked: {guarded} {why}"
        return None
