"""What comes out of a decision, and what the caller is told of it."""

import asyncio
import math
from collections.abc import Sequence
from typing import AnyStr, NamedTuple, Self

import msgspec
from msgspec import Struct

from throttlewatch.events import BLOCKED
from throttlewatch.limiter.headers import TEXT, HeaderForm, Headers
from throttlewatch.limiter.holds import Hold, Ledger, Pending, finalize, to_refund, to_settle
from throttlewatch.limiter.policies.policy import Claim, Shortcut
from throttlewatch.limiter.request import Cost

QUOTA_EXCEEDED = "https://iana.org/assignments/http-problem-types#quota-exceeded"


class Response(NamedTuple):
    """A Flask view can return this as it is, and a Starlette one as `Response(*response)`."""

    body: bytes
    status: int
    headers: dict[str, str]


class Decision(Struct, gc=False):
    """The answer to a request. It is true when allowed, and releases its slots at the end of a `with` block."""

    allowed: bool
    remaining: int | None = None
    """What is left under the tightest enforced policy; None if there is none."""
    claims: Sequence[Claim] | Shortcut = ()
    """A shortcut stands for the claims of its charges, on `key` at `at_us`."""
    ledger: Ledger | None = None
    """Of an admitted request."""
    at_us: int = 0
    key: str = ""
    policy: str | None = None
    """The refusing policy with the longest wait."""
    status: int = 200
    retry_after: float = 0.0
    """Seconds until the same request can be admitted."""
    hold: Hold | None = None
    is_named: bool = False
    """Whether the application's code has named the policy."""

    def release(self) -> None:
        """Free the request's concurrency slots. A second call does nothing."""
        if self.hold is not None:
            self.hold.release()

    def refund(self) -> bool:
        """Give back what the request was charged. Beside a `count: failures` policy, it says that it succeeded.

        Of `refund` and `settle`, only the first call counts, and returns True.
        """
        if (ledger := self.ledger) is None:
            return False
        costs = to_refund(ledger.policies, self.charges(ledger), self.is_named)
        held = None if self.hold is None else self.hold.refund()
        others = finalize(ledger, {claim: 0 for claim in costs if not claim.policy.holds})
        return held is not None or others is not None

    def settle(self, cost: Cost) -> bool:
        """Give the real cost, for the policies that have a `unit` or by name. It may exceed what remains.

        On an event loop it does not wait for Redis.
        """
        return self._settle(cost) is not None

    async def asettle(self, cost: Cost) -> bool:
        """`settle`, and wait until the store has it. If this is cancelled, the store gets it all the same."""
        for giving_back in (pending := self._settle(cost)) or ():
            await asyncio.shield(giving_back)
        return pending is not None

    def _settle(self, cost: Cost) -> Pending | None:
        if (ledger := self.ledger) is None:
            return None
        return finalize(ledger, to_settle(ledger.policies, self.charges(ledger), cost, self.is_named))

    def charges(self, ledger: Ledger) -> Sequence[Claim]:
        with ledger.recorder.lock:
            if isinstance(shortcut := self.claims, Shortcut):
                key, at_us, self.is_named = self.key, self.at_us, self.is_named or shortcut.is_named
                self.claims = [Claim(rate.policy, rate, key, cost, 0, 0, 0, at_us) for rate, cost in shortcut.charges]
            return self.claims  # type: ignore[return-value]

    def response(self) -> Response:
        """The body, status and headers with which to answer a refused request."""
        claims = () if self.allowed else self.claims
        if isinstance(claims, Shortcut):
            claims = [Claim(claims.step.rate.policy, claims.step.rate, "", 1, round(self.retry_after * 1e6))]
        violated = [claim.policy.name for claim in claims if claim.wait_us and claim.policy.enforced]
        headers = {"content-type": "application/problem+json", "cache-control": "no-store"}
        headers.update(limit_headers(claims, TEXT))
        if self.policy == BLOCKED:
            problem = {"type": "about:blank", "title": "Forbidden", "detail": "This request is blocked."}
        elif self.retry_after:
            headers["retry-after"] = seconds = str(math.ceil(self.retry_after))
            problem = {"type": QUOTA_EXCEEDED, "title": "Quota exceeded", "detail": f"Try again in {seconds} s."}
        else:
            most = min((claim.policy.config.max_body or 0 for claim in claims if claim.oversize), default=0)
            problem = {"type": "about:blank", "title": "Content Too Large", "detail": f"Send at most {most} bytes."}
        body = {**problem, "status": self.status, "violated-policies": violated or [str(self.policy)]}
        return Response(msgspec.json.encode(body), self.status, headers)

    def __bool__(self) -> bool:
        return self.allowed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.release()
        except BaseException:  # As a signal handler raises. A slot that is not freed now never will be.
            self.release()
            raise

    def __repr__(self) -> str:
        if self.allowed:
            return f"Decision(allowed=True, remaining={self.remaining})"
        return f"Decision(allowed=False, policy={self.policy!r}, status={self.status}, retry_after={self.retry_after})"


def limit_headers(claims: Sequence[Claim], form: HeaderForm[AnyStr]) -> Headers[AnyStr]:
    """Log-only policies and unlimited plans stay unseen."""
    headers: Headers[AnyStr] = []
    for claim in claims:
        if claim.rate.is_shown:
            claim.rate.headers[form].add_to(headers, claim.remaining, claim.wait_us or claim.reset_us)
    return headers
