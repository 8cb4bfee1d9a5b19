"""Lets any process that shares the store settle, refund or release a decision, once.

A handle carries all that the decision charged. Each step on it first takes a mark in the store, as a request takes a
token, so only one process goes ahead.
"""

import base64
import heapq
import secrets
from collections.abc import Iterator
from functools import cache
from queue import SimpleQueue
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from throttlewatch.events import Attempt
from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.engine import Engine
from throttlewatch.limiter.holds import Costs, finalize, to_refund, to_settle
from throttlewatch.limiter.policies.policy import Claim, Policy, PolicyRate
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.limiter.reporting.attempts import LONGEST_WAIT_SECONDS
from throttlewatch.limiter.request import Cost
from throttlewatch.limiter.ticker import Ticker

LONGEST_SECONDS = 3600

_LOOK_SECONDS = 5
_MARK = 1000  # A whole bucket, so that the marks which a full store evicts are the oldest.
_Number = Annotated[int, Meta(ge=0, le=2**62)]


class _Charge(Struct, array_like=True):
    counter: str
    plan: str
    limit: str
    key: str
    cost: _Number
    wait_us: _Number
    taken_at_us: _Number
    recorded_at_us: Annotated[int, Meta(ge=0, le=2**53)]
    idempotency_key: bytes
    is_remote: bool


class _Handle(Struct, array_like=True, order=True):
    id: str
    issued_at: float
    seconds: Annotated[int, Meta(ge=1, le=LONGEST_SECONDS)]
    is_named: bool
    charges: list[_Charge]
    attempts: list[Attempt]


@cache
def _marks() -> PolicyRate:
    """They are kept as a quota is, so a retry after a restart finds them, and idempotently, as failures are."""
    marks = {"algorithm": "token_bucket", "limit": f"{_MARK}/day", "count": "failures"}
    policy = Policy("handles", LimiterConfig.model_validate({"policies": {"handles": marks}}))
    return PolicyRate(policy, policy.config.limit, "|done")


class Handles:
    """The steps return whether this call took effect, and raise `ValueError` for a bad handle or cost."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ticker = Ticker("throttlewatch-handles", 0.5, self.expire)
        self.after_fork()

    def after_fork(self) -> None:
        self._ticker.after_fork()
        self._issued: SimpleQueue[_Handle] = SimpleQueue()
        self._watched: list[tuple[float, _Handle]] = []
        """Those with slots or attempts, by when to look at them next."""

    def export(self, decision: Decision, seconds: int = 900, *, for_refund: bool = False) -> str | None:
        """From now on use only the handle. After `seconds`, its slots are freed.

        None if the decision holds nothing and has no policy with a unit, unless it is wanted `for_refund`.
        """
        if not 1 <= seconds <= LONGEST_SECONDS:
            raise ValueError(f"a handle lasts from 1 to {LONGEST_SECONDS} seconds")
        if decision.ledger is None or not (claims := decision.charges(decision.ledger)):
            return None
        if not (for_refund or decision.hold or any(claim.policy.unit for claim in claims)):
            return None
        handle = _Handle(secrets.token_hex(12), self._engine.clock(), int(seconds), decision.is_named, [], [])
        for claim in [claim for claim in claims if not claim.is_final]:
            rate, key, claim.is_final = claim.rate, claim.key.encode("utf-8", "surrogatepass").decode("latin-1"), True
            terms = rate.counter, rate.plan, str(Rate(rate.limit, rate.period)), key, claim.cost
            times = claim.wait_us or int(claim.oversize), claim.taken_at_us, claim.recorded_at_us
            handle.charges.append(_Charge(*terms, *times, claim.idempotency_key, claim.is_remote))
        for outcome in decision.hold.outcomes.values() if decision.hold else ():
            outcome.cancelled = True
            handle.attempts += [replace(outcome.event, source="-")] if outcome.event else []
        if handle.attempts or any(claim.policy.concurrent for claim in claims):
            self._engine.store.hand_over(claims)
            self._issued.put(handle)
            self._ticker.start()
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(handle)).decode()

    async def settle(self, text: str, cost: Cost) -> bool:
        handle = self._read(text)
        costs = to_settle(self._engine.policies, list(self._claims(handle)), cost, handle.is_named)
        return await self._finalize(handle, "cost", costs, False)

    async def refund(self, text: str) -> bool:
        handle = self._read(text)
        costs = to_refund(self._engine.policies, list(self._claims(handle)), handle.is_named)
        await self._end_attempts(handle, True, False)
        is_success = any(claim.policy.refundable for claim in costs)
        return await self._finalize(handle, "success" if is_success else "cost", costs, False)

    async def release(self, text: str) -> bool:
        """It also says that a login attempt which has not been refunded has failed."""
        handle = self._read(text)
        has_ended = await self._end_attempts(handle, False, False)
        return await self._finalize(handle, "slots", self._slots(handle), False) or has_ended

    def _read(self, text: str) -> _Handle:
        try:
            handle = msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=_Handle)
        except (ValueError, TypeError, msgspec.DecodeError):
            raise ValueError("this is not a handle that a decision gave") from None
        if not self._engine.clock() < handle.issued_at + handle.seconds:
            raise ValueError(f"the handle has expired, {handle.seconds} s after its decision")
        return handle

    def _claims(self, handle: _Handle) -> Iterator[Claim]:
        """Those of a policy that has since gone or changed its counter are left out."""
        for charge in handle.charges:
            policy = self._engine.policies.by_name.get(charge.counter.partition("|")[0])
            for stated in policy.stated_rates() if policy else ():
                rate = (stated.on_plan(charge.plan) if charge.plan else stated).changed_to(charge.limit)
                if rate.counter == charge.counter:
                    key = charge.key.encode("latin-1").decode("utf-8", "surrogatepass")
                    claim = Claim(rate.policy, rate, key, charge.cost, charge.wait_us, is_on_loop=True)
                    claim.taken_at_us, claim.recorded_at_us = charge.taken_at_us, charge.recorded_at_us
                    claim.is_remote = charge.is_remote
                    claim.idempotency_key = charge.idempotency_key or handle.id.encode() * charge.is_remote
                    yield claim
                    break

    def _slots(self, handle: _Handle) -> Costs:
        return {claim: 0 for claim in self._claims(handle) if claim.policy.concurrent}

    async def _take_mark(self, handle: _Handle, step: str, blocking: bool, charge: bool = True) -> bool:
        """Whether nobody had taken it."""
        mark = _marks().changed_to(f"{_MARK}/{handle.seconds + 60}s").claim(f"{handle.id}|{step}", _MARK)
        if type(taken := self._engine.store.take([mark], charge, blocking)) is not bool:
            await taken
        return not mark.wait_us

    async def _finalize(self, handle: _Handle, step: str, costs: Costs, blocking: bool) -> bool:
        if not costs or not await self._take_mark(handle, step, blocking):
            return False
        for giving_back in finalize(self._engine, costs) or ():
            await giving_back
        return True

    async def _end_attempts(self, handle: _Handle, refunded: bool, blocking: bool) -> bool:
        attempts, handle.attempts = handle.attempts, []
        if is_first := bool(attempts) and await self._take_mark(handle, "attempt", blocking):
            self._engine.recorder.record_ended([replace(attempt, refunded=refunded) for attempt in attempts])
        return is_first

    def expire(self, final: bool = False) -> None:
        """End what this process has issued and nobody has ended in time; with `final`, all of it."""
        now = self._engine.clock()
        while not self._issued.empty():
            handle = self._issued.get()
            heapq.heappush(self._watched, (handle.issued_at + min(handle.seconds, _LOOK_SECONDS), handle))
        while self._watched and (final or self._watched[0][0] <= now):
            handle = heapq.heappop(self._watched)[1]
            left = 0 if final else handle.issued_at + handle.seconds - now
            if left <= 0 or now - handle.issued_at >= LONGEST_WAIT_SECONDS:
                run_blocking(self._end_attempts(handle, False, True))
            slots = self._slots(handle)
            # If another process has freed them, this one still renews their leases.
            if slots and (left <= 0 or not run_blocking(self._take_mark(handle, "slots", True, charge=False))):
                finalize(self._engine, slots)
                slots, handle.charges = {}, []
            if slots or handle.attempts:
                heapq.heappush(self._watched, (now + min(left, _LOOK_SECONDS), handle))

    def close(self) -> None:
        self._ticker.stop()
        self.expire(final=True)
