"""Client addresses: one spelling for each, sets of networks, and the walk through `X-Forwarded-For`."""

import ipaddress
from bisect import bisect_right
from collections.abc import Iterable
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from msgspec import Struct

from throttlewatch.events import clip
from throttlewatch.limiter.policies.values import UNIX_SOCKET

_IPV4_MAPPED = 0xFFFF << 32
_LONGEST_ADDRESS = 64
_MOST_HOPS = 32
_MOST_REMEMBERED = 32_768


class Address(Struct, frozen=True, gc=False):
    text: str
    key: str
    """What shares a budget: an IPv4 address, or an IPv6 prefix."""
    number: int = -1
    """Its place in the IPv6 space, or -1 for text that is no address."""


NO_ADDRESS = Address("", "unknown")


class Addresses(dict[str | None, Address]):
    """`addresses[text]` reads an address, and remembers the latest.

    Ports, brackets and zones go, and IPv4 written as IPv6 is IPv4. Other text stands for itself.
    """

    def __init__(self, ipv6_prefix: int) -> None:
        self._ipv6_prefix = ipv6_prefix

    def __missing__(self, text: str | None) -> Address:
        if text and len(text) > _LONGEST_ADDRESS:
            return self[clip(text, _LONGEST_ADDRESS)]
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[text] = address = _parse(text, self._ipv6_prefix) if text else NO_ADDRESS
        return address


def _parse(text: str, ipv6_prefix: int) -> Address:
    host = text.strip()
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        if ":" not in host:
            return Address(host, host, _IPV4_MAPPED | int.from_bytes(inet_pton(AF_INET, host)))
        packed = inet_pton(AF_INET6, host.partition("%")[0])
    except (OSError, ValueError):
        return Address(clip(text), clip(text))
    number = int.from_bytes(packed)
    if number >> 32 == 0xFFFF:
        return _parse(inet_ntop(AF_INET, packed[12:]), ipv6_prefix)
    host_bits = 128 - ipv6_prefix
    prefix = inet_ntop(AF_INET6, (number >> host_bits << host_bits).to_bytes(16))
    return Address(inet_ntop(AF_INET6, packed), f"{prefix}/{ipv6_prefix}" if host_bits else prefix, number)


class Networks:
    """A set of networks, searched by bisection."""

    def __init__(self, networks: Iterable[str]) -> None:
        ranges = []
        for network in map(ipaddress.ip_network, networks):
            first = int(network.network_address) | (_IPV4_MAPPED if network.version == 4 else 0)
            ranges.append((first, first + network.num_addresses))
        self._edges: list[int] = []
        for first, end in sorted(ranges):
            if self._edges and first <= self._edges[-1]:
                self._edges[-1] = max(end, self._edges[-1])
            else:
                self._edges += first, end

    def __contains__(self, address: Address) -> bool:
        return bisect_right(self._edges, address.number) % 2 == 1


class Proxies:
    """The proxies in front of the application: their networks, or how many there are."""

    def __init__(self, trusted: int | list[str], addresses: Addresses) -> None:
        self._hops, listed = (trusted, []) if isinstance(trusted, int) else (0, trusted)
        self._networks = Networks(network for network in listed if network != UNIX_SOCKET)
        self._unix_socket = UNIX_SOCKET in listed
        self._addresses = addresses

    def trusts(self, peer: Address) -> bool:
        """Whether `peer` is a listed proxy. A number of hops vouches for nobody."""
        return self._unix_socket if peer is NO_ADDRESS else peer in self._networks

    def client(self, peer: Address, forwarded_for: str) -> Address:
        """Walk from the right to the first address that is no proxy. An unreadable entry ends the walk."""
        if not self._hops and not self.trusts(peer):
            return peer
        client = peer
        entries = [entry for entry in forwarded_for.rsplit(",", _MOST_HOPS) if entry.strip()]
        for hop, entry in enumerate(reversed(entries), 1):
            address = self._addresses[entry]
            if address.number < 0:
                break
            client = address
            if hop == self._hops if self._hops else address not in self._networks:
                break
        return client
