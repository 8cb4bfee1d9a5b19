"""Counters in Redis or Valkey, shared by every worker and host."""

import asyncio
import os
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter

from msgspec import Struct

from throttlewatch.limiter.algorithms import SECOND_US, TABLES, SlidingWindow, TokenBucket
from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.stores.protocol import GiveBack, StoreUnavailable
from throttlewatch.limiter.stores.redis_link import FAILURES, Call, Link
from throttlewatch.limiter.ticker import Ticker

_MOST_KNOWN_REFUSALS = 20_000
_TERMS = struct.Struct("<8d")
_terms_of = attrgetter("policy", "key", "cost")


class _ScriptInput(Struct, gc=False):
    keys: tuple[bytes, ...]
    terms: bytes

    def call(self, action: bytes, lease: bytes, taken_at: int = 0) -> Call:
        return (len(self.keys), *self.keys, action, lease, self.terms, taken_at)


class _Refusal(Struct, gc=False):
    """An answer that nothing but time can change. The two times make it run out early and state its wait in full."""

    valid_until: float
    answered_at: float
    numbers: Sequence[tuple[int, ...]]


class SharedRedisStore:
    in_process = False
    name = "redis"
    poll_seconds = 0.05

    def __init__(self, clock: Callable[[], float], config: LimiterConfig) -> None:
        self._clock = clock
        try:
            self._link = Link(config.store, config.store_timeout)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"store: {error}") from None
        self._prefix = f"throttlewatch:{config.service}|"
        self._lease_us = round(config.lease * SECOND_US)
        self._parts = lru_cache(maxsize=4096)(self._make_parts)
        self._upkeep = Ticker("throttlewatch-redis", min(1.0, config.lease / 4), self._renew_leases)
        self._leases: dict[bytes, list[bytes]] = {}
        self._refusals: dict[object, _Refusal] = {}

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        asked_at = self._clock()
        if self._refusals and self._recall(claims, asked_at):
            return None
        script_input, lease = self._script_input(claims), _new_lease(claims)
        reply = self._call(script_input.call(b"take" if charge else b"look", lease))
        return self._read(reply, script_input, claims, charge, asked_at, lease, on_loop=False)

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        asked_at = self._clock()
        if self._refusals and self._recall(claims, asked_at):
            return None
        script_input, lease = self._script_input(claims), _new_lease(claims)
        try:
            reply = await self._link.submit(script_input.call(b"take" if charge else b"look", lease))
        except FAILURES as error:
            raise StoreUnavailable(error) from error
        except asyncio.CancelledError:
            if lease:
                self._return(0, lease, True, [claim for claim in claims if claim.policy.concurrent])
            raise
        return self._read(reply, script_input, claims, charge, asked_at, lease, on_loop=True)

    def _script_input(self, claims: Sequence[Claim]) -> _ScriptInput:
        keys, terms = [], b""
        for claim in claims:
            prefix, packed = self._parts(claim.policy, claim.cost)
            keys.append(prefix + claim.key.encode(errors="surrogatepass"))
            terms += packed
        return _ScriptInput(tuple(keys), terms)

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
        script_input: _ScriptInput,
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
            pairs = zip(script_input.keys, claims, strict=True)
            if held := [key for key, claim in pairs if claim.policy.concurrent and not claim.wait_us]:
                self._leases[lease] = held
                self._upkeep.start()
        return partial(self._return, taken_at, lease, on_loop)

    def _return(self, taken_at: int, lease: bytes, on_loop: bool, claims: Sequence[Claim]) -> Awaitable[object] | None:
        if any(claim.policy.concurrent for claim in claims):
            self._leases.pop(lease, None)
        call = self._script_input(claims).call(b"give", lease, taken_at)
        if on_loop:
            with suppress(RuntimeError):  # A handler's thread has no loop.
                return asyncio.gather(self._link.submit(call), return_exceptions=True)
        self._call(call)
        return None

    def _call(self, call: Call) -> bytes:
        try:
            return self._link.call(call)
        except FAILURES as error:
            raise StoreUnavailable(error) from error

    def probe(self) -> None:
        """A write, because a replica or a full server still answers PING."""
        probe = _ScriptInput((f"{self._prefix}probe".encode(),), _TERMS.pack(1, 1, 10**9, SECOND_US, 0, 0, 0, 1))
        self._call(probe.call(b"take", b""))

    def _renew_leases(self) -> None:
        if held := [(key, lease) for lease, keys in self._leases.copy().items() for key in keys]:
            keys, leases = zip(*held, strict=True)
            with suppress(StoreUnavailable):
                self._call((len(keys), *keys, b"renew", *leases, self._lease_us))

    def was_degraded(self) -> bool:
        return False

    def after_fork(self) -> None:
        self._upkeep.after_fork()
        self._link.forget()
        self._leases = {}

    def close(self) -> None:
        self._upkeep.stop()
        self._link.close()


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
