"""Gives the limiter's request sequence the facts of a request that somebody else is serving."""

import re
from collections.abc import Awaitable
from urllib.parse import unquote

from msgspec import Struct

from throttlewatch.gate.connection import Call
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.policies.schema import PolicyConfig
from throttlewatch.limiter.web.adapter import Adapter, Fields
from throttlewatch.limiter.web.identity import Identity, add_identity

X_FORWARDED_FOR = b"x-forwarded-for"

_SCHEME_AND_HOST = re.compile(r"^[A-Za-z][^:/?]*:(?://[^/?]*)?/?")


class Described(Struct, gc=False):
    """A caller's request, as a proxy or an application describes it."""

    headers: dict[bytes, list[bytes]]
    peer: str | None
    path: str
    query: str
    identity: Identity | None = None
    patience: float = float("inf")
    """The seconds for which the asker lets it wait in a queue."""


def describe(headers: dict[bytes, list[bytes]], peer: str | None, target: str) -> Described:
    """`target` is as in a request line, and is read as a Python server would read it."""
    if not target.startswith("/"):
        target = _SCHEME_AND_HOST.sub("/", target)
    path, _, query = target.partition("#")[0].partition("?")
    return Described(headers, peer, unquote(path).replace("?", "%3F") if "%" in path else path, query)


def take_last_hop(headers: dict[bytes, list[bytes]], only: bytes | None = None) -> str | None:
    """Remove the address that a proxy has appended to X-Forwarded-For, and return it."""
    earlier, _, last = b",".join(headers.get(X_FORWARDED_FOR, ())).rpartition(b",")
    if only is None or last.strip() == only:
        headers[X_FORWARDED_FOR] = [earlier]
    return last.strip().decode(errors="replace") or None


def longest_wait(policy: PolicyConfig) -> float:
    return policy.max_wait if policy.queue else 0


class GateAdapter(Adapter):
    """A request's `raw` is its `Described`, and its `connection` the `Call`. It sees no body and no response."""

    blocks = False

    def header(self, raw: Described, name: str, /) -> str:
        values = raw.headers.get(name.encode())
        return b", ".join(values).decode(errors="replace") if values else ""

    def query(self, raw: Described) -> str:
        return raw.query

    async def read_body(self, connection: Call, most_bytes: int) -> bytes:
        return b""

    def socket_peer(self, raw: Described, connection: Call) -> str | None:
        return raw.peer

    def read_templates(self, raw: Described) -> None:
        return None

    def add_user(self, raw: Described, fields: Fields) -> None:
        if raw.identity is not None:
            add_identity(raw.identity, fields)

    def decide(self, admission: Admission, connection: Call) -> Awaitable[Decision]:
        if admission.may_queue:
            # A proxy that gave up waiting would let the request through.
            if any(longest_wait(claim.policy.config) > admission.raw.patience for claim in admission.claims):
                self.say_once("A queue is not used: its `max_wait` is past the proxy's timeout. Run --print again.")
                admission.may_queue = False
            connection.may_queue = admission.may_queue
        return self.engine.adecide(admission)
