"""The allowlist: networks that must never be blocked."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from throttlewatch.limiter.policies.ranges import NAMED_RANGES, expand
from throttlewatch.overrides.requests import Network, overlaps, read_network
from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import overrides

FOLLOWER_GONE_AFTER = timedelta(seconds=75)
"""A limiter reports every 30 seconds."""
PROXY_KNOWN_FOR = timedelta(days=7)

_CDNS = {"cloudflare": "Cloudflare", "fastly": "Fastly"}
_PRIVATE = [ipaddress.ip_network(text) for text in NAMED_RANGES["private"]]
_MOST_PROXIES = {4: 2**23, 6: 2**101}
"""Public addresses for one service: a /9 and a /27, which hold the edges of several CDNs."""


class Allowlist:
    """A service's proxies guard against blocks that would hold in that service.

    Any limiter can report any range. Those past the cap guard only against blocks for that service alone, and only
    while it trusts them, since it would not enforce those.
    """

    def __init__(self, db: Transaction, never_block: Iterable[Network], now: datetime) -> None:
        self._reasons = dict.fromkeys(never_block, "is in `never_block`")
        for name, title in _CDNS.items():
            for text in NAMED_RANGES[name]:
                self._reasons.setdefault(
                    ipaddress.ip_network(text), f"is an edge of {title}, with many callers behind it"
                )
        last_seen: dict[str, dict[str, datetime]] = defaultdict(dict)
        for each in sorted(overrides.followers_since(db, now - PROXY_KNOWN_FOR), key=lambda each: each.seen_at):
            last_seen[each.service] |= dict.fromkeys(each.trusted_proxies, each.seen_at)
        self.proxies: dict[str, list[Network]] = defaultdict(list)
        self.past_the_cap: dict[str, list[Network]] = defaultdict(list)
        for service, texts in last_seen.items():
            seen = {network: at for text, at in texts.items() for network in map(read_network, expand([text]))}
            room = dict(_MOST_PROXIES)
            for network in sorted(filter(None, seen), key=lambda network: network.num_addresses):
                if not any(overlaps(network, own) and own.prefixlen <= network.prefixlen for own in _PRIVATE):
                    room[network.version] -= network.num_addresses
                    if room[network.version] < 0:
                        self.past_the_cap[service] += [network] * (seen[network] >= now - FOLLOWER_GONE_AFTER)
                        continue
                self.proxies[service].append(network)

    def proxies_of(self, service: str = "") -> list[str]:
        """Those that the limiters of the past week trusted, in one service or in all."""
        found = (proxy for name, proxies in self.proxies.items() if service in ("", name) for proxy in proxies)
        return list(dict.fromkeys(map(str, found)))

    def reason(self, network: Network, service: str = "") -> str:
        """Why this network must not be blocked, in one service or in all. Empty if it may."""
        for listed, why in self._reasons.items():
            if overlaps(listed, network):
                return f"{listed} {why}"
        for name, proxies in [*self.proxies.items(), (service, self.past_the_cap.get(service, []))]:
            if service in ("", name) and (proxy := next((one for one in proxies if overlaps(one, network)), None)):
                return f"{proxy} is a trusted proxy of {name}, with many callers behind it"
        return ""

    def unenforced_in(self, network: Network) -> list[str]:
        """The services that take this network for a proxy, although it may be blocked."""
        return [name for name, wide in self.past_the_cap.items() if any(overlaps(one, network) for one in wide)]
