"""The allowlist: networks that must never be blocked."""

import ipaddress
from collections.abc import Iterable
from datetime import datetime, timedelta

from throttlewatch.limiter.policies.ranges import NAMED_RANGES, expand
from throttlewatch.overrides.requests import Network, read_network
from throttlewatch.state.database import Transaction
from throttlewatch.state.tables import overrides

_CDNS = {"cloudflare": "Cloudflare", "fastly": "Fastly"}
_PROXY_KNOWN_FOR = timedelta(days=7)


class Allowlist:
    def __init__(self, db: Transaction, never_block: Iterable[Network], now: datetime) -> None:
        self._reasons = dict.fromkeys(never_block, "is in `never_block`")
        for name, title in _CDNS.items():
            for text in NAMED_RANGES[name]:
                self._reasons.setdefault(
                    ipaddress.ip_network(text), f"is an edge of {title}, with many callers behind it"
                )
        followers = overrides.followers_since(db, now - _PROXY_KNOWN_FOR)
        self._trusted: list[tuple[str, str]] = []
        for service, proxies in dict.fromkeys((each.service, tuple(each.trusted_proxies)) for each in followers):
            for network in filter(None, map(read_network, expand(proxies))):
                self._reasons.setdefault(network, f"is a trusted proxy of {service}, with many callers behind it")
                self._trusted.append((service, str(network)))

    def proxies_of(self, service: str = "") -> list[str]:
        """Those that the limiters of the past week trusted, in one service or in all."""
        return list(dict.fromkeys(proxy for its_service, proxy in self._trusted if service in ("", its_service)))

    def reason(self, network: Network) -> str:
        """Why this network must not be blocked. Empty if it may."""
        for listed, why in self._reasons.items():
            if listed.version == network.version and listed.overlaps(network):
                return f"{listed} {why}"
        return ""
