"""Keeps a local store's counters as Redis last gave them. Each function is an `Action`."""

from collections.abc import Sequence

from throttlewatch.limiter.algorithms import SECOND_US
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.memory import REFUSED
from throttlewatch.limiter.stores.redis.store import UPHELD, Answer

_LONGEST_OVERTAKING_US = 5 * SECOND_US
"""An answer that seems older than this comes from a new primary, whose clock is behind."""


def find_refusals(claims: Sequence[Claim], now_us: int, _: None) -> int:
    """Give a wait to each claim whose key is known to have nothing left. Returns the time."""
    for claim in claims:
        algorithm, state = claim.rate.algorithm, claim.state
        claim.wait_us = 0 if algorithm.peek(state, now_us)[0] else -algorithm.take(state, now_us, 1)
    return now_us


def adopt(claims: Sequence[Claim], _: int, asked: tuple[int, Answer]) -> None:
    """Times count from when the question was asked, so a refusal never lasts longer here than there.

    Above its `REFUSED` bit, a state's first number is Redis's time of the answer that it copies.
    """
    asked_at_us, answer = asked
    for claim, (wait_us, remaining, reset_us) in zip(claims, answer.rows):  # noqa: B905
        algorithm, state = claim.rate.algorithm, claim.state
        if claim.policy.concurrent:  # Only this host's slots, since it would never hear of the others' end.
            if answer.charged and not wait_us:
                algorithm.take(state, asked_at_us, claim.cost)
        elif remaining != UPHELD and not 0 < (state[0] >> 1) - answer.at_us < _LONGEST_OVERTAKING_US:
            algorithm.adopt(state, asked_at_us, algorithm.capacity - remaining, reset_us)
            state[0] = answer.at_us << 1 | (REFUSED if wait_us else state[0] & REFUSED)


def uncount(claims: Sequence[Claim], now_us: int, _: None) -> None:
    """Correct charges that Redis made, and cannot be told of for now."""
    for claim in claims:
        algorithm = claim.rate.algorithm
        (algorithm.overdraw if claim.cost < 0 else algorithm.adjust)(claim.state, now_us, -claim.cost)
