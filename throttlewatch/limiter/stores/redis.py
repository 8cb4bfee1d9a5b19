"""Counters in Redis or Valkey, shared by every worker and host. While it is away, each process counts by itself."""

import asyncio
import logging
import os
import struct
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter

from msgspec import Struct

from throttlewatch.limiter.model import Claim, GiveBack
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.stores.algorithms import SECOND_US, TABLES, SlidingWindow, TokenBucket
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.redis_link import FAILURES, Call, Link
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

_MOST_KNOWN_REFUSALS = 20_000
_TERMS = struct.Struct("<8d")
_terms_of = attrgetter("policy", "key", "cost")


class _Question(Struct, gc=False):
    keys: tuple[bytes, ...]
    terms: bytes

    def call(self, action: bytes, lease: bytes, taken_at: int = 0) -> Call:
        return (len(self.keys), *self.keys, action, lease, self.terms, taken_at)


class _Refusal(Struct, gc=False):
    """An answer that nothing but time can change. The two times make it run out early and state its wait in full."""

    valid_until: float
    answered_at: float
    numbers: Sequence[tuple[int, ...]]


class RedisStore(MemoryStore):
    name = "redis"
    poll_seconds = 0.05

    def __init__(self, lock: threading.Lock, clock: Callable[[], float], config: LimiterConfig) -> None:
        super().__init__(lock, clock)
        try:
            self._link = Link(config.store, config.store_timeout)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"store: {error}") from None
        self._prefix = f"throttlewatch:{config.service}|"
        self._lease_us = round(config.lease * SECOND_US)
        self._parts = lru_cache(maxsize=4096)(self._make_parts)
        self._upkeep = Ticker("throttlewatch-redis", min(1.0, config.lease / 4), self._keep_up)
        self._leases: dict[bytes, list[bytes]] = {}
        self._refusals: dict[object, _Refusal] = {}
        self._away = self._was_away = False

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if not self._away and claims:
            asked_at = self._clock()
            if self._refusals and self._recall(claims, asked_at):
                return None
            question, lease = self._question(claims), _new_lease(claims)
            try:
                reply = self._link.call(question.call(b"take" if charge else b"look", lease))
            except FAILURES as error:
                self._fall_back(error)
            else:
                return self._read(reply, question, claims, charge, asked_at, lease, on_loop=False)
        return super().take(claims, charge)

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if not self._away and claims:
            asked_at = self._clock()
            if self._refusals and self._recall(claims, asked_at):
                return None
            question, lease = self._question(claims), _new_lease(claims)
            try:
                reply = await self._link.submit(question.call(b"take" if charge else b"look", lease))
            except FAILURES as error:
                self._fall_back(error)
            except asyncio.CancelledError:
                if lease:
                    self._return(0, lease, True, [claim for claim in claims if claim.policy.concurrent])
                raise
            else:
                return self._read(reply, question, claims, charge, asked_at, lease, on_loop=True)
        return super().take(claims, charge)

    def _question(self, claims: Sequence[Claim]) -> _Question:
        keys, terms = [], b""
        for claim in claims:
            prefix, packed = self._parts(claim.policy, claim.cost)
            keys.append(prefix + claim.key.encode(errors="surrogatepass"))
            terms += packed
        return _Question(tuple(keys), terms)

    def _make_parts(self, policy: Policy, cost: int) -> tuple[bytes, bytes]:
        """The start of a policy's Redis keys, and its terms as the script reads them."""
        table, step, token_ticks = policy.table, 0, 0
        if isinstance(table, TokenBucket):
            step, token_ticks = table.ticks_per_us, table.token_ticks
        elif isinstance(table, SlidingWindow):
            step = table.grain_us
        algorithm, period_us = list(TABLES).index(policy.algorithm) + 1, policy.period_us or self._lease_us
        terms = _TERMS.pack(algorithm, policy.enforced, policy.limit, period_us, policy.burst, step, token_ticks, cost)
        return f"{self._prefix}{policy.counter_name}|".encode(), terms

    def _recall(self, claims: Sequence[Claim], now: float) -> bool:
        """Answer a caller who was just refused without asking Redis again."""
        known = self._refusals.get(tuple(map(_terms_of, claims)))
        if known is None or not known.answered_at <= now < known.valid_until:
            return False
        _fill(claims, known.numbers, round((now - known.answered_at) * SECOND_US))
        return True

    def _read(
        self,
        reply: bytes,
        question: _Question,
        claims: Sequence[Claim],
        charge: bool,
        asked_at: float,
        lease: bytes,
        on_loop: bool,
    ) -> GiveBack | None:
        answers = struct.unpack(f"<{len(reply) // 8}q", reply)
        taken_at, numbers = answers[0], [answers[n : n + 3] for n in range(1, len(answers), 3)]
        _fill(claims, numbers, 0)
        refusing = [claim for claim in claims if claim.wait_us]
        if refusing and any(claim.policy.enforced for claim in refusing):
            # While anything remains, a cheaper request can spend it, and this one's wait grows.
            if not any(claim.policy.holds or claim.remaining for claim in refusing):
                if len(self._refusals) >= _MOST_KNOWN_REFUSALS:
                    self._refusals = {}
                valid_us = min(SECOND_US, *(min(claim.wait_us, claim.reset_us) for claim in refusing))
                self._refusals[tuple(map(_terms_of, claims))] = _Refusal(
                    asked_at + (valid_us - 1) / SECOND_US, self._clock(), numbers
                )
            return None
        if not charge:
            return None
        if lease:
            pairs = zip(question.keys, claims, strict=True)
            if held := [key for key, claim in pairs if claim.policy.concurrent and not claim.wait_us]:
                self._leases[lease] = held
                self._upkeep.start()
        return partial(self._return, taken_at, lease, on_loop)

    def _return(self, taken_at: int, lease: bytes, on_loop: bool, claims: Sequence[Claim]) -> Awaitable[object] | None:
        if any(claim.policy.concurrent for claim in claims):
            self._leases.pop(lease, None)
        if self._away:
            return None
        call = self._question(claims).call(b"give", lease, taken_at)
        if on_loop and asyncio._get_running_loop() is not None:
            return asyncio.ensure_future(self._await_quietly(self._link.submit(call)))
        self._call_quietly(call)
        return None

    def _call_quietly(self, call: Call) -> bool:
        try:
            self._link.call(call)
        except FAILURES as error:
            self._fall_back(error)
            return False
        return True

    async def _await_quietly(self, reply: Awaitable[bytes]) -> None:
        try:
            await reply
        except FAILURES as error:
            self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        if not self._away:
            log.warning("Redis is away (%s). Until it is back, each process applies the limits by itself.", error)
        self._away = self._was_away = True
        self._upkeep.start()

    def _keep_up(self) -> None:
        """Renew the leases of requests in flight, and look for a Redis that has come back."""
        if self._away:
            # A write, because a replica or a full server still answers PING.
            probe = _Question((f"{self._prefix}probe".encode(),), _TERMS.pack(1, 1, 10**9, SECOND_US, 0, 0, 0, 1))
            if not self._call_quietly(probe.call(b"take", b"")):
                return
            self._away = False
            log.warning("Redis is back, and limits are shared again.")
        if held := [(key, lease) for lease, keys in self._leases.copy().items() for key in keys]:
            keys, leases = zip(*held, strict=True)
            self._call_quietly((len(keys), *keys, b"renew", *leases, self._lease_us))

    def was_degraded(self) -> bool:
        was_away, self._was_away = self._was_away, self._away
        return was_away

    def after_fork(self) -> None:
        self._upkeep.after_fork()
        self._link.forget()
        self._leases, self._away, self._was_away = {}, False, False

    def close(self) -> None:
        self._upkeep.stop()
        self._link.close()
        self._away = False


def _new_lease(claims: Sequence[Claim]) -> bytes:
    for claim in claims:
        if claim.policy.concurrent:
            return os.urandom(12)
    return b""


def _fill(claims: Sequence[Claim], numbers: Sequence[tuple[int, ...]], elapsed_us: int) -> None:
    for claim, (wait_us, remaining, reset_us) in zip(claims, numbers):  # noqa: B905
        claim.wait_us = wait_us and wait_us - elapsed_us
        claim.remaining = remaining
        claim.reset_us = reset_us - elapsed_us if reset_us > elapsed_us else 0
