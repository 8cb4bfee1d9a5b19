"""A decision in the making, and its place among the others about the same request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, AnyStr

from msgspec import Struct

from throttlewatch.limiter.decision import Decision, Response, limit_headers
from throttlewatch.limiter.headers import HeaderForm, Headers
from throttlewatch.limiter.policies.addresses import Address
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.request import Request

ReadHeader = Callable[[Any, str], str]
"""Reads a header, by its lower-case name, from an ASGI scope or a WSGI environ."""


class Admission(Struct):
    """One decision about a request. Those made further in join the outermost, and count as one request with it."""

    request: Request
    address: Address
    endpoint: str
    claims: list[Claim]
    header: ReadHeader | None = None
    """Reads a header from `raw`. Those that only a rejection needs are not read before."""
    raw: Any = None
    observed_as: str = ""
    """On the middleware's: the policy under which the application's own refusal of it is recorded."""
    decision: Decision | None = None
    outer: Admission | None = None
    may_queue: bool = False
    response: Response | None = None
    """What an adapter sends in the application's place."""
    inner: Sequence[Admission] = ()
    """On the outermost: those of the route's own policies that came after it, and before the handler."""
    earlier: Sequence[Claim] = ()
    """The outer request's claims on the policies that this one has left out. Its decision can settle them too."""
    is_named: bool = False
    refused: bool = False
    would_reject: bool = False
    is_undone: bool = False
    finished: bool = False

    def join(self, outer: Admission) -> None:
        self.outer, self.endpoint, self.header, self.raw = outer, outer.endpoint, outer.header, outer.raw
        self.observed_as = ""

    def release(self) -> None:
        if self.decision is not None:
            self.decision.release()

    def all_claims(self) -> list[Claim]:
        """Those that the response's headers tell of."""
        return self.claims + [claim for inner in self.inner for claim in inner.claims]

    def headers(self, form: HeaderForm[AnyStr], names: Iterable[AnyStr]) -> Headers[AnyStr]:
        """Those to add to the application's response, which has these `names` so far.

        A refusal has its own, and a response with a limit header is another limiter's to describe.
        """
        if self.refused:
            return []
        for name in names:
            if name.lower() in form.limit_names:
                return []
        added, header = limit_headers(self.all_claims() if self.inner else self.claims, form), self.header
        if added and header is not None and header(self.raw, "origin"):
            added.append(form.expose)  # A script on another origin can read only the headers that are named to it.
        return added
