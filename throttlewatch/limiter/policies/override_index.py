"""The blocks and changed limits in force, filed so that a request finds its own in a few look-ups."""

import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from throttlewatch.events import clip
from throttlewatch.events.overrides import WIDEST_PREFIX, OverrideEntry
from throttlewatch.limiter.policies.addresses import Address, Addresses
from throttlewatch.limiter.policies.keys import LONGEST_KEY, fingerprint
from throttlewatch.limiter.request import Request
from throttlewatch.text import fold

_IPV4_END = 2**48
"""IPv4 addresses are numbered as IPv4-mapped ones, which lie below this."""
_IPV4_REGION_BITS, _IPV6_REGION_BITS = 32 - WIDEST_PREFIX[4], 128 - WIDEST_PREFIX[6]

_Filed = dict[Any, tuple[OverrideEntry, ...]]


class OverrideIndex:
    """One thread changes it while requests read it, so each change is one step on one dict.

    Networks are filed by region, which is as wide as a network may be, and then by their own number of host bits.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, OverrideEntry] = {}
        self._clients: _Filed = {}
        self._users: _Filed = {}
        self._targets: _Filed = {}
        self._networks: _Filed = {}
        self._host_bits: dict[int, tuple[int, ...]] = {}
        self._addresses = Addresses(128)
        self._has_clipped_names = False

    @property
    def names_callers(self) -> bool:
        return bool(self._clients or self._targets)

    def add(self, entry: OverrideEntry) -> None:
        self.remove(entry.id)
        if len(entry.client) >= LONGEST_KEY or "\\" in entry.client:  # What `clip` may leave of a name.
            self._has_clipped_names = True
        for filed, key in self._places(entry):
            filed[key] = (entry, *filed.get(key, ()))
        self.by_id[entry.id] = entry

    def remove(self, override_id: str) -> None:
        if (entry := self.by_id.pop(override_id, None)) is not None:
            for filed, key in self._places(entry):
                if rest := tuple(each for each in filed[key] if each is not entry):
                    filed[key] = rest
                else:
                    del filed[key]

    def _places(self, entry: OverrideEntry) -> Iterator[tuple[_Filed, object]]:
        if entry.client:
            yield self._clients, entry.client
            for form in {entry.client, fold(entry.client)}:  # Folding would change a cut name's mark.
                yield self._users, form
        elif entry.target:
            yield self._targets, entry.target
        elif "/" not in entry.ip:
            yield self._place_of(self._addresses[entry.ip].number, 0)
        else:
            network = ipaddress.ip_network(entry.ip)
            first = self._addresses[str(network.network_address)].number
            yield self._place_of(first, network.max_prefixlen - network.prefixlen)

    def _place_of(self, first: int, host_bits: int) -> tuple[_Filed, object]:
        region = _region(first)
        if host_bits not in (known := self._host_bits.get(region, ())):
            self._host_bits[region] = tuple(sorted([*known, host_bits]))
        return self._networks, (first >> host_bits << 8) | host_bits

    def find(self, request: Request, address: Address) -> Sequence[OverrideEntry]:
        """Those that name this caller, expired ones too. A caller is found under each of its names.

        Names come before networks, and narrow networks before wide ones.
        """
        found: tuple[OverrideEntry, ...] = ()
        if self._clients:
            if client := request.client:
                found = self._clients.get(clip(client) if self._has_clipped_names else client, ())
            if user := request.user:
                found += self._users.get(clip(fold(user)) if self._has_clipped_names else fold(user), ())
            if request.api_key:
                found += self._clients.get(fingerprint(request.api_key), ())
        if self._targets and request.target is not None:
            found += self._targets.get(clip(fold(request.target)), ())
        if self._networks:
            number = address.number
            for host_bits in self._host_bits.get(_region(number), ()):
                found += self._networks.get((number >> host_bits << 8) | host_bits, ())
        return found

    def expired(self, now: float) -> Iterable[str]:
        return [entry.id for entry in self.by_id.values() if entry.expires_at <= now]


def _region(number: int) -> int:
    """Those of IPv6 are negative, to keep them apart from IPv4's."""
    return number >> _IPV4_REGION_BITS if number < _IPV4_END else -2 - (number >> _IPV6_REGION_BITS)
