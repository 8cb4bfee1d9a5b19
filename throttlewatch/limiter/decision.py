"""What comes out of a decision, and what the caller is told of it."""

import math
from collections.abc import Sequence
from typing import AnyStr, NamedTuple, Self

import msgspec
from msgspec import Struct

from throttlewatch.events import BLOCKED
from throttlewatch.limiter.headers import TEXT, HeaderForm, Headers
from throttlewatch.limiter.holds import Hold
from throttlewatch.limiter.policies.policy import Claim, PolicyRate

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
    policy: str | None = None
    """The refusing policy with the longest wait."""
    status: int = 200
    retry_after: float = 0.0
    """Seconds until the same request can be admitted."""
    claims: Sequence[Claim] | PolicyRate = ()
    """Those of a refused request. A rate stands for its one claim, with nothing remaining."""
    hold: Hold | None = None

    def release(self) -> None:
        """Free the request's concurrency slots. A second call does nothing."""
        if self.hold is not None:
            self.hold.release()

    def refund(self) -> None:
        """Say that the attempt succeeded, so `count: failures` policies do not count it."""
        if self.hold is not None:
            self.hold.refund()

    def response(self) -> Response:
        """The body, status and headers with which to answer a refused request."""
        claims = self.claims
        if isinstance(claims, PolicyRate):
            claims = [Claim(claims.policy, claims, "", 1, round(self.retry_after * 1e6))]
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
    """Log-only policies stay unseen."""
    headers: Headers[AnyStr] = []
    for claim in claims:
        if claim.policy.enforced:
            claim.rate.headers[form].add_to(headers, claim.remaining, claim.wait_us or claim.reset_us)
    return headers
