"""The proxies in front of an application, and the walk back through the addresses that they forward."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Addresses, Networks
from throttlewatch.limiter.policies.values import UNIX_SOCKET

X_FORWARDED_FOR, FORWARDED = "x-forwarded-for", "forwarded"

_MOST_HOPS = 32
_LONGEST_FORWARDED = 4096
_REVERSED_PARAMETER = re.compile(r'((?:[^",;]|"(?:[^"]|"(?=\\(?:\\\\)*+(?!\\)))*+")*+)([,;]|\Z)')
"""A parameter of `Forwarded` and the mark before it, read backwards: a quote is escaped by what follows it."""


def entries_from_the_right(header: str, value: str) -> list[str]:
    """The addresses in a header's value, as written, the nearest first. A log has a plain list under any header."""
    if header == FORWARDED and "=" in value:
        return list(islice(_forwarded_nodes(value), _MOST_HOPS))
    return [entry for entry in reversed(value.rsplit(",", _MOST_HOPS)) if entry.strip()]


def _forwarded_nodes(value: str) -> Iterator[str]:
    """The `for` of each element (RFC 7239). From the right, no quote that a caller left open can hide a proxy's."""
    backwards, position, node = value[-_LONGEST_FORWARDED:][::-1], 0, None
    while match := _REVERSED_PARAMETER.match(backwards, position):
        name, _, text = match[1][::-1].strip().partition("=")
        if name.lower() == "for":
            node = text
        elif name and node is None:
            node = "unknown"
        if match[2] != ";" and node is not None:
            yield node
            node = None
        if not match[2]:
            return
        position = match.end()


class Proxies:
    """`trusted` is their networks, or how many there are. `header` is the one that they set, in lower case."""

    def __init__(self, trusted: int | Sequence[str], addresses: Addresses, header: str = X_FORWARDED_FOR) -> None:
        self._hops, listed = (trusted, ()) if isinstance(trusted, int) else (0, trusted)
        self._networks = Networks(network for network in listed if network != UNIX_SOCKET)
        self._unix_socket = UNIX_SOCKET in listed
        self._addresses, self.header = addresses, header

    def trusts(self, peer: Address) -> bool:
        """Whether `peer` is a listed proxy. A number of hops vouches for nobody."""
        return self._unix_socket if peer is NO_ADDRESS else peer in self._networks

    def client(self, peer: Address, forwarded_for: str) -> Address:
        """Walk from the right to the first address that is no proxy. An unreadable entry ends the walk."""
        if not self._hops and not self.trusts(peer):
            return peer
        client = peer
        for hop, entry in enumerate(entries_from_the_right(self.header, forwarded_for), 1):
            address = self._addresses[entry]
            if address.number < 0:
                break
            client = address
            if hop == self._hops if self._hops else address not in self._networks:
                break
        return client
