"""What becomes of an admitted request's charges: slots are freed, and costs are refunded or settled."""

from __future__ import annotations

import logging
import threading
from collections.abc import Awaitable, Mapping, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from msgspec.structs import replace

from throttlewatch.events import Attempt
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.queues import Queues
from throttlewatch.limiter.request import Cost, read_cost
from throttlewatch.limiter.stores.protocol import Store

log = logging.getLogger("throttlewatch.limiter")
_batch_of = attrgetter("taken_at_us", "policy.holds")

Asked = Mapping[PolicyRate, dict[str, int]]
"""The demand that was recorded with a request, by rate and key."""
Costs = Mapping[Claim, int]
"""What each claim has really cost. 0 gives it back."""
Pending = list[Awaitable[object]]
"""What is under way on the event loop."""


class _Corrector(Protocol):
    lock: threading.RLock

    def correct(self, claim: Claim, change: int, asked: Asked) -> None: ...


class Ledger(Protocol):
    """What a decision needs of the engine that made it."""

    store: Store
    queues: Queues
    policies: Policies

    @property
    def recorder(self) -> _Corrector: ...


def finalize(ledger: Ledger, costs: Costs, asked: Asked | None = None) -> Pending | None:
    """Each claim is finalized once at most, whichever threads ask. None if all of them had been."""
    if not costs:
        return None
    changes, pending, is_first = [], [], False
    try:
        with ledger.recorder.lock:
            for claim in costs:
                if claim.is_final:
                    continue
                claim.is_final, is_first, change = True, True, costs[claim] - claim.cost
                if change and not claim.policy.concurrent:
                    ledger.recorder.correct(claim, change, asked or {})
                if change and not claim.wait_us and not claim.oversize:  # A log-only policy may have charged nothing.
                    changes.append(claim if claim.policy.holds else replace(claim, cost=-change))
        for together in (changes,) if len(changes) == 1 else [list(each) for _, each in groupby(changes, _batch_of)]:
            if (giving_back := ledger.store.give_back(together)) is not None:
                pending.append(giving_back)
    except BaseException:
        ledger.store.abandon([claim for claim in costs if claim.policy.concurrent])
        raise
    ledger.queues.wake(changes)
    return pending if is_first else None


def to_settle(policies: Policies, claims: Sequence[Claim], cost: Cost, is_named: bool) -> Costs:
    """A number is the cost under each policy that has a unit. Raises `ValueError`."""
    cost, counted = read_cost(cost, least=0), [claim for claim in claims if not claim.policy.holds]
    if not isinstance(cost, int):
        for name in cost.keys() - policies.by_name.keys():
            _warn_once(f"`settle` names the unknown policy {str(name)[:128]!r}, for which it does nothing.")
        return {claim: cost[claim.policy.name] for claim in counted if claim.policy.name in cost}
    costs = {claim: cost for claim in counted if claim.policy.unit}
    if claims and not costs and (is_named or not any(policy.unit for policy in policies.by_name.values())):
        _warn_once("`settle` does nothing here: it needs a policy with a `unit`, a period and `count: all`.")
    return costs


def to_refund(policies: Policies, claims: Sequence[Claim], is_named: bool) -> Costs:
    """Beside a policy that counts failures, a refund means a success, which must not lift the other limits."""
    costs = {claim: 0 for claim in claims if not claim.policy.concurrent}
    if is_named or not any(policy.refundable and not policy.config.manual for policy in policies.by_name.values()):
        return costs
    failures = {claim: 0 for claim in costs if claim.policy.refundable}
    if costs and not failures:
        _warn_once("`refund` does nothing here: after `check`, it is for the file's `count: failures` policies.")
    return failures


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class AttemptOutcome:
    """What has become of a login attempt."""

    event: Attempt | None = None
    refunded = cancelled = False
    awaits_status = False
    """Whether a response's status will decide it, which may come after the handler has returned."""


class Hold:
    """A request's concurrency slots, and its reservations under failures-only policies."""

    def __init__(self, claims: list[Claim], ledger: Ledger, asked: Asked) -> None:
        self._claims, self._ledger, self._asked = claims, ledger, asked
        self.outcomes: dict[Claim, AttemptOutcome] = {}
        self._slots: dict[Claim, int] = {}
        for claim in claims:
            if claim.policy.concurrent:
                self._slots[claim] = 0
            if claim.rate.counts_attempts:
                self.outcomes[claim] = AttemptOutcome()

    def await_status(self) -> None:
        """Keep the attempts open until `refund` or `release`."""
        for outcome in self.outcomes.values():
            outcome.awaits_status = True

    def release(self) -> Pending | None:
        for outcome in self.outcomes.values():
            outcome.awaits_status = False
        return finalize(self._ledger, self._slots)

    def refund(self, status: int | None = None) -> Pending | None:
        """With a response's `status`, refund only the policies for which that is no failure."""
        for claim, outcome in self.outcomes.items():
            outcome.refunded |= not _failed(claim, status)
            outcome.awaits_status = False
        costs = {claim: 0 for claim in self._claims if claim.policy.refundable and not _failed(claim, status)}
        return finalize(self._ledger, costs, self._asked)

    def cancel(self) -> Pending | None:
        """Give everything back, for a request that was refused before it reached its handler."""
        for outcome in self.outcomes.values():
            outcome.cancelled = True
        return finalize(self._ledger, dict.fromkeys(self._claims, 0), self._asked)


def _failed(claim: Claim, status: int | None) -> bool:
    failures = claim.policy.config.failure_statuses
    return status is not None and (status in failures if failures else status >= 400)
