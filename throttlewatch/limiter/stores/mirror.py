"""Keeps a local store's counters as the remote store last gave them. Each function is an `Action`."""

from collections.abc import Sequence

from throttlewatch.limiter.algorithms import SECOND_US
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.protocol import UPHELD, Answer

_LONGEST_OVERTAKING_US = 5 * SECOND_US
"""An answer that seems older than this comes from a new primary, whose clock is behind."""


def find_refusals(claims: Sequence[Claim], now_us: int, _: None) -> int:
    """Give a wait to each claim whose key is known to have nothing left. Returns the time."""
    for claim in claims:
        table = claim.policy.table
        claim.wait_us = 0 if table.peek(claim.key, now_us)[0] else -table.take(claim.key, now_us, 1)
    return now_us


def adopt(claims: Sequence[Claim], _: int, asked: tuple[int, Answer]) -> None:
    """Times count from when the question was asked, so a refusal never lasts longer here than there."""
    asked_at_us, answer = asked
    for claim, (wait_us, remaining, reset_us) in zip(claims, answer.rows):  # noqa: B905
        table, key = claim.policy.table, claim.key
        if claim.policy.concurrent:  # Only this host's slots, since it would never hear of the others' end.
            if answer.charged and not wait_us:
                table.take(key, asked_at_us, 1)
        elif remaining != UPHELD and not 0 < table.versions.get(key, 0) - answer.at_us < _LONGEST_OVERTAKING_US:
            table.adopt(key, asked_at_us, remaining, reset_us)
            if key in table.states:
                table.versions[key] = answer.at_us
                if wait_us:
                    table.refused.add(key)


def uncount(claims: Sequence[Claim], now_us: int, _: None) -> None:
    """Take off charges that the remote store made, and cannot be asked to refund for now."""
    for claim in claims:
        table = claim.policy.table
        if claim.policy.concurrent:
            table.give_back(claim.key, now_us, 1)
        else:
            remaining, reset_us = table.peek(claim.key, now_us)
            table.adopt(claim.key, now_us, remaining + claim.cost, reset_us)
