"""Puts claims to the limits script, on whichever server takes writes."""

import asyncio
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic_ns

from msgspec import Struct
from redis.exceptions import ClusterCrossSlotError, MovedError

from throttlewatch.events.overrides import RESET_SECONDS
from throttlewatch.limiter.algorithms import ALGORITHMS, SECOND_US
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.policies.store_url import parse_store_url
from throttlewatch.limiter.stores.redis.link import FAILURES, SCRIPT, Call, Link
from throttlewatch.limiter.stores.redis.topology import Topology
from throttlewatch.limiter.ticker import Ticker

UPHELD = -1
"""In place of what remains: Redis had room, but upheld a refusal that the caller knew of."""

_TERMS = struct.Struct("<9d")
_ROW = struct.Struct("<3q")
_TIME_BYTES = 8
_REDIRECTIONS = (ClusterCrossSlotError, MovedError)
_TRIES = 4

_MakeCall = Callable[[int], Call]
"""From the time, on Redis's clock, after which the call must do nothing; or 0 for none."""


class RedisUnavailable(Exception):
    """The fallback catches this, so the engine never sees it."""

    @property
    def command(self) -> str:
        """The one that an ACL forbids, if any. Before 7.2, Redis names only the script's line."""
        if named := re.search(r"permissions to run the '([\w|]+)'", text := str(self)):
            return named[1].upper()
        if "can't run this command" in text and (line := re.search(r"user_script:(\d+)", text)):
            source = SCRIPT.decode().splitlines()[int(line[1]) - 1]
            return " or ".join(re.findall(r"redis\.call\('(\w+)'", source))
        return ""


class Answer(Struct, gc=False):
    at_us: int
    """On Redis's clock."""
    rows: Sequence[tuple[int, ...]]
    """For each claim: the wait, what remains, and the time until that grows."""
    charged: bool = False


class RedisStore:
    """It leaves claims as they are, and raises `RedisUnavailable` when it gets no answer.

    A call that failed may yet have run. Under their idempotency key, the claims that `hold` are charged once, and all
    are given back once at most, however often and in whichever order the calls arrive.
    """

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
        self._terms: Cache[tuple[PolicyRate, int], bytes] = Cache(4096)
        self._upkeep = Ticker("throttlewatch-redis", min(1.0, config.lease / 4), self._keep_up)
        self.leases: dict[bytes, list[bytes]] = {}
        self._deadline_offset_us: int | None = None
        """From our monotonic clock to Redis's, plus the timeout."""

    def _name_keys(self, *, in_one_slot: bool) -> None:
        """A script can reach only one slot of a Cluster, and a request may touch any of the service's counters."""
        service = f"{{{self._service}}}" if in_one_slot else self._service
        self._prefix = f"throttlewatch:{service}|".encode()
        self._reopened_key = self._prefix + b"reopened"

    async def take(self, claims: Sequence[Claim], charge: bool, blocking: bool) -> Answer:
        """A claim's `wait_us` is a refusal that the caller knows of. It stands unless a refund has made room since."""
        key, slots = claims[0].idempotency_key, []
        answer = await self._run(partial(self._call, b"take" if charge else b"look", claims, key), blocking)
        for claim, (wait_us, _, _) in zip(claims, answer.rows):  # noqa: B905
            if wait_us:
                charge = charge and not claim.policy.enforced
            elif claim.policy.concurrent:
                slots.append(self._key(claim))
        if charge and slots:
            self.leases[key] = slots
            self._upkeep.start()
        answer.charged = charge
        return answer

    async def give_back(self, claims: Sequence[Claim], blocking: bool) -> Answer:
        key, taken_at_us = claims[0].idempotency_key, claims[0].taken_at_us
        return await self._run(lambda _: self._call(b"give", claims, key, taken_at_us), blocking)

    async def reset(self, claims: Sequence[Claim], idempotency_key: bytes) -> None:
        """Empty these counters, unless that has been done under this key. No host's refusal of them stands."""
        kept_us = 2 * RESET_SECONDS * SECOND_US
        await self._run(lambda _: self._call(b"reset", claims, idempotency_key, kept_us), True)

    def _call(self, action: bytes, claims: Sequence[Claim], idempotency_key: bytes, time_us: int) -> Call:
        keys, terms, known_waits = [], b"", b""
        for claim in claims:
            keys.append(self._key(claim))
            asked = claim.rate, 1 if claim.policy.concurrent else claim.cost
            terms += self._terms.get(asked) or self._terms.keep(asked, self._make_terms(*asked))
            if claim.wait_us and not known_waits:
                known_waits = struct.pack(f"<{len(claims)}d", *(each.wait_us for each in claims))
        keys.append(self._reopened_key)
        if idempotency_key:
            keys.append(self._prefix + b"idempotency:" + idempotency_key)
        return (len(keys), *keys, action, idempotency_key, terms, time_us, known_waits)

    def _key(self, claim: Claim) -> bytes:
        return self._prefix + f"{claim.rate.counter}|{claim.key}".encode("utf-8", "surrogatepass")

    def _make_terms(self, rate: PolicyRate, cost: int) -> bytes:
        flags = 1 + list(ALGORITHMS).index(rate.kind), rate.policy.enforced, rate.policy.refundable
        period_us = round(rate.period * SECOND_US) or self._lease_us
        return _TERMS.pack(*flags, rate.limit, period_us, rate.burst, *rate.algorithm.script_terms, cost)

    async def _run(self, make_call: _MakeCall, blocking: bool) -> Answer:
        try:
            for attempt in range(_TRIES):
                if not self._is_located:
                    self._locate() if blocking else await asyncio.to_thread(self._locate)
                call = make_call(0 if attempt else self._deadline_us())
                try:
                    reply = self._link.call(call) if blocking else await self._link.submit(call)
                except _REDIRECTIONS as error:
                    self._follow(error)
                    continue
                redis_us = int.from_bytes(reply[:_TIME_BYTES], "little")
                self._deadline_offset_us = redis_us - monotonic_ns() // 1000 + int(self._timeout_seconds * SECOND_US)
                if len(reply) > _TIME_BYTES:  # Otherwise it came late, by this process's slowness, and goes again.
                    return Answer(redis_us, list(_ROW.iter_unpack(reply[_TIME_BYTES:])))
        except FAILURES as error:
            raise RedisUnavailable(error) from error
        raise RedisUnavailable("the Cluster's nodes each send us to another")

    def _deadline_us(self) -> int:
        """A paused Redis runs what it was sent when it wakes, long after the request was decided without it."""
        return 0 if self._deadline_offset_us is None else monotonic_ns() // 1000 + self._deadline_offset_us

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
        probe = 2, self._prefix + b"probe", self._reopened_key, b"take", b"", terms, 0, b""
        run_blocking(self._run(lambda _: probe, True))

    def _keep_up(self) -> None:
        """Renew leases, and follow a planned failover, in which the old primary goes on taking writes."""
        if self._topology.kind == "sentinel":
            with suppress(*FAILURES):
                self._locate()
        if held := [(key, lease) for lease, keys in self.leases.copy().items() for key in keys]:
            keys, leases = zip(*held, strict=True)
            with suppress(*FAILURES):
                self._link.call((len(keys), *keys, b"renew", *leases, self._lease_us))

    def after_fork(self) -> None:
        self._upkeep.after_fork()
        self._link.after_fork()
        self.leases, self._is_located = {}, not self._topology.kind

    def close(self) -> None:
        self._upkeep.stop()
        self._link.close()
        self._is_located = not self._topology.kind
