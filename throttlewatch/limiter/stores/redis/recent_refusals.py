"""Answers a caller who was just refused, without asking Redis again."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from throttlewatch.limiter.algorithms import SECOND_US
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies.policy import Claim

_MOST_REFUSALS = 20_000
_terms_of = attrgetter("rate", "key", "cost")


class _Refusal(Struct, gc=False):
    """An answer that nothing but time can change. The two times make it run out early and state its wait in full."""

    valid_until_us: int
    answered_at_us: int
    rows: Sequence[tuple[int, ...]]


class RecentRefusals(Cache[object, _Refusal]):
    def __init__(self) -> None:
        super().__init__(_MOST_REFUSALS, patience=0)

    def note(self, claims: Sequence[Claim], rows: Sequence[tuple[int, ...]], asked_at_us: int, now_us: int) -> None:
        refusing = [claim for claim in claims if claim.wait_us]
        # While anything remains, a cheaper request can spend it, and this one's wait grows.
        if any(claim.policy.holds or claim.remaining for claim in refusing):
            return
        if any(claim.policy.enforced for claim in refusing):
            valid_us = min(SECOND_US, *(min(claim.wait_us, claim.reset_us) for claim in refusing))
            self.keep(tuple(map(_terms_of, claims)), _Refusal(asked_at_us + valid_us, now_us, rows))

    def recall(self, claims: Sequence[Claim], now_us: int) -> bool:
        """Fill in the claims, if their refusal still stands."""
        known = self.get(tuple(map(_terms_of, claims)))
        if known is None or not known.answered_at_us <= now_us < known.valid_until_us:
            return False
        fill(claims, known.rows, now_us - known.answered_at_us)
        return True


def fill(claims: Sequence[Claim], rows: Sequence[tuple[int, ...]], elapsed_us: int) -> None:
    for claim, (wait_us, remaining, reset_us) in zip(claims, rows):  # noqa: B905
        claim.wait_us = wait_us and wait_us - elapsed_us
        claim.remaining = remaining if remaining > 0 else 0
        claim.reset_us = reset_us - elapsed_us if reset_us > elapsed_us else 0
