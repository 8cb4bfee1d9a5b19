"""Client addresses: one normalized form for each, and sets of networks."""

import ipaddress
import re
from bisect import bisect_right
from collections.abc import Iterable
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from msgspec import Struct

from throttlewatch.events import clip
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies.ranges import expand

_IPV4_MAPPED = 0xFFFF << 32
_IPV4_BITS = 2**32 - 1
_IPV4_CARRIERS = {0, 0xFFFF, 0xFFFF << 16, 0x64FF9B << 64}
"""The /96s that end in an IPv4 address: compatible, mapped, translated (RFC 2765) and NAT64's own (RFC 6052)."""
_LOCAL_NAT64, _6TO4, _TEREDO = 0x64FF9B0001, 0x2002, 0x20010000
_LONGEST_ADDRESS = 80
_MOST_REMEMBERED = 32_768

_FORMS = [
    re.compile(pattern, re.ASCII)
    for pattern in (r"\[([^%\]]+).*", r"([^%]+)%.*", r"([^:]+):[^:]*", r"(.+)", r"(.+)[:.#]\d{1,5}")
]
"""Each captures the host. One that is an address as it stands is never taken for an address and a port."""
_PADDING = re.compile(r"\b0+(?=\d+\b)")


class Address(Struct, frozen=True, gc=False):
    text: str
    """Empty where there is none, and where it is that of a proxy which hides the caller's."""
    key: str
    """What shares a budget: an IPv4 address, or an IPv6 prefix."""
    number: int = -1
    """Its place in the IPv6 space, or -1 for text that is no address."""


NO_ADDRESS = Address("", "unknown")


class Addresses(Cache[str | None, Address]):
    """`addresses[text]` reads an address, and remembers the latest.

    Ports, brackets, quotes and zones go, and IPv4 that is written as IPv6 or has been translated to it is IPv4.
    Other text stands for itself.
    """

    def __init__(self, ipv6_prefix: int, nat64_prefixes: Iterable[str] = ()) -> None:
        super().__init__(_MOST_REMEMBERED)
        self._ipv6_prefix = ipv6_prefix
        translators = sorted(map(ipaddress.IPv6Network, nat64_prefixes), key=lambda network: -network.prefixlen)
        self._translators = [(int(network.network_address), network.prefixlen) for network in translators]

    def __missing__(self, text: str | None) -> Address:
        if text and len(text) > _LONGEST_ADDRESS:
            return self[clip(text.strip(), _LONGEST_ADDRESS)]
        return self.keep(text, self._parse(text) if text else NO_ADDRESS)

    def _parse(self, text: str) -> Address:
        host = text.strip(' \t\r\n"')
        if address := self._plain(host):
            return address
        for form in _FORMS:
            match = form.fullmatch(host.removeprefix("/"))  # As Java writes a socket's address.
            if match and (address := self._plain(_PADDING.sub("", match[1]))):
                return address
        return Address(clip(text), clip(text))

    def _plain(self, host: str) -> Address | None:
        try:
            if ":" in host:
                return self._ipv6(int.from_bytes(inet_pton(AF_INET6, host)))
            return Address(host, host, _IPV4_MAPPED | int.from_bytes(inet_pton(AF_INET, host)))
        except (OSError, ValueError):
            return None

    def _ipv6(self, number: int) -> Address:
        for prefix, length in self._translators:
            if not (number ^ prefix) >> (128 - length):
                return _ipv4(_embedded(number, length))
        if number >> 32 in _IPV4_CARRIERS and number >> 24:
            return _ipv4(number)
        text = inet_ntop(AF_INET6, number.to_bytes(16))
        if number >> 80 == _LOCAL_NAT64:
            # Under a prefix shorter than /96 the end is zero, and nothing says where the IPv4 address lies.
            return _ipv4(number) if number & 0xFFFFFF else Address(text, text, number)
        # A tunnel's user has the budget of its IPv4 address, but none of that address's trust or allowances.
        if number >> 112 == _6TO4:
            return Address(text, _ipv4(number >> 80).key, number)
        if number >> 96 == _TEREDO:
            return Address(text, _ipv4(~number).key, number)
        host_bits = 128 - self._ipv6_prefix
        prefix_text = inet_ntop(AF_INET6, (number >> host_bits << host_bits).to_bytes(16))
        return Address(text, f"{prefix_text}/{self._ipv6_prefix}" if host_bits else text, number)


def _ipv4(number: int) -> Address:
    """The address in the last 32 bits."""
    text = inet_ntop(AF_INET, (number & _IPV4_BITS).to_bytes(4))
    return Address(text, text, _IPV4_MAPPED | number & _IPV4_BITS)


def _embedded(number: int, prefix_length: int) -> int:
    """RFC 6052 puts the IPv4 address straight after the prefix, but leaves bits 64 to 71 empty."""
    if prefix_length == 96:
        return number
    without_gap = number >> 64 << 56 | number & 2**56 - 1
    return without_gap >> (88 - prefix_length)


class Networks:
    """A set of networks and named ranges, searched by bisection."""

    def __init__(self, networks: Iterable[str]) -> None:
        ranges, addresses = [], Addresses(128)
        for network in map(ipaddress.ip_network, expand(networks)):
            first = int(network.network_address)
            if network.num_addresses < 2**32 or network.version == 4:  # In the form that its addresses are read in.
                first = addresses[str(network.network_address)].number
            ranges.append((first, first + network.num_addresses))
        self._edges: list[int] = []
        for first, end in sorted(ranges):
            if self._edges and first <= self._edges[-1]:
                self._edges[-1] = max(end, self._edges[-1])
            else:
                self._edges += first, end

    def __contains__(self, address: Address) -> bool:
        return bisect_right(self._edges, address.number) % 2 == 1
