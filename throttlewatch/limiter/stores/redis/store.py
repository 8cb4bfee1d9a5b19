"""Puts claims to the limits script, on whichever server takes writes."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic_ns

from redis.exceptions import ClusterCrossSlotError, MovedError

from throttlewatch.events.overrides import RESET_SECONDS
from throttlewatch.limiter.algorithms import SECOND_US, TABLES, CalendarMonth, SlidingWindow, TokenBucket
from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.policies.store_url import parse_store_url
from throttlewatch.limiter.stores.protocol import Answer, RedisUnavailable
from throttlewatch.limiter.stores.redis.link import FAILURES, Call, Link
from throttlewatch.limiter.stores.redis.topology import Topology
from throttlewatch.limiter.ticker import Ticker

_ALGORITHMS = [*TABLES.values(), CalendarMonth]  # In the script's order.
_TERMS = struct.Struct("<9d")
_ROW = struct.Struct("<3q")
_TIME_BYTES = 8
_REDIRECTIONS = (ClusterCrossSlotError, MovedError)
_TRIES = 4

_MakeCall = Callable[[int], Call]
"""From the time, on Redis's clock, after which the call must do nothing; or 0 for none."""


class RedisStore:
    name = "redis"
    poll_seconds = 0.05

    def __init__(self, config: LimiterConfig) -> None:
        self._service, self._timeout_seconds = config.service, config.store_timeout
        try:
            self._topology = Topology(parse_store_url(config.store), config.store_timeout)
            self._link = Link(self._topology.first_url, config.store_timeout)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"store: {error}") from None
        self._is_located = not self._topology.kind
        self._name_keys(in_one_slot=self._topology.kind == "cluster")
        self._lease_us = round(config.lease * SECOND_US)
        self._terms_of = lru_cache(maxsize=4096)(self._make_terms)
        self._upkeep = Ticker("throttlewatch-redis", min(1.0, config.lease / 4), self._keep_up)
        self._leases: dict[bytes, list[bytes]] = {}
        self._deadline_offset_us: int | None = None
        """From our monotonic clock to Redis's, plus the timeout."""

    def _name_keys(self, *, in_one_slot: bool) -> None:
        """A script can reach only one slot of a Cluster, and a request may touch any of the service's counters."""
        service = f"{{{self._service}}}" if in_one_slot else self._service
        self._prefix = f"throttlewatch:{service}|".encode()
        self._reopened_key = self._prefix + b"reopened"

    def take(self, claims: Sequence[Claim], charge: bool, receipt: bytes) -> Answer:
        reply = self._run(partial(self._call, b"take" if charge else b"look", claims, receipt))
        return self._taken(reply, claims, charge, receipt)

    async def atake(self, claims: Sequence[Claim], charge: bool, receipt: bytes) -> Answer:
        reply = await self._arun(partial(self._call, b"take" if charge else b"look", claims, receipt))
        return self._taken(reply, claims, charge, receipt)

    def give_back(self, claims: Sequence[Claim], taken_at_us: int, receipt: bytes) -> Answer:
        self._end_lease(claims, receipt)
        return _answer(self._run(lambda _: self._call(b"give", claims, receipt, taken_at_us)))

    def start_giving_back(self, claims: Sequence[Claim], taken_at_us: int, receipt: bytes) -> "asyncio.Future[Answer]":
        self._end_lease(claims, receipt)
        return asyncio.ensure_future(
            _await_answer(self._link.submit(self._call(b"give", claims, receipt, taken_at_us)))
        )

    def reset(self, claims: Sequence[Claim], receipt: bytes) -> None:
        self._run(lambda _: self._call(b"reset", claims, receipt, 2 * RESET_SECONDS * SECOND_US))

    def _call(self, action: bytes, claims: Sequence[Claim], receipt: bytes, time_us: int) -> Call:
        keys, terms, known_waits = [], b"", b""
        for claim in claims:
            keys.append(self._key(claim))
            terms += self._terms_of(claim.policy, claim.cost)
            if claim.wait_us and not known_waits:
                known_waits = struct.pack(f"<{len(claims)}d", *(each.wait_us for each in claims))
        keys.append(self._reopened_key)
        if receipt:
            keys.append(self._prefix + b"receipt:" + receipt)
        return (len(keys), *keys, action, receipt, terms, time_us, known_waits)

    def _key(self, claim: Claim) -> bytes:
        return self._prefix + f"{claim.policy.counter_name}|{claim.key}".encode("utf-8", "surrogatepass")

    def _make_terms(self, policy: Policy, cost: int) -> bytes:
        table, step, token_ticks = policy.table, 0, 0
        if isinstance(table, TokenBucket):
            step, token_ticks = table.ticks_per_us, table.token_ticks
        elif isinstance(table, SlidingWindow):
            step = table.grain_us
        algorithm = 1 + next(_ALGORITHMS.index(kind) for kind in type(table).__mro__ if kind in _ALGORITHMS)
        period_us = policy.period_us or self._lease_us
        flags = policy.enforced, policy.refundable
        return _TERMS.pack(algorithm, *flags, policy.limit, period_us, policy.burst, step, token_ticks, cost)

    def _taken(self, reply: bytes, claims: Sequence[Claim], charge: bool, receipt: bytes) -> Answer:
        answer, slots = _answer(reply), []
        for claim, (wait_us, _, _) in zip(claims, answer.rows):  # noqa: B905
            if wait_us:
                charge = charge and not claim.policy.enforced
            elif claim.policy.concurrent:
                slots.append(self._key(claim))
        if charge and slots:
            self._leases[receipt] = slots
            self._upkeep.start()
        answer.charged = charge
        return answer

    def _end_lease(self, claims: Sequence[Claim], receipt: bytes) -> None:
        if any(claim.policy.concurrent for claim in claims):
            self._leases.pop(receipt, None)

    def _run(self, make_call: _MakeCall) -> bytes:
        try:
            for attempt in range(_TRIES):
                if not self._is_located:
                    self._locate()
                try:
                    if self._was_in_time(reply := self._link.call(make_call(0 if attempt else self._deadline_us()))):
                        return reply
                except _REDIRECTIONS as error:
                    self._follow(error)
        except FAILURES as error:
            raise RedisUnavailable(error) from error
        raise RedisUnavailable("the Cluster's nodes each send us to another")

    async def _arun(self, make_call: _MakeCall) -> bytes:
        try:
            for attempt in range(_TRIES):
                if not self._is_located:
                    await asyncio.to_thread(self._locate)
                try:
                    reply = await self._link.submit(make_call(0 if attempt else self._deadline_us()))
                    if self._was_in_time(reply):
                        return reply
                except _REDIRECTIONS as error:
                    self._follow(error)
        except FAILURES as error:
            raise RedisUnavailable(error) from error
        raise RedisUnavailable("the Cluster's nodes each send us to another")

    def _deadline_us(self) -> int:
        """A paused Redis runs what it was sent when it wakes, long after the request was decided without it."""
        return 0 if self._deadline_offset_us is None else monotonic_ns() // 1000 + self._deadline_offset_us

    def _was_in_time(self, reply: bytes) -> bool:
        """If not, and we are still waiting, it was this process that was slow, and the call goes again."""
        redis_us = int.from_bytes(reply[:_TIME_BYTES], "little")
        self._deadline_offset_us = redis_us - monotonic_ns() // 1000 + int(self._timeout_seconds * SECOND_US)
        return len(reply) > _TIME_BYTES

    def _follow(self, error: Exception) -> None:
        """The server is part of a Cluster, whatever the URL says. Behind its proxy, one slot is all it takes."""
        self._name_keys(in_one_slot=True)
        if isinstance(error, MovedError):
            self._topology.kind, self._is_located = "cluster", False

    def _locate(self) -> None:
        url = self._topology.locate(self._reopened_key)
        if url != self._link.url:
            old, self._link = self._link, Link(url, self._timeout_seconds)
            old.close()
        self._is_located = True
        if self._topology.kind == "sentinel":
            self._upkeep.start()

    def reconnect(self) -> None:
        """New connections, since an old one may lead to a demoted primary. A replica or a full server answers PING."""
        self._link.close()
        with suppress(*FAILURES):  # The server that was last known may be well, though its Sentinels are not.
            self._locate()
        terms = _TERMS.pack(1, True, False, 10**9, SECOND_US, 0, 0, 0, 1)
        self._run(lambda _: (2, self._prefix + b"probe", self._reopened_key, b"take", b"", terms, 0, b""))

    def _keep_up(self) -> None:
        """Renew leases, and follow a planned failover, in which the old primary goes on taking writes."""
        if self._topology.kind == "sentinel":
            with suppress(*FAILURES):
                self._locate()
        if held := [(key, lease) for lease, keys in self._leases.copy().items() for key in keys]:
            keys, leases = zip(*held, strict=True)
            with suppress(*FAILURES):
                self._link.call((len(keys), *keys, b"renew", *leases, self._lease_us))

    def after_fork(self) -> None:
        self._upkeep.after_fork()
        self._link.after_fork()
        self._leases, self._is_located = {}, not self._topology.kind

    def close(self) -> None:
        self._upkeep.stop()
        self._link.close()
        self._is_located = not self._topology.kind


def _answer(reply: bytes) -> Answer:
    return Answer(int.from_bytes(reply[:_TIME_BYTES], "little"), list(_ROW.iter_unpack(reply[_TIME_BYTES:])))


async def _await_answer(reply: "asyncio.Future[bytes]") -> Answer:
    try:
        return _answer(await reply)
    except FAILURES as error:
        raise RedisUnavailable(error) from error
