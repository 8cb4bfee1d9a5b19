"""Two stores as one: Redis while it answers, and a local store while it does not.

The local store hears every answer, so it carries on from the last known counts, and a refusal that it knows of stands
even if Redis loses its data.
"""

import asyncio
import logging
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress
from math import inf
from operator import attrgetter
from secrets import token_hex

from msgspec.structs import replace

from throttlewatch.limiter.algorithms import SECOND_US, microseconds
from throttlewatch.limiter.coroutines import run_blocking, start
from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.stores.degradation import Degradation, StoreFault
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.protocol import Taken
from throttlewatch.limiter.stores.redis import mirror
from throttlewatch.limiter.stores.redis.backlog import Backlog
from throttlewatch.limiter.stores.redis.recent_refusals import RecentRefusals, fill
from throttlewatch.limiter.stores.redis.store import RedisStore, RedisUnavailable
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

RECONNECT_SECONDS = 0.25
_UNAVAILABLE = StoreFault(
    "Redis is unavailable ({}), so each host applies the limits by itself",
    "check Redis, and `store` in the policy file",
    inf,
)
_FORBIDDEN = StoreFault(
    "The Redis user may not run {}, so each host applies the limits by itself", "allow that in the user's ACL", inf
)
_holds = attrgetter("policy.holds")


class FallbackStore:
    name, poll_seconds = "redis", 0.05

    def __init__(self, config: LimiterConfig, local: MemoryStore) -> None:
        self._remote, self.local = RedisStore(config), local
        self._recovery = Ticker("throttlewatch-fallback", RECONNECT_SECONDS, self._recover)
        self._refusals, self._backlog = RecentRefusals(), Backlog(self._remote)
        self._is_unavailable = local.reports_evictions = False
        self._degradation = Degradation()
        self._ended: list[str] = []

    def configure(self, rates: Collection[PolicyRate], max_keys: int) -> None:
        self.local.configure(rates, max_keys)

    def take(self, claims: Sequence[Claim], charge: bool, blocking: bool) -> Taken:
        if self._is_unavailable or not claims:
            return self._take_locally(claims, charge)
        if self._refusals and self._refusals.recall(claims, microseconds(self.local.clock())):
            return False
        asking = self._take_remotely(claims, charge, blocking)
        return run_blocking(asking) if blocking else asking

    async def _take_remotely(self, claims: Sequence[Claim], charge: bool, blocking: bool) -> bool:
        asked_at_us, key = self.local.update(mirror.find_refusals, None, claims), _idempotency_key(claims)
        for claim in claims:
            claim.idempotency_key, claim.is_remote, claim.is_on_loop = key, True, not blocking
        try:
            answer = await self._remote.take(claims, charge, blocking)
        except RedisUnavailable as error:
            # Redis may have charged them all the same. Copies, since the local store is about to charge these.
            self._backlog.add_refunds([replace(claim) for claim in claims if claim.policy.holds])
            self._fall_back(error)
            return self._take_locally(claims, charge)
        fill(claims, answer.rows, 0)
        self.local.update(mirror.adopt, (asked_at_us, answer), claims)
        if answer.charged:
            for claim in claims:
                claim.taken_at_us = answer.at_us
        else:
            self._refusals.note(claims, answer.rows, asked_at_us, microseconds(self.local.clock()))
        return answer.charged

    def _take_locally(self, claims: Sequence[Claim], charge: bool) -> bool:
        for claim in claims:
            claim.idempotency_key, claim.is_remote = b"", False
        if closed := [claim for claim in claims if claim.policy.config.on_store_error == "refuse"]:
            self.local.take(closed, False)
            for claim in closed:
                claim.wait_us = claim.wait_us or SECOND_US
                claim.remaining, claim.reset_us = 0, claim.wait_us
                charge = charge and not claim.policy.enforced
            claims = [claim for claim in claims if claim not in closed]
        if not self.local.take(claims, charge):
            return False
        if failures := [claim for claim in claims if claim.policy.refundable and not claim.wait_us]:
            key = b"" if self._backlog.is_full() else _idempotency_key(failures)
            for claim in failures:
                claim.idempotency_key = key
            self._backlog.add_charges(failures if key else ())
        return True

    def give_back(self, claims: Sequence[Claim]) -> Awaitable[object] | None:
        if not claims[0].is_remote:
            self.local.give_back(claims)
            self._backlog.add_refunds([claim for claim in claims if claim.idempotency_key])
            return None
        if slots := [claim for claim in claims if claim.policy.concurrent]:
            self.local.give_back(slots)
            self._remote.leases.pop(slots[0].idempotency_key, None)
        may_block = not claims[0].is_on_loop
        if not claims[0].policy.holds:
            claims[0].idempotency_key, may_block = claims[0].idempotency_key or token_hex(12).encode(), False
            self._refusals.clear()
        return start(self._give_back_remotely(claims, may_block or not _is_on_a_loop()))

    async def _give_back_remotely(self, claims: Sequence[Claim], blocking: bool) -> None:
        asked_at_us, answer = microseconds(self.local.clock()), None
        try:
            if not self._is_unavailable:
                answer = await self._remote.give_back(claims, blocking)
                self.local.update(mirror.adopt, (asked_at_us, answer), claims)
        except RedisUnavailable as error:
            self._fall_back(error)
        finally:
            if answer is None:
                self._backlog.add_refunds(claims)
                self._recovery.start()
                counted = [claim for claim in claims if claim.taken_at_us and not claim.policy.concurrent]
                self.local.update(mirror.uncount, None, counted)

    def hand_over(self, claims: Sequence[Claim]) -> None:
        self.local.abandon([claim for claim in claims if claim.is_remote])

    def abandon(self, claims: Sequence[Claim]) -> None:
        if held := [claim for claim in claims if claim.policy.holds and claim.is_remote]:
            self.give_back(held)
        else:
            self.local.abandon(claims)

    def _fall_back(self, error: RedisUnavailable) -> None:
        self._recovery.start()
        self._degradation.report(_FORBIDDEN if error.command else _UNAVAILABLE, error.command or error)
        self._is_unavailable = True

    def reset(self, claims: Sequence[Claim], once: Claim | None) -> bool:
        self.local.reset(claims, once)
        self._backlog.cancel_charges(claims)
        key = f"reset-{once.key if once else token_hex(12)}".encode()
        try:
            if (is_done := not (claims and self._is_unavailable)) and claims:
                run_blocking(self._remote.reset(claims, key))
        except RedisUnavailable as error:
            is_done = False
            self._fall_back(error)
        if not is_done and once is None:
            self._backlog.add_reset(claims, key)
        self._refusals.clear()
        return is_done

    def _recover(self) -> None:
        try:
            if was_unavailable := self._is_unavailable:
                self._remote.reconnect()
            self._backlog.send()
        except RedisUnavailable as error:
            self._fall_back(error)
            return
        if was_unavailable:
            self._is_unavailable, self._degradation, self._ended = False, Degradation(), self._degradation.take()
            log.warning("Redis is back, and limits are shared again.")

    def faults(self) -> list[str]:
        ended, self._ended = self._ended, []
        return [*(self._degradation.take() or ended), *self.local.faults()]

    def quotas_since_ms(self) -> int:
        return 0

    def start(self) -> None:
        self.local.start()

    def after_fork(self) -> None:
        self._recovery.after_fork()
        self._remote.after_fork()
        self.local.after_fork()
        self._backlog = Backlog(self._remote)
        self._is_unavailable, self._degradation, self._ended = False, Degradation(), []

    def close(self) -> None:
        self._recovery.stop()
        with suppress(RedisUnavailable):
            self._backlog.send()
        self._remote.close()
        self.local.close()
        self._is_unavailable, self._degradation = False, Degradation()


def _idempotency_key(claims: Sequence[Claim]) -> bytes:
    return token_hex(12).encode() if any(map(_holds, claims)) else b""


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:  # The handler runs in a thread.
        return False
    return True
