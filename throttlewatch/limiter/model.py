"""What goes into a decision and what comes out."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from throttlewatch.limiter.policies.addresses import Address
from throttlewatch.limiter.web import responses

if TYPE_CHECKING:
    from throttlewatch.limiter.holds import Hold
    from throttlewatch.limiter.policies.policy import Policy


class Request(Struct, frozen=True, gc=False):
    """The facts about one request that policies can use."""

    method: str = "GET"
    path: str = "/"
    """Decoded. Whatever follows a `?` is taken as the query."""
    ip: str | None = None
    """The peer. If it is a trusted proxy, the client is taken from `forwarded_for`."""
    user: str | None = None
    client: str | None = None
    api_key: str | None = None
    """Only its fingerprint is kept or sent."""
    groups: Collection[str] = ()
    target: str | None = None
    """The account or resource that the request is aimed at."""
    query: str = ""
    cost: int = 1
    body_size: int = 0
    forwarded_for: str = ""
    user_agent: str = ""
    request_id: str = ""
    endpoint: str = ""
    """The route's template, where the caller knows it."""
    preflight: bool = False
    """A CORS preflight, which does not spend the budget of the request that it announces."""


NO_REQUEST = Request("", "")
"""Stands in for the request of a `hit` outside any."""


def check_cost(cost: int) -> None:
    if not isinstance(cost, int) or cost < 1:
        raise ValueError(f"a cost is a whole number from 1 up, not {cost!r}")


class Claim(Struct, gc=False, eq=False):
    """What a request asks of one policy. A store fills in the answer."""

    policy: Policy
    key: str
    cost: int
    wait_us: int = 0
    """Above 0 if the policy refuses."""
    remaining: int = 0
    reset_us: int = 0
    oversize: bool = False
    peak: int = 0
    """The most requests of this key that it saw in flight and waiting, itself included."""


GiveBack = Callable[[Sequence[Claim]], Awaitable[object] | None]
"""Undoes charges. Where that takes I/O on an event loop, it is under way and the result may be awaited."""


class Visit(Struct):
    """One decision in the making. Those made in a handler join the middleware's, and count as one request with it."""

    request: Request
    address: Address
    endpoint: str
    claims: list[Claim]
    header: Callable[[Any, str], str] | None = None
    """Reads a header from `raw`. Those that only a rejection needs are not read before."""
    raw: Any = None
    lane: Sequence[tuple[Policy, int]] = ()
    """Stands in for `claims` where the request was admitted at once."""
    headers: responses.RawHeaders | None = None
    """Those that the ASGI middleware will add to the response."""
    outer: Visit | None = None
    refused: bool = False
    would_reject: bool = False
    finished: bool = False

    def join(self, outer: Visit) -> None:
        """Become part of `outer`, leaving out the policies that it has already been put to."""
        self.outer, self.endpoint, self.header, self.raw = outer, outer.endpoint, outer.header, outer.raw
        applied = {claim.policy.name for claim in outer.claims} | {policy.name for policy, _ in outer.lane}
        self.claims = [claim for claim in self.claims if claim.policy.name not in applied]


class Decision(Struct, gc=False):
    """The answer to a request. It is true when allowed, and releases its slots at the end of a `with` block."""

    allowed: bool
    remaining: int | None = None
    """What is left under the tightest enforced policy; None if there is none."""
    policy: str | None = None
    """The refusing policy with the longest wait."""
    status: int = 200
    retry_after: float = 0.0
    """Seconds until the same request can be admitted."""
    claims: Sequence[Claim] = ()
    hold: Hold | None = None

    def release(self) -> None:
        """Free the request's concurrency slots. A second call does nothing."""
        if self.hold is not None:
            self.hold.release()

    def refund(self) -> None:
        """Say that the attempt succeeded, so `count: failures` policies do not count it."""
        if self.hold is not None:
            self.hold.refund()

    def response(self) -> responses.Response:
        """The body, status and headers with which to answer a refused request."""
        return responses.refusal(self)

    def __bool__(self) -> bool:
        return self.allowed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        if self.allowed:
            return f"Decision(allowed=True, remaining={self.remaining})"
        return f"Decision(allowed=False, policy={self.policy!r}, status={self.status}, retry_after={self.retry_after})"
